"""Models that come quantized, against ONNX Runtime or exact integer arithmetic."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from support.cases import Case, Tensor, assert_close, build, f32, i8, onnx_runtime, u8

rng = np.random.default_rng(0)
U, S = u8.between(0, 256), i8.between(-128, 128)
TWO_SIZES = [{"N": 2, "S": 21, "H": 7, "W": 6}, {"N": 1, "S": 1, "H": 3, "W": 4}]


def scales(*shape):
    return f32[shape].between(0.005, 0.02).weight


# Their values fill the whole range, where sums of pairs in 16 bits would saturate.
INTEGERS = {
    "unsigned by signed": Case("MatMulInteger(a, b)", a=U["S", 72], b=S[72, 40].weight),
    "signed, of odd depth": Case("MatMulInteger(a, b)", a=S["N", "S", 37], b=S[37, 33].weight),
    "every zero point": Case(
        "MatMulInteger(a, b, az, bz)", a=U["S", 50], b=U[50, 24].weight, az=U, bz=U[24].weight
    ),
    "two inputs": Case(
        "MatMulInteger(a, b, az, bz)", a=S[2, "S", 20], b=U[2, 20, "H"], az=np.int8(-7), bz=U
    ),
    "one column": Case("MatMulInteger(a, b)", a=U["S", 70], b=S[70].weight),
    "padding is the zero point": Case(
        "ConvInteger<pads=[1,2,1,0], strides=[1,2]>(x, w, xz, wz)",
        x=U["N", 16, "H", "W"],
        w=U[20, 16, 3, 3].weight,
        xz=np.uint8(113),
        wz=np.uint8(140),
    ),
    "signed image of few channels": Case(
        "ConvInteger<pads=[1,1,1,1]>(x, w)", x=S["N", 3, "H", "W"], w=S[40, 3, 3, 3].weight
    ),
    "groups": Case(
        "ConvInteger<group=2, pads=[1,1,1,1]>(x, w, xz, wz)",
        x=U["N", 12, "H", "W"],
        w=S[32, 6, 3, 3].weight,
        xz=U,
        wz=S[32].weight,
    ),
    "depthwise": Case(
        "ConvInteger<group=8>(x, w, xz)", x=U["N", 8, "H", "W"], w=S[8, 1, 2, 2].weight, xz=U
    ),
}


def check_exactly(case, engine):
    for run in range(len(TWO_SIZES)):
        case.sizes = TWO_SIZES
        feeds = case.feeds(run)
        (expected,) = ReferenceEvaluator(case.model()).run(None, feeds)
        assert_close(engine.run(feeds), {"y": expected})


@pytest.mark.parametrize("case", INTEGERS.values(), ids=INTEGERS)
def test_integer_products_are_exact(case, backend):
    check_exactly(case, build(case.model(), backend))


def layer(name, x, zero, operator, shape, axis):
    """Text and tensors for Q/DQ of `x`, and its product with per-channel int8 weights."""
    text = f"""{name}q = QuantizeLinear({x}, {name}s, {name}z)
        {name}d = DequantizeLinear({name}q, {name}s, {name}z)
        {name}v = DequantizeLinear<axis={axis}>({name}w, {name}t)
        {name} = {operator}({name}d, {name}v)"""
    weights = i8.between(-20, 20)[shape].weight
    return text, {
        f"{name}s": 0.05,
        f"{name}z": zero,
        f"{name}w": weights,
        f"{name}t": scales(shape[axis]),
    }


def chain(*parts, **inputs):
    texts = [part if isinstance(part, str) else part[0] for part in parts]
    tensors = {k: v for part in parts if not isinstance(part, str) for k, v in part[1].items()}
    return Case("\n".join(texts), sizes=TWO_SIZES, **inputs, **tensors)


RESIDUAL = chain(
    layer("a", "x", np.uint8(121), "Conv<pads=[1,1,1,1], strides=[2,2]>", (64, 16, 3, 3), 0),
    "r = Relu(a); m = MaxPool<kernel_shape=[2,2], pads=[0,0,1,1]>(r)",
    layer("b", "m", np.int8(-128), "Conv", (64, 64, 1, 1), 0),
    "sum = Add(b, bd); o = Relu(sum)",
    layer("c", "o", np.int8(0), "Conv", (24, 64, 1, 1), 0),
    "y = Identity(c)",
    x=f32["N", 16, "H", "W"],
)
DENSE = chain(
    layer("a", "x", np.int8(11), "MatMul", (64, 56), 1),
    "h = Add(a, bias); g = Gelu(h); f = Flatten<axis=2>(g)",
    layer("b", "f", np.uint8(20), "Gemm<transB=1>", (30, 56), 0),
    "y = Identity(b)",
    x=f32["N", "S", 64],
    bias=f32[56].weight,
)


def assert_same_but_for_ties(actual, expected):
    """A value that lies on the edge between two steps may go either way."""
    for got, want in zip(actual.values(), expected.values(), strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        got, want = got.astype(float), want.astype(float)
        assert np.linalg.norm(got - want) <= 2e-3 * np.linalg.norm(want)


def steps_of(engine):
    return (getattr(engine, "program", None) or engine._program).code.steps


@pytest.mark.parametrize(("case", "layers"), [(RESIDUAL, 3), (DENSE, 2)], ids=["conv", "dense"])
def test_qdq_layers_multiply_bytes_and_pass_bytes_on(case, layers, backend):
    engine = build(case.model(), backend)
    for run in range(2):
        feeds = case.feeds(run)
        assert_same_but_for_ties(engine.run(feeds), onnx_runtime(case.model(), feeds))
    products = [step.work for step in steps_of(engine) if step.work.precision == "int8"]
    products = [work for work in products if work.flops != 0][-layers:]
    assert len(products) == layers
    assert {work.result.dtype.itemsize for work in products[:-1]} == {1}


def test_fp8_qdq_layers(backend):
    fp8 = ml_dtypes.float8_e4m3fn
    case = Case(
        """q = QuantizeLinear(x, s, z); d = DequantizeLinear(q, s, z)
        v = DequantizeLinear(w, t); y = MatMul(d, v)""",
        x=f32["S", 64],
        s=0.005,
        z=np.zeros((), fp8),
        w=rng.normal(0, 50, (64, 48)).astype(fp8),
        t=scales(48),
    )
    engine, feeds = build(case.model(), backend), case.feeds()
    (expected,) = ReferenceEvaluator(case.model()).run(None, feeds)
    assert_same_but_for_ties(engine.run(feeds), {"y": expected})
    multiplies = {step.work.precision for step in steps_of(engine)}
    assert ("float8_e4m3fn" in multiplies) == (backend != "cpu")


def test_blocked_int4_weights(backend):
    int4 = Tensor(np.dtype(ml_dtypes.int4))
    case = Case(
        "v = DequantizeLinear<axis=0, block_size=16>(w, t, z); y = MatMul(x, v)",
        x=f32["S", 56],
        w=rng.integers(-8, 8, (56, 40)).astype(int4.dtype),
        t=scales(4, 40),
        z=rng.integers(-8, 8, (4, 40)).astype(int4.dtype),
        sizes=TWO_SIZES,
    )
    case.check(backend)


P = {"s": 0.04, "z": np.uint8(120), "t": 0.09, "v": np.uint8(101)}
IMAGE = U["N", 4, "H", "W"]
CONTRIBUTED = {
    "4-bit": Case(
        "com.microsoft.MatMulNBits<K=40, N=24, bits=4, block_size=16>(x, w, s, z)",
        x=f32["N", "S", 40],
        w=U[24, 3, 8].weight,
        s=scales(72),
        z=U[48].weight,
    ),
    "8-bit": Case(
        "com.microsoft.MatMulNBits<K=64, N=24, bits=8, block_size=32>(x, w, s)",
        x=f32["S", 64],
        w=U[24, 2, 32].weight,
        s=scales(24, 2),
    ),
    "dynamic": Case(
        "com.microsoft.DynamicQuantizeMatMul(x, w, s, z, b)",
        x=f32["S", 48],
        w=U[48, 32].weight,
        s=scales(32),
        z=U[32].weight,
        b=f32[32].weight,
    ),
    "gemm": Case(
        "com.microsoft.QGemm<transB=1>(x, s, z, w, s, z, c, big, v)",
        x=U["S", 48],
        w=U[32, 48].weight,
        c=np.arange(32, dtype=np.int32) * 99,
        big=1.1,
        **P,
    ),
    "add": Case(
        "com.microsoft.QLinearAdd(x, s, z, w, t, v, big, v)", x=IMAGE, w=IMAGE, big=0.1371, **P
    ),
    "mul": Case(
        "com.microsoft.QLinearMul(x, s, z, w, t, v, big, v)", x=IMAGE, w=IMAGE, big=0.3371, **P
    ),
    "sigmoid": Case("com.microsoft.QLinearSigmoid(x, s, z, fine, v)", x=IMAGE, fine=0.007, **P),
    "leaky": Case("com.microsoft.QLinearLeakyRelu<alpha=0.13>(x, s, z, t, v)", x=IMAGE, **P),
    "softmax": Case(
        "com.microsoft.QLinearSoftmax<opset=13>(x, s, z, fine, zero)",
        x=IMAGE,
        fine=1 / 256,
        zero=np.uint8(0),
        **P,
    ),
    "concat": Case("com.microsoft.QLinearConcat<axis=1>(t, v, x, s, z, x, t, v)", x=IMAGE, **P),
    "pool": Case(
        "com.microsoft.QLinearAveragePool<kernel_shape=[3,3]>(x, s, z, odd, v)",
        x=IMAGE,
        odd=0.0371,
        **P,
    ),
    "global pool": Case(
        "com.microsoft.QLinearGlobalAveragePool<channels_last=0>(x, s, z, odd, v)",
        x=IMAGE,
        odd=0.0371,
        **P,
    ),
}


@pytest.mark.parametrize("case", CONTRIBUTED.values(), ids=CONTRIBUTED)
def test_onnx_runtimes_own_operators(case):
    model, feeds = case.model(), case.feeds()
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    assert_same_but_for_ties(build(model, "cpu").run(feeds), onnx_runtime(model, feeds))
