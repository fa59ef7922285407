"""What tempra.h promises, with Python's own engine as the oracle for results and messages."""

import dataclasses
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tempra
from export.c_api import CContext, CEngine, CError
from export.export_models import DECODER, DETECTOR, NETWORK, SEQUENCES
from export.toolchain import all_feeds, engine_for
from support.cases import Case, build, f32, i64, renamed

ODD_NAME = '"; %s%n {0} \\ ??/ */ ${é}\n'
CHECKED = Case(
    "s = Add(a, b); r = Reshape(s, pairs); y = Relu(r); y1 = Gather(table, i)",
    a=f32["S", 3],
    b=f32["S", 3],
    i=i64["T"],
    pairs=[-1, 2],
    table=f32[10, 4].weight,
)
PROFILES = [{"S": (2, 2, 8), "T": (1, 2, 9)}, {"S": (20, 20, 40), "T": (1, 2, 9)}]


def feeds_of(a=(2, 3), b=None, i=(1, -2)):
    return {ODD_NAME: np.ones(a, "f4"), "b": np.ones(b or a, "f4"), "i": np.array(i)}


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def checked(request, opened):
    """One model in Python and in C, with names that would break code that took them for its own."""
    model = renamed(CHECKED.model(), {"a": ODD_NAME})
    model.graph.name = ODD_NAME
    for node in model.graph.node:
        node.name += ODD_NAME
    engine = build(model, request.param, profiles=PROFILES, threads=3)
    return engine, opened(engine, threads=3)


@pytest.fixture(scope="module")
def network(exported):
    engine = engine_for(NETWORK)
    return engine, *exported(engine)


BAD_FEEDS = {
    "rank": feeds_of(a=(2, 3, 1)),
    "fixed size": feeds_of(a=(2, 4)),
    "sizes that disagree": feeds_of(b=(4, 3)),
    "outside every profile": feeds_of(a=(10, 3)),
    "guard": feeds_of(a=(3, 3)),
    "index": feeds_of(i=(3, -12345678901)),
}


@pytest.mark.parametrize("feeds", BAD_FEEDS.values(), ids=BAD_FEEDS)
def test_errors_are_pythons_and_leave_the_context_usable(checked, feeds):
    engine, native = checked
    context = CContext(native)
    with pytest.raises(tempra.Error) as expected:
        engine.run(feeds)
    with pytest.raises(CError) as raised:
        context.run(feeds)
    assert (raised.value.code, str(raised.value)) == (expected.value.code, str(expected.value))
    with pytest.raises(CError, match="no results"):
        context.output("y")
    np.testing.assert_equal(context.run(feeds_of((20, 3))), engine.run(feeds_of((20, 3))))


def test_an_engine_describes_itself(checked):
    engine, native = checked
    assert native.names("input") == [ODD_NAME, "b", "i"]
    assert native.index("output", "y1") == 1
    for profile in range(len(PROFILES)):
        expected = dataclasses.replace(engine.summary(profile), is_refittable=False)
        assert native.summary(profile) == expected
    with pytest.raises(CError, match="no profile 2"):
        native.summary(2)
    with pytest.raises(CError, match="no output 'z'\n  choose from 'y', 'y1'"):
        native.index("output", "z")


def test_bad_arguments(checked):
    context, good = CContext(checked[1]), feeds_of()
    with pytest.raises(CError, match=r"no array was given for input '\"; %s%n"):
        context.call("run")
    context.run(good)
    for message, mistake in {
        "no input 3": lambda: context.set_input(3, good["b"]),
        "no output -1": lambda: context.set_output(-1, good["b"]),
        "'b' must be float32, not float64": lambda: context.set_input("b", np.ones((2, 3))),
        "no size can be negative": lambda: context.set_input("b", good["b"], shape=(-2, 3)),
        "too large": lambda: context.set_input("b", good["b"], shape=(2**62, 3)),
        "'b' is a null pointer": lambda: context.set_input("b", good["b"], address=0),
        "no array was given for input 'b'": lambda: context.call("run"),
        "tempra_run was given a null pointer": lambda: context.engine.call("run", None),
    }.items():
        with pytest.raises(CError, match=message):
            mistake()


def test_outputs_in_the_callers_memory(checked):
    engine, native = checked
    context, feeds = CContext(native), feeds_of((4, 3))
    feeds["b"] = np.frombuffer(b"\0" + feeds["b"].tobytes(), "f4", offset=1).reshape(4, 3)
    for name, array in feeds.items():
        context.set_input(name, array)
    assert context.inferred_shape("y") == (6, 2)
    for offset in (0, 1):
        room = np.frombuffer(bytearray(100), "f4", 13, offset)
        context.set_output("y", room)
        context.call("run")
        np.testing.assert_equal(room, [*engine.run(feeds)["y"].flat, 0])

    context.set_output("y", room[:11])
    with pytest.raises(CError, match=r"'y' is float32\[6, 2\] .* 48 bytes, but .* has 44"):
        context.call("run")
    context.set_output("y", feeds[ODD_NAME])
    with pytest.raises(CError, match="output 'y' shares memory with"):
        context.call("run")


def test_a_decoder_feeds_its_own_output_back(opened, device):
    engine = engine_for(DECODER, device)
    context, feeds = CContext(opened(engine)), DECODER.feeds(0)
    context.set_input("past", feeds["past"])
    for _ in range(70):  # more shapes than a context keeps plans for
        context.set_input("token", feeds["token"])
        context.call("run")
        expected = engine.run(feeds)
        np.testing.assert_equal({name: context.output(name) for name in expected}, expected)
        context.set_input("past", context.output("y1"))
        feeds = {"past": expected["y1"], "token": expected["y"].argmax(-1)}


def test_sizes_from_data(opened):
    engine = engine_for(DETECTOR)
    context, feeds = CContext(opened(engine)), DETECTOR.feeds()
    np.testing.assert_equal(context.run(feeds), engine.run(feeds))
    assert context.inferred_shape("y") == (-1, 3)
    assert len(context.output("y")) > 1


def test_without_a_seed_each_run_draws_anew(opened):
    context = CContext(opened(engine_for(Case("RandomUniformLike(x)", x=f32[50]))))
    first, second = (context.run({"x": np.zeros(50, "f4")})["y"] for _ in range(2))
    assert (first != second).all()


def test_a_script_reports_its_errors(opened):
    engine = engine_for(SEQUENCES)
    context, good = CContext(opened(engine)), SEQUENCES.feeds()
    with pytest.raises(tempra.Error) as expected:
        engine.run(bad := good | {"at": np.array(99)})
    with pytest.raises(CError) as raised:
        context.run(bad)
    assert str(raised.value) == str(expected.value)
    np.testing.assert_equal(context.run(good), engine.run(good))


def test_sizes_that_overflow_are_errors(opened):
    case = Case("Expand(x, shape)", x=f32[1], shape=i64[4])
    context = CContext(opened(engine_for(case)))
    for size in (2**13, 2**20, 2**62):
        with pytest.raises(CError, match="too large"):
            context.run({"x": np.ones(1, "f4"), "shape": np.full(4, size)})
    assert context.run({"x": np.ones(1, "f4"), "shape": np.full(4, 2)})["y"].sum() == 16


def test_threads_share_an_engine(network):
    engine, *files = network
    native, feeds = CEngine(*files, threads=3), all_feeds(NETWORK)
    expected = [engine.run(x) for x in feeds]

    def serve(start):
        context = CContext(native)
        for number in range(start, start + 40):
            np.testing.assert_equal(context.run(feeds[number % 4]), expected[number % 4])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(serve, range(4)))


def test_damaged_weights_are_refused(network, tmp_path):
    _, library, weights = network
    data, path = bytearray(weights.read_bytes()), tmp_path / "weights.bin"
    with pytest.raises(CError, match=r"weights\.bin: cannot read the weights: No such file"):
        CEngine(library, path)
    data[len(data) // 2] ^= 1
    for damaged in (data, data[:-256], b""):
        path.write_bytes(damaged)
        with pytest.raises(CError, match="the weights are damaged") as raised:
            CEngine(library, path)
        assert raised.value.code == "file"


def test_an_open_engine_needs_its_file_no_longer(network, tmp_path):
    engine, library, weights = network
    context = CContext(CEngine(library, path := tmp_path / shutil.copy(weights, tmp_path)))
    os.truncate(path, 0)
    np.testing.assert_equal(context.run(NETWORK.feeds()), engine.run(NETWORK.feeds()))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "gpu"}, "there is no device 'gpu'"),
        ({"device": "cuda:0"}, "no target that can be used here; .* cuda:0 was asked for"),
        ({"target": "sm_90"}, "sm_90 was asked for"),
        ({"threads": -1}, "threads cannot be -1"),
    ],
)
def test_bad_options(network, options, message):
    with pytest.raises(CError, match=message):
        CEngine(*network[1:], **options)


def test_the_cpu_has_no_streams(network):
    with pytest.raises(CError, match="needs an engine on a GPU"):
        CContext(CEngine(*network[1:])).call("enqueue", None)
