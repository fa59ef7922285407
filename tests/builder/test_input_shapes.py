"""A dimension's name is a hint, and an input may lack a rank or have a default."""

import numpy as np
import onnx
import pytest

import tempra
from support.cases import Case, assert_close, boolean, build, f32, i64, onnx_runtime
from support.flow import Flow

ATTENTION = "k = Transpose<perm=[0,2,1]>(b); s = MatMul(a, k); p = Softmax(s); MatMul(p, b)"
BRANCH = "y = If(c) <then_branch = t () => (p) {{p = {}}}, else_branch = e () => (q) {{q = {}}}>"
A, B = f32["N", "S", 4], f32["N", "S", 4]
TRUE, FALSE = np.array(True), np.array(False)


def check(engine, model, *runs):
    rng = np.random.default_rng(0)
    for run in runs:
        feeds = {k: f32[x].draw(rng, {}) if isinstance(x, tuple) else x for k, x in run.items()}
        assert_close(engine.run(feeds), onnx_runtime(model, feeds))


# The case, the shapes that the engine shows, and inputs that disagree where they may.
MISNAMED = {
    "source and target": (
        Case(ATTENTION, a=A, b=B),
        [("N", "S", 4), ("N", "S@2", 4)],
        [{"a": (2, 1, 4), "b": (2, 9, 4)}],
    ),
    "joined along it": (
        Case("Concat<axis=1>(a, b)", a=A, b=B),
        [("N", "S", 4), ("N", "S@2", 4)],
        [{"a": (2, 0, 4), "b": (2, 3, 4)}],
    ),
    "twice in one input": (
        Case("Conv(a, w)", a=f32["D", 2, "D", "D"], w=f32[3, 2, 2, 2].weight),
        [("D", 2, "D@2", "D@3")],
        [{"a": (1, 2, 5, 7)}],
    ),
    "every axis is None": (
        Case("Add(a, b)", a=f32["None", "None"], b=f32["None", "None"]),
        [("a[0]", "a[1]"), ("b[0]", "b[1]")],
        [{"a": (3, 1), "b": (1, 5)}, {"a": (2, 4), "b": (2, 4)}],
    ),
    "one branch needs them to agree": (
        Flow(BRANCH.format("Add(a, b)", "Relu(a)"), a=A, b=B, c=boolean),
        [("N", "S", 4), ("N@2", "S@2", 4), ()],
        [{"a": (2, 3, 4), "b": (1, 0, 4), "c": FALSE}, {"a": (2, 3, 4), "b": (2, 3, 4), "c": TRUE}],
    ),
}


@pytest.mark.parametrize("name", MISNAMED)
def test_axes_of_one_name_may_differ_where_no_operator_ties_them(name, backend):
    case, shapes, runs = MISNAMED[name]
    check(engine := build(case.model(), backend), case.model(), *runs)
    if backend == "cpu":
        assert [x.shape for x in engine.inputs] == shapes
        check(tempra.load(engine.to_bytes(), trust_code=False), case.model(), *runs)


@pytest.mark.parametrize(
    "case",
    [
        Case("Add(a, b)", a=A, b=B),
        Case("s = Shape(b); Reshape(a, s)", a=A, b=B),
        Flow(BRANCH.format("Add(a, b)", "Mul(a, b)"), a=A, b=B, c=boolean),
        Case("y = Relu(past0); y1 = Relu(past1)", past0=A, past1=B),
        Case(
            "s = Shape(a); n = Gather(s, k); i = Range(k, n, one); g = Gather(b, i); Add(a, g)",
            a=A,
            b=B,
            k=0,
            one=1,
        ),
    ],
    ids=["broadcast", "reshape", "both branches", "the caches of layers", "indexed by a range"],
)
def test_names_that_are_right_stay_one_dimension(case):
    assert [*build(case.model(), "cpu").profiles[0]] == ["N", "S"]


def test_a_names_range_holds_for_each_axis_that_has_none_of_its_own():
    model = Case(ATTENTION, a=A, b=B).model()
    (by_name,) = build(model, "cpu", profiles=[{"S": (1, 4, 8)}]).profiles
    assert by_name["S"] == by_name["S@2"] == (1, 4, 8)
    shapes = {x: [(1, 1, 4), (2, 2, 4), (3, most, 4)] for x, most in [("a", 5), ("b", 9)]}
    assert build(model, "cpu", profiles=[shapes]).profiles == (
        {"N": (1, 2, 3), "S": (1, 2, 5), "S@2": (1, 2, 9)},
    )


FEW, MANY = (1, 2, 4), (3, 2, 4)
CONDITIONED = Case("y = MatMul(b, w); y1 = Add(a, y)", a=A, b=B, w=f32[4, 4].weight)

# Cases whose names are trusted, and runs that agree with them and that do not.
TIED = {
    "a broadcast": (
        CONDITIONED,
        [{"a": MANY, "b": FEW}, {"a": MANY, "b": MANY}, {"a": (3, 1, 4), "b": (1, 5, 4)}],
    ),
    "a broadcast in one branch": (
        MISNAMED["one branch needs them to agree"][0],
        [{"a": MANY, "b": FEW, "c": TRUE}],
    ),
    "the caches of layers": (
        Case("y = Relu(past0); y1 = Relu(past1)", past0=A, past1=B),
        [{"past0": (2, 7, 4), "past1": (2, 3, 4)}],
    ),
}


@pytest.mark.parametrize("name", TIED)
def test_axes_that_were_compiled_as_one_may_still_differ(name, device):
    case, runs = TIED[name]
    check(tempra.build(case.model(), device=device, optimization_level=0), case.model(), *runs)


def test_the_second_engine_is_compiled_once_and_only_for_shapes_that_can_run(caplog):
    model = CONDITIONED.model()
    built = build(model, "cpu", profiles=[{"N": (1, 2, 3)}])
    engine = tempra.load(built.to_bytes())
    for a, b in [(MANY, (2, 2, 4)), ((4, 2, 4), FEW), (MANY, (1, 2, 5))]:
        with pytest.raises(tempra.Error, match="must agree"):
            check(engine, model, {"a": a, "b": b})
    assert "second engine" not in caplog.text
    for runner in (engine, engine.context()):
        check(runner, model, {"a": MANY, "b": FEW})
    assert caplog.text.count("second engine") == 1

    engine.refit({"w": np.eye(4, dtype="f4")})
    results = engine.run({"a": np.ones(MANY, "f4"), "b": np.ones(FEW, "f4")})
    np.testing.assert_array_equal(results["y1"], np.full(MANY, 2))


def test_input_shapes_let_axes_of_one_name_broadcast_with_no_second_engine(caplog):
    model = Case("Add(a, b)", a=A, b=B).model()
    engine = build(model, "cpu", input_shapes={"b": [None, "S", 4]})
    check(engine, model, {"a": MANY, "b": FEW})
    assert "second engine" not in caplog.text


def unranked(case):
    model = case.model()
    model.graph.input[0].type.tensor_type.ClearField("shape")
    return model


def test_a_rank_is_found_where_only_one_can_work(backend):
    model = unranked(Case("Conv(x, w)", x=f32, w=f32[4, 3, 2, 2].weight))
    check(build(model, backend), model, {"x": (1, 3, 5, 5)}, {"x": (2, 3, 4, 7)})


def test_any_other_rank_must_be_given():
    model = unranked(Case("Softmax(x)", x=f32))
    with pytest.raises(tempra.Error, match=r"(?s)'x'.* rank.*input_shapes=\{'x'"):
        build(model, "cpu")
    check(build(model, "cpu", input_shapes={"x": [None, 3]}), model, {"x": (2, 3)})
    check(build(model, "cpu", profiles=[{"x": [(1,), (2,), (4,)]}]), model, {"x": (3,)})


def test_an_input_with_a_default_can_be_fed_once_it_is_named():
    model = Case("Div(x, t)", x=f32[3], t=2.0).model()
    model.graph.input.append(onnx.helper.make_tensor_value_info("t", onnx.TensorProto.FLOAT, []))
    check(build(model, "cpu"), model, {"x": (3,)})
    engine = tempra.load(build(model, "cpu", input_shapes={"t": []}).to_bytes(), trust_code=False)
    check(engine, model, {"x": (3,), "t": ()})


@pytest.mark.parametrize("shapes", [{"z": [1]}, {"x": "NC"}, {"x": [1.5]}, {"x": 3}, [3]])
def test_malformed_input_shapes_are_refused(shapes):
    with pytest.raises(tempra.Error, match="input_shapes"):
        build(Case("Relu(x)", x=f32[3]).model(), "cpu", input_shapes=shapes)


def test_a_profile_may_name_one_element_of_an_input():
    model = Case("Tile(x, times)", x=f32[2, 1], times=i64[2]).model()
    engine = build(model, "cpu", profiles=[{"times(1)": (1, 2, 3)}])
    check(engine, model, {"x": (2, 1), "times": np.array([5, 3])})
    with pytest.raises(tempra.Error, match=r"times\(1\) = 4"):
        check(engine, model, {"x": (2, 1), "times": np.array([1, 4])})
    with pytest.raises(tempra.Error, match="no free dimension or input"):
        build(model, "cpu", profiles=[{"times(2)": (1, 2, 3)}])


FRAMES = {"w": f32[4, 1, 10].weight, "axes": [1]}


@pytest.mark.parametrize(
    ("text", "shape", "length"),
    [
        ("Conv<strides=[5]>(x, w)", ("N", 1, "S"), 48_000),
        ("u = Unsqueeze(x, axes); Conv<strides=[5]>(u, w)", ("N", "S"), 48_000),
        ("Conv<strides=[2]>(x, w)", ("N", 1, "S"), 128),
        (
            "t = Transpose<perm=[0,2,1]>(x); a = MatMul(t, x); Conv<strides=[5]>(x, w)",
            ("N", 1, "S"),
            128,
        ),
    ],
    ids=["mono", "no channels", "short steps", "not the first layer"],
)
def test_a_waveform_is_taken_to_be_seconds_long(text, shape, length):
    (profile,) = tempra.build(Case(text, x=f32[*shape], **FRAMES).model(), device="cpu").profiles
    assert (profile["N"][1], profile["S"][1]) == (1, length)
