"""Nodes that have no right result. Each ends in an error that names it."""

import numpy as np
import onnx
import pytest

import tempra
from support.cases import Case, boolean, build, f32, i32, i64, u8
from support.flow import Flow

X, TRUTHS = f32[2, 3], boolean[3, 3]
STEPS = {"x": f32[4, 1, 2], "w": f32[1, 12, 2], "r": f32[1, 12, 4]}


def sequence_of(name):
    return f"g () => (s) {{ s = SequenceConstruct({name}) }}"


CASES = {
    "expected floating-point numbers, not int32": Case("LeakyRelu(n)", n=i32[3]),
    "expected floating-point numbers, not int64": Case("RandomUniformLike(n)", n=i64[3]),
    "add is not defined for bool": Case("ReduceSum(b)", b=TRUTHS),
    "mul is not defined for bool": Case("MatMul(b, b)", b=TRUTHS),
    "cannot quantize to bool": Case("QuantizeLinear(x, s, z)", x=X, s=1.0, z=False),
    "has a negative size": Case("RandomNormal<shape=[-2, 3]>()"),
    "indices must be signed integers": Case("Gather(x, at)", x=X, at=True),
    r"do not fit \[2, 2\]": Case("Gemm<transB=1>(x, x, c)", x=X, c=f32[5, 2, 2]),
    r"do not fit \[1, 1, 1\]": Case("Conv(x, x, b)", x=f32[1, 1, 2], b=f32[3]),
    r"do not fit \[2, 1\]": Case("LayerNormalization(x, g)", x=f32[2, 1], g=f32[3]),
    r"do not fit \[2, 1, 2\]": Case("InstanceNormalization(x, g, g)", x=f32[2, 1, 2], g=f32[3]),
    "is not one axis": Case("DFT(x, , none)", x=f32, none=np.int64([])),
    "axis 5 is out of range": Case("Concat<axis=5>(x)", x=X),
    "num_outputs = -1": Case("Split<num_outputs=-1>(x)", x=X),
    "strides = .* must be positive": Case(
        "MaxUnpool<kernel_shape=[2], strides=[0]>(x, at)", x=f32[1, 1, 3], at=i64[1, 1, 3]
    ),
    "integer division by zero": Case("Mod(n, zero)", n=i32["N"], zero=np.int32(0)),
    "a length of -1 does not fit": Case(
        "n = Shape<end=1>(x); s = Sub(n, three); all = Expand(s, n); y = ReverseSequence(x, all)",
        x=f32["N", "N"], three=[3],
    ),
    "index 7 in 'at' is out of range": Case("GatherND(x, at)", x=X, at=[[7]]),
    "index -4 in 'at' is out of range": Case("Gather(x, at)", x=X, at=[-4, -4]),
    "index 5 .* an axis of size 1": Case("Gather(x, at)", x=f32[1, 3], at=i64[2].between(5, 6)),
    "index 6 .* an axis of size 1": Case(
        "ScatterElements(x, at, x)", x=f32[1], at=i64[1].between(6, 7)
    ),
    "division by zero": Case("s = Shape(x); y = Div(s, zero)", x=f32["N"], zero=[0]),
    r"B is \[1, 6\], not \[1, 24\]": Case("GRU(x, w, r, b)", b=f32[1, 6], **STEPS),
    r"P is \[1, 3\], not \[1, 9\]": Case(
        "LSTM(x, w, r, , , , , p)", p=f32[1, 3], **STEPS | {"r": f32[1, 12, 3]}
    ),
    "cannot be shared among 2": Case(
        "Attention(q, k, k)", q=f32[1, 2, 3, 4], k=f32[1, 0, 3, 4], opset=23
    ),
    r"g_idx of \[3\] is too short": Case(
        "com.microsoft.MatMulNBits<K=16, N=1, block_size=16>(x, w, s, , groups)",
        x=f32[1, 16], w=u8[1, 1, 8], s=f32[1], groups=i32[3],
    ),
    "cannot put u8.* in a sequence of float32": Case(
        "s = SequenceConstruct(x, n); y = SequenceAt(s, at)", x=X, n=u8[2, 3], at=i64
    ),
    "sequences of float32 and uint8": Flow(
        f"t = If(c) <then_branch = {sequence_of('x')}, else_branch = {sequence_of('n')}> "
        "y = ConcatFromSequence<axis=0>(t)",
        x=X, n=u8[2, 3], c=boolean,
    ),
    "its body gives no condition": Flow("y = Loop(n) <body = g (i, c) => () {}>", n=i64),
}  # fmt: skip


@pytest.mark.parametrize("message", CASES)
def test_the_error_names_the_node_and_the_cause(message):
    with pytest.raises(tempra.Error, match=rf"'node\d': .*{message}"):
        build(CASES[message].model(), "cpu").run(CASES[message].feeds())


def test_a_damaged_attribute_is_named():
    model = Case("ConstantOfShape(shape)", shape=[2]).model()
    value = onnx.numpy_helper.from_array(np.ones(1, np.float32))
    value.raw_data = b"abc"
    model.graph.node[0].attribute.append(onnx.helper.make_attribute("value", value))
    with pytest.raises(tempra.Error, match="'node0': attribute 'value': cannot read its data"):
        build(model, "cpu")


def test_an_input_that_is_declared_twice_is_named():
    model = Case("Neg(x)", x=X).model()
    model.graph.input.append(model.graph.input[0])
    with pytest.raises(tempra.Error, match="input 'x': the model declares it twice"):
        build(model, "cpu")
