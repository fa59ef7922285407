"""Models at the edges of size: very long, very deep, and past 32-bit indices."""

import itertools
import signal
import threading

import numpy as np
import onnx
import pytest

import tempra
from support.cases import Case, assert_close, boolean, build, f32, u8
from support.flow import Flow

STEPS = {
    "Add(x, b)": lambda x, w, b: x + b,
    "Sin(x)": lambda x, w, b: np.sin(x),
    "Transpose(x)": lambda x, w, b: x.T,
    "MatMul(x, w)": lambda x, w, b: x @ w,
    "Identity(x)": lambda x, w, b: x,
}


def chain(steps, length):
    """A model and its result. The weights are small, so rounding errors die away."""
    lines = list(itertools.islice(itertools.cycle(steps), length))
    text = (f"v{n + 1} = {line.replace('x', f'v{n}')}" for n, line in enumerate(lines))
    case = Case(
        f"{';'.join(text)}; Neg(v{length})", v0=f32[4, 4], w=f32[4, 4].weight, b=f32[4].weight
    )
    model, x = case.model(), case.feeds()["v0"]
    weights = [onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer]
    for line in lines:
        x = STEPS[line](x, *weights)
    return model, case.feeds(), {"y": -x}


def test_a_chain_of_twenty_thousand_nodes():
    model, feeds, expected = chain(STEPS, 20_000)
    assert_close(tempra.load(build(model, "cpu").to_bytes()).run(feeds), expected)


@pytest.mark.parametrize("step", ["Sin(x)", "Transpose(x)"])
def test_a_long_chain_of_one_kind_needs_no_deep_recursion(step):
    model, feeds, expected = chain([step], 1500)
    assert_close(build(model, "cpu").run(feeds), expected, is_rough=True)


def test_branches_nest_as_deeply_as_a_file_can_hold():
    text = "t0 = Neg(x)"
    for depth in range(30):
        inner = f"a () => (t{depth}) {{ {text} }}"
        other = "b () => (u) { u = Abs(x) }"
        text = f"t{depth + 1} = If(c{depth}) <then_branch = {inner}, else_branch = {other}>"
    conditions = {f"c{depth}": boolean.between(1, 2) for depth in range(30)}
    case = Flow(f"{text} y = Identity(t30)", x=f32[2], **conditions)
    assert_close(build(case.model(), "cpu").run(case.feeds()), {"y": -case.feeds()["x"]})


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_tensor_past_two_to_the_31_elements(device):
    rows, columns = 2**15 + 3, 2**16
    case = Case(
        "y = ReduceMax<keepdims=0>(x, last); t = Transpose(x); y1 = Gather(t, last)",
        x=u8["N", columns], last=[-1],
    )  # fmt: skip
    x = np.zeros((rows, columns), np.uint8)  # its pages stay untouched, and take no memory
    x[-1, -1], x[-2, 5] = 7, 9
    outputs = tempra.build(case.model(), device=device, profiles=[{"N": (1, 1, rows)}]).run(
        {"x": x}
    )
    assert [(name, y.sum(), *y.ravel()[-2:]) for name, y in outputs.items()] == [
        ("y", 16, 9, 7),
        ("y1", 7, 0, 7),
    ]


@pytest.mark.parametrize("symbolic", [False, True], ids=["fixed", "symbolic"])
def test_transposes_that_no_reshape_lines_up_with(symbolic, backend):
    rows = [3, 5, 5, 5, 5, 5, 3, 5, 3, 5, 2, 2]
    steps = (f"t{n} = Reshape(x{n}, by{k}); x{n + 1} = Transpose(t{n})" for n, k in enumerate(rows))
    case = Case(
        f"{';'.join(steps)}; Neg(x{len(rows)})",
        x0=f32["N", 30],
        sizes=[{"N": 701 if backend == "interpreted" else 70_001}, {"N": 4}],
        **{f"by{k}": [k, -1] for k in rows},
    )
    case.check(backend, symbolic)


def test_ctrl_c_stops_a_build():
    model, _, _ = chain(STEPS, 3000)
    threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        build(model, "cpu")
    model, feeds, expected = chain(STEPS, 10)
    assert_close(build(model, "cpu").run(feeds), expected)
