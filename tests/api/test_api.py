"""`build`, `Engine` and `Context`, as a user meets them."""

import inspect
import logging
from concurrent.futures import ThreadPoolExecutor
from operator import attrgetter

import numpy as np
import onnx
import pytest

import tempra
from support.cases import Case, assert_close, boolean, build, f32, i32, i64, onnx_runtime, renamed

DENSE = Case(
    "h = MatMul(x, w); y1 = Relu(h); y0 = Add(x, z)",
    x=f32["N", 4],
    z=f32["N", 4],
    w=f32[4, 3].weight,
)
TWO_PROFILES = [{"N": (1, 2, 4)}, {"x": [(8, 4), (8, 4), (16, 4)]}]


def rows(count):
    return {name: np.full((count, 4), n + 1.0, np.float32) for n, name in enumerate("xz")}


@pytest.fixture(scope="module")
def engine():
    return tempra.build(DENSE.model(), device="cpu", profiles=TWO_PROFILES)


# Each public name, with its parameters if it is called. Entries may be added, and never changed.
SURFACE = {
    "build": "model device precision threads profiles input_shapes state precision_overrides "
    "calibration calibration_cache calibration_method max_error optimization_level timing_cache "
    "target skip_rewrites plugin_override cache progress",
    "load": "engine device threads weight_budget rebuild trust_code",
    "devices": "",
    "generate": "engine tokens max_new_tokens stop temperature top_k top_p seed feeds state",
    "claim": "device clusters",
    "init": "",
    "finish": "",
    "copy": "target source stream",
    "Tensor": "shape dtype device pinned address",
    "Tensor.from_dlpack": "tensor",
    "Tensor.numpy": "",
    "Tensor.view": "shape dtype offset",
    "Stream": "",
    "Stream.submit": "function arguments",
    "Stream.copy": "target source",
    "Stream.record": "",
    "Stream.wait": "event",
    "Stream.synchronize": "",
    "Stream.close": "",
    "ErrorRecorder": "capacity",
    "ErrorRecorder.clear": "",
    "ErrorRecorder.close": "",
    "Engine.run": "feeds state output_names max_bytes",
    "Engine.state": "capacity sizes",
    "State.reset": "",
    "State.truncate": "length",
    "State.copy": "",
    "Engine.memory_for": "shapes",
    "Engine.trim": "keep_bytes spare_busy",
    "Engine.run_async": "feeds stream",
    "Engine.context": "profile memory",
    "Engine.outputs_for": "shapes",
    "Engine.refit": "weights calibration keep_ranges",
    "Engine.summary": "profile",
    "Engine.add_target": "target",
    "Engine.save": "path strip",
    "Engine.to_bytes": "strip",
    "Context.run": "feeds outputs state output_names",
    "Context.run_async": "feeds outputs stream",
    "Context.enqueue": "feeds outputs stream state",
    "Context.check": "",
    "Context.synchronize": "",
    "Context.close": "",
}
PROPERTIES = {
    "Binding": "nbytes",
    "Context": "was_captured stream",
    "Engine": "inputs outputs device precision layer_precisions metadata profiles weights "
    "missing_weights weight_budget targets",
    "ErrorRecorder": "",
    "State": "capacity length",
    "Stream": "",
    "Tensor": "shape dtype device nbytes address",
}


def test_the_public_surface_is_what_was_released():
    for path, expected in SURFACE.items():
        parameters = inspect.signature(attrgetter(path)(tempra)).parameters
        assert (path, [name for name in parameters if name != "self"]) == (path, expected.split())
    members = {
        f"{owner}.{name}"
        for owner in PROPERTIES
        for name in vars(getattr(tempra, owner))
        if not name.startswith("_")
    }
    assert {*tempra.__all__, *members} == {
        *("Error", "Summary", "__version__", *SURFACE, *PROPERTIES),
        *(f"{owner}.{name}" for owner, names in PROPERTIES.items() for name in names.split()),
    }


def test_bindings_are_in_the_models_order(engine):
    assert [(x.name, x.dtype, x.shape) for x in (*engine.inputs, *engine.outputs)] == [
        ("x", np.float32, ("N", 4)),
        ("z", np.float32, ("N", 4)),
        ("y1", np.float32, ("N", 3)),
        ("y0", np.float32, ("N", 4)),
    ]
    assert list(engine.run(dict(reversed(rows(2).items())))) == ["y1", "y0"]
    assert engine.profiles == ({"N": (1, 2, 4)}, {"N": (8, 8, 16)})


@pytest.mark.parametrize("form", ["path", "text", "bytes", "external"])
def test_a_model_may_come_in_any_form(form, tmp_path):
    model, path = DENSE.model(), tmp_path / "model.json"  # its name does not decide its format
    onnx.save(
        DENSE.model(), path, "protobuf", save_as_external_data=form == "external", size_threshold=0
    )
    given = {"text": str(path), "bytes": path.read_bytes()}.get(form, path)
    engine = tempra.build(given, device="cpu")
    for file in tmp_path.iterdir():
        file.write_bytes(b"")
    assert_close(engine.run(rows(3)), onnx_runtime(model, rows(3)))


def test_building_leaves_the_callers_model_alone():
    model = DENSE.model()
    tempra.build(model, device="cpu")
    assert model == DENSE.model()


def test_outputs_without_work_and_any_names(backend):
    model = Case(
        "y0 = Identity(x); y1 = Mul(x, k); y2 = Identity(y1); y3 = Identity(w)",
        x=f32["N"],
        k=f32[()],
        unused=i64["N"],
        w=f32[3].weight,
    ).model()
    model.graph.output.append(model.graph.input[0])
    odd = {"k": 'it\'s "k"\n{0}', "y1": "出力: 1", "w": "class"}
    renamed(model, odd)
    feeds = {
        "x": np.arange(3, dtype=np.float32),
        odd["k"]: np.array(2, np.float32),
        "unused": np.arange(3),
    }
    assert_close(build(model, backend).run(feeds), onnx_runtime(model, feeds))


# Profiles


def test_run_takes_any_profile_and_a_context_only_its_own(engine):
    for count in (1, 4, 8, 16):
        assert_close(engine.run(rows(count)), onnx_runtime(DENSE.model(), rows(count)))
    assert engine.context(profile=1).run(rows(9))["y1"].shape == (9, 3)
    with pytest.raises(tempra.Error, match=r"(?s)'x' has N = 9 .* 1 to 4.*context\(profile=1\)"):
        engine.context().run(rows(9))
    with pytest.raises(tempra.Error, match=r"(?s)1 to 4.*8 to 16.*rebuild .* N = 6"):
        engine.run(rows(6))
    with pytest.raises(tempra.Error, match="no profile 2"):
        engine.context(profile=2)


def test_with_no_profile_any_size_runs_and_the_optimum_is_logged(caplog):
    with caplog.at_level(logging.INFO, "tempra"):
        engine = tempra.build(DENSE.model(), device="cpu")
    assert "tuned for N = 1" in caplog.text
    assert [len(engine.run(rows(count))["y0"]) for count in (0, 5000, 1)] == [0, 5000, 1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"profiles": {"N": (1, 2, 3)}}, "list of mappings"),
        ({"profiles": [{"n": (1, 2, 3)}]}, "no free dimension or input 'n'"),
        ({"profiles": [{"N": (3, 2, 4)}]}, "profile 0: N = .* out of order"),
        ({"profiles": [{"N": 4}]}, "three whole numbers"),
        ({"profiles": [{"x": [(1, 4), (2, 5), (3, 4)]}]}, "axis 1 of input 'x' is fixed at 4"),
        ({"profiles": [{"x": (1, 4)}]}, "three shapes"),
        ({"profiles": [{"N": (1, 1, 2), "z": [(1, 4), (1, 4), (3, 4)]}]}, "N is given both"),
        ({"precision": "int3"}, "'int3'"),
        ({"device": "tpu"}, "'tpu'"),
        ({"target": "sm_12"}, "'sm_12'"),
        ({"threads": 0}, "threads"),
        ({"optimization_level": 9}, "0 to 5"),
        ({"target": 90}, "'90'"),
        ({"target": "sm90"}, "(?s)'sm90'.*'sm_90'"),
        ({"threads": True}, "threads"),
        ({"profiles": 5}, "list of mappings"),
        ({"profiles": iter(TWO_PROFILES)}, "list of mappings"),
        ({"profiles": [{"x": [[[1], [4]]] * 3}]}, "axis 1 of input 'x' is fixed at 4"),
        ({"skip_rewrites": True}, "no rewrite 'True'"),
        ({"progress": True}, "progress must be a function"),
        ({"plugin_override": "no"}, "plugin_override must be True or False"),
        ({"timing_cache": True}, "`timing_cache` must be the path of a file"),
        ({"timing_cache": "no/such", "progress": lambda *_: False}, "there is no folder no"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(tempra.Error, match=message):
        tempra.build(DENSE.model(), **options)


def test_numpy_numbers_and_none_are_taken_as_meant():
    engine = tempra.build(DENSE.model(), device="cpu", threads=np.int64(1), skip_rewrites=None)
    assert tempra.load(engine.to_bytes(), weight_budget=np.float32(8)).weight_budget == 8


# Feeds and results


def test_results_are_the_callers_to_keep_from_any_thread(engine):
    def run(number):
        return engine.run({name: x * number for name, x in rows(1 + number % 4).items()})

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(run, range(200)))
    assert all((result["y0"] == 3 * number).all() for number, result in enumerate(results))


def test_a_context_writes_into_the_callers_arrays(engine):
    context, feeds, mine = engine.context(), rows(2), np.empty((2, 4), np.float32)
    assert context.run(feeds, {"y0": mine})["y0"] is mine
    assert (mine == 3).all()
    for wrong, message in [
        (mine[:1], r"float32\[2, 4\]"),
        (mine.T, "contiguous"),
        (feeds["x"], "shares memory"),
    ]:
        with pytest.raises(tempra.Error, match=message):
            context.run(feeds, {"y0": wrong})


def test_ordinary_feeds_are_converted(engine):
    x = np.arange(8.0).reshape(2, 4)
    expected = engine.run({"x": x.astype(np.float32), "z": x.astype(np.float32)})
    for same in (x, x.tolist(), np.asfortranarray(x, np.float32), x.astype(">f4"), x.astype(int)):
        assert_close(engine.run({"x": same, "z": same}), expected)


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({"x": rows(2)["x"]}, "input 'z'"),
        (rows(2) | {"zz": 0}, "(?s)no input 'zz'.*did you mean 'z'"),
        (rows(2) | {"z": np.zeros(4)}, r"(?s)'z' has shape \[4\].*rank 2"),
        (rows(2) | {"z": np.zeros((2, 5))}, "(?s)'z'.*size 4"),
        (rows(2) | {"z": np.zeros((3, 4))}, "'z' has N = 3 .* 'x' has N = 2"),
        (rows(2) | {"z": np.full((2, 4), 1e300)}, "'z' must be float32"),
        (list(rows(2).values()), "mapping"),
    ],
)
def test_bad_feeds_are_named(engine, feeds, message):
    with pytest.raises(tempra.Error, match=message):
        engine.run(feeds)


# Guards and checks


@pytest.mark.parametrize(
    ("case", "change", "message"),
    [
        (
            Case("Gather(w, at)", w=f32[10, 4].weight, at=i64["T"].between(0, 10)),
            {"at": [1, -11, 2]},
            "Gather 'node0': index -11 in 'at' is out of range for an axis of size 10",
        ),
        (
            Case(
                "g = GatherElements(x, at); h = MatMul(x, w); y = Add(h, g)",
                x=f32[2, 2],
                w=f32[2, 2].weight,
                at=i64[2, 2].between(0, 2),
            ),
            {"at": [[0, 1], [2**40, 0]]},
            f"'node0': index {2**40}",
        ),
        (
            Case("Div(a, b)", a=i32[3], b=i32[3].between(1, 5)),
            {"b": [1, 0, 1]},
            "'node0': integer division by zero",
        ),
        (
            Case("Reshape(x, to)", x=f32["W"], to=[-1, 4], sizes=[{"W": 8}]),
            {"x": np.zeros(6)},
            r"Reshape 'node0': cannot reshape \[6\] to \[1, 4\]",
        ),
        (
            Case("Add(a, b)", a=f32["S"], b=f32["T"], sizes=[{"S": 2, "T": 2}]),
            {"b": np.zeros(3)},
            r"Add 'node0': cannot broadcast \[2\] with \[3\]",
        ),
        (
            Case("Conv(x, w)", x=f32[1, 1, "H"], w=f32[1, 1, 3].weight),
            {"x": np.zeros((1, 1, 2))},
            "Conv 'node0': a window of 3 does not fit",
        ),
    ],
)
def test_a_failed_run_names_its_node_and_leaves_the_engine_usable(case, change, message, backend):
    engine = build(case.model(), backend)
    with pytest.raises(tempra.Error, match=message):
        engine.run(case.feeds() | change)
    assert_close(engine.run(case.feeds()), onnx_runtime(case.model(), case.feeds()))


def test_the_lowest_integer_over_minus_one_wraps(backend):
    engine = build(Case("Div(a, b)", a=i32[2], b=i32[2]).model(), backend)
    assert engine.run({"a": [-(2**31), 7], "b": [-1, -1]})["y"].tolist() == [-(2**31), -7]


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (
            Case("a = ImageDecoder(x); y = Fancy(a)", x=f32[2, 2]),
            r"(?s)ImageDecoder 'node0' \(opset 21\).*Fancy 'node1'",
        ),
        (
            Case("MatMul(x, w)", x=f32["N", 4], w=f32[5, 3].weight),
            r"MatMul 'node0': cannot multiply \[N, 4\] by \[5, 3\]",
        ),
        (Case("Relu<slope=1.0>(x)", x=f32[2]), "Relu 'node0': attribute 'slope'"),
        (Case("Relu<x=1.0>()"), "Relu 'node0'"),
        (Case("Softmax<axis=1.5>(x)", x=f32[2, 2]), "Softmax 'node0'"),
        (Case("Add(x, b)", x=f32[2], b=boolean[2]), "Add 'node0': the element types differ"),
        (Case("Add(x, lost)", x=f32[2]), "nothing produces the tensor 'lost'"),
        (
            Case("Reshape(x, to)", x=f32[2], to=i64[2000]),
            "Reshape 'node0': 'to' decides sizes, so it may have at most 1024 elements",
        ),
        (Case("Relu(x)", x=f32[2], opset=99), "opset 99"),
    ],
)
def test_a_bad_model_names_its_node(case, message):
    with pytest.raises(tempra.Error, match=message):
        tempra.build(case.model(), device="cpu")
