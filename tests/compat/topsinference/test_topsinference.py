"""Programs in the style of Enflame's samples."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import tempra
from compat.tensorrt.client import noise
from support.commands import model_of, succeed
from tempra.compat import topsinference as tops
from tempra.compat.devices import current_device
from tempra.runtime.claims import share_of
from tempra.runtime.devices import Device

W = noise(3, 5, seed=1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Has a model, and its engine for a batch of 4, with the inputs in the other order."""
    path = tmp_path_factory.mktemp("tops")
    model = model_of(
        "g (float[n,3] a, float[n,5] b) => (float[n,5] y) { h = MatMul(a, w) y = Sub(h, b) }"
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(W, "w"))
    onnx.save(model, path / "model.onnx")
    parser, optimizer = tops.create_parser(tops.ONNX_MODEL), tops.create_optimizer()
    parser.set_input_names("b, a")
    parser.set_input_shapes("4,5:4,3")
    parser.set_input_dtypes("DT_FLOAT32,DT_FLOAT32")
    optimizer.set_build_flag(tops.KDEFAULT)
    optimizer.build(parser.read(path / "model.onnx")).save_executable(path / "engine")
    return path


def case(samples):
    a, b = noise(samples, 3), noise(samples, 5, seed=2)
    return [b, a], a @ W - b


def assert_right(outputs, expected):
    assert [x.shape for x in outputs] == [expected.shape]
    np.testing.assert_allclose(outputs[0], expected, atol=1e-5)


def test_the_three_ways_to_run(folder):
    engine, stream, outputs = tops.load(folder / "engine"), tops.create_stream(), []
    inputs, expected = case(4)
    engine.run(inputs, outputs, tops.TIF_ENGINE_RSC_IN_HOST_OUT_HOST)
    future = engine.runV2(inputs, py_stream=stream)
    for results in (outputs, future.get(), future.get()):
        assert_right(results, expected)
    for samples, where in ((1, None), (4, stream), (8, None), (11, stream)):
        inputs, expected = case(samples)
        assert_right(engine.run_with_batch(samples, inputs, py_stream=where).get(), expected)


def test_two_threads_claim_separate_clusters(folder):
    device, both = Device.named(current_device()), threading.Barrier(2, timeout=60)
    if len(device.driver.cluster_sizes()) < 2:
        pytest.skip("needs two cores")

    def work(cluster):
        with tops.device(0, cluster):
            engine, (inputs, expected) = tops.load(folder / "engine"), case(6 + cluster)
            both.wait()
            assert_right(engine.run_with_batch(6 + cluster, inputs).get(), expected)
            with pytest.raises(tempra.Error, match="holds clusters"):
                tops.set_device(0, [1 - cluster])
            both.wait()
            return share_of(device)

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(work, (0, 1))) == [(0,), (1,)]
    tops.release_device(tops.set_device(0, -1))


def test_device_memory_and_refit(folder):
    engine, stream, (inputs, _) = tops.load(folder / "engine"), tops.create_stream(), case(6)
    refitter = tops.create_refitter(engine)
    refitter.set_named_weights("w", 2 * W)
    refitter.refit_engine()
    there, result = [tops.mem_alloc(x.nbytes) for x in inputs], np.empty((6, 5), np.float32)
    for array, memory in zip(inputs, there, strict=True):
        tops.mem_h2d_copy_async(array, memory, array.nbytes, stream)
    outputs, kind = [tops.mem_alloc(result.nbytes)], tops.TIF_ENGINE_RSC_IN_DEVICE_OUT_DEVICE
    engine.run_with_batch(6, there, output_list=outputs, buffer_type=kind, py_stream=stream).get()
    tops.mem_d2h_copy(outputs[0], result, result.nbytes)
    assert_right([result], inputs[1] @ (2 * W) - inputs[0])


def test_the_parser_chooses_outputs_and_types(folder):
    parser = tops.create_parser(tops.ONNX_MODEL)
    parser.set_input_dtypes([tops.DT_FLOAT16, tops.DT_FLOAT32])
    parser.set_output_names(["h"])
    parser.set_output_dtypes([tops.DT_FLOAT16])
    engine, (b, a) = tops.create_optimizer().build(parser.read(folder / "model.onnx")), case(7)[0]
    (h,) = engine.run_with_batch(7, [a.astype(np.float16), b]).get()
    assert (engine.get_input_dtype(0), h.dtype) == (np.float16, np.float16)
    np.testing.assert_allclose(h, a @ W, atol=1e-2)


def test_mistakes_raise_and_are_recorded(folder):
    errors, parser = tops.create_error_manager(), tops.create_parser(tops.ONNX_MODEL)
    parser.set_input_shapes("4,3")
    engine, memory = tops.load(folder / "engine"), tops.mem_alloc(8)
    mistakes = {
        "from the ONNX model": lambda: tops.PyEngine().load_tops_executable(folder / "model.onnx"),
        "1 shapes were set for": lambda: parser.read(folder / "model.onnx"),
        "and not 5 samples": lambda: engine.run_with_batch(5, case(6)[0]),
        "1 inputs were given": lambda: engine.runV2(case(4)[0][:1]),
        "does not lie within": lambda: tops.mem_h2d_copy(W, memory, W.nbytes),
    }
    for text, mistake in mistakes.items():
        with pytest.raises(tempra.Error, match=text):
            mistake()
    tops.release_error_manager(errors)
    assert errors.get_error_count() == len(mistakes)
    assert "5 samples" in errors.get_error_msg(2)


def test_a_stream_reports_work_whose_future_was_dropped(folder):
    engine, stream = tops.load(folder / "engine"), tops.create_stream()
    engine.run(case(5)[0], [], py_stream=stream)
    with pytest.raises(tempra.Error, match="input '"):
        stream.synchronize()
    stream.synchronize()


def test_it_is_imported_by_its_own_name():
    program = "import TopsInference as t; t.init(); t.finish(); print(t.get_version())"
    assert succeed("compat", sys.executable, "-c", program).strip() == tempra.__version__
