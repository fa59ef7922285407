"""A child is forked while its parent's other threads are at work."""

import pytest
from runtime_models import run_script

import tempra
from support.cases import Case, f32

pytestmark = pytest.mark.parametrize("device", ["cpu"], indirect=True)


@pytest.mark.parametrize("slow", ["link", "decode"])
def test_a_child_forked_during_a_load_can_load(saved, slow):
    script = f"""
        import signal
        from llvmlite.binding import ffi
        from tempra.program import engine_file
        from tempra.symbolic import interning
        inside, decode = threading.Event(), engine_file.decode

        def linger():
            if threading.current_thread() is loader and not inside.is_set():
                inside.set()
                time.sleep(0.2)

        def slow_decode(blobs):
            with interning._lock:
                linger()
            return decode(blobs)

        if {slow!r} == "link":  # It is called with LLVM's lock held.
            ffi.register_lock_callback(linger, lambda: None)
        else:
            engine_file.decode = slow_decode
        (loader := threading.Thread(target=tempra.load, args=[sys.argv[1]])).start()
        inside.wait()
        if os.fork() == 0:
            signal.alarm(30)
            with interning._lock:
                os._exit(int((tempra.load(sys.argv[1]).run(feeds)["y0"] != first).any()))
        assert os.wait()[1] == 0
    """
    run_script(saved, script)


def test_forked_workers_draw_their_own_unseeded_numbers(device, saved, tmp_path):
    model = Case("RandomUniformLike(x)", x=f32["N"]).model()
    tempra.build(model, device=device).save(tmp_path / "random.engine")
    script = f"""
        random, x = tempra.load({str(tmp_path / "random.engine")!r}), np.zeros(8, "f4")
        random.run({{"x": x}})
        read, write = os.pipe()
        for _ in range(3):
            if os.fork() == 0:
                os.write(write, random.run({{"x": x}})["y"].tobytes())
                os._exit(0)
            os.wait()
        assert len({{os.read(read, x.nbytes) for _ in range(3)}}) == 3
    """
    run_script(saved, script)
