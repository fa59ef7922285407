"""The kernels that decode 2-, 4-, 8- and 16-bit weights. tests/targets has other targets."""

import numpy as np
import pytest
from cpu_harness import build_like, check, fenced

import tempra
from support.cases import Case, assert_close, f16, f32, i64, onnx_runtime, u8
from support.microsoft import Fused

BYTES, SCALES = u8.between(0, 256).weight, f32.between(0.005, 0.02).weight
ROWS = [{"S": 1}, {"S": 7}, {"S": 70}]


def layers(accuracy_level):
    """Each has ragged edges. The first two share their input."""
    product = f"ms.MatMulNBits<accuracy_level={accuracy_level}, "
    return Fused(
        f"""y0 = {product}K=96, N=41, block_size=32>(a, w0, s0, z0, , bias)
        y1 = {product}K=96, N=33, bits=8, block_size=64>(a, w1, s1)
        y2 = {product}K=40, N=5, bits=2, block_size=16>(b, w2, s2)""",
        a=f32["S", 96],
        b=f32["S", 40],
        w0=BYTES[41, 3, 16],
        s0=SCALES[41, 3],
        z0=BYTES[41, 2],
        bias=f32[41].weight,
        w1=BYTES[33, 2, 64],
        s1=SCALES[33, 2],
        w2=BYTES[5, 3, 4],
        s2=SCALES[5, 3],
        sizes=ROWS,
    )


LEVELS = Fused(
    "ms.MatMulBnb4<K=48, N=21, block_size=16, quant_type=1>(x, w, s)",
    x=f32["S", 48],
    w=BYTES[504],
    s=SCALES[63],
    sizes=ROWS,
)
HALVES = Case(
    "x = Gather(table, ids); y = Gemm<transB=1>(x, table)",
    ids=i64["S"].between(-61, 61),
    table=f16[61, 45].weight,
    sizes=ROWS,
)


def rounded_to_bytes(x, chunk):
    """Each chunk of a row as the nearest multiples of its peak / 127."""
    rows, depth = x.shape
    chunks = np.pad(x, [(0, 0), (0, -depth % chunk)]).reshape(rows, -1, chunk)
    peaks = np.abs(chunks).max(-1, keepdims=True)
    steps = np.rint(chunks * (np.float32(127) / peaks))
    return (steps * peaks / 127).reshape(rows, -1)[:, :depth].copy()


def with_rounded_activations(model, feeds):
    """What accuracy level 4 means here, by ONNX Runtime's float kernels."""
    rounded = {"a": rounded_to_bytes(feeds["a"], 32), "b": rounded_to_bytes(feeds["b"], 16)}
    return onnx_runtime(layers(0).model(), rounded)


def products(engine):
    return [step for step in engine._program.code.steps if step.kind == "matmul"]


def test_activations_stay_floats_unless_the_model_allows_bytes():
    engine = check(layers(0), "avx2", threads=2)
    assert {step.work.precision for step in products(engine)} == {"float32"}


@pytest.mark.parametrize("target", ["avx2", "sse4"])
def test_sums_of_rounded_activations_are_exact(target):
    case = layers(4)
    engine = build_like(target, case.model(), threads=2)
    for feeds in map(case.feeds, range(len(ROWS))):
        feeds["a"][0, :32] = 1  # These give the largest sums that 16 bits must hold.
        results = engine.run({name: fenced(x) for name, x in feeds.items()})
        assert_close(results, with_rounded_activations(case.model(), feeds))
    assert [step.kind for step in engine._program.code.steps].count("loop") == 2

    feeds["a"][0], feeds["a"][1, 40] = 0, np.nan
    y = engine.run(feeds)["y1"]
    assert (y[0] == 0).all()
    assert np.isnan(y[1]).all()
    assert np.isfinite(y[2:]).all()


def test_float16_weights_stay_float16_and_a_tied_table_is_kept_once():
    engine = build_like("avx2", HALVES.model())
    for feeds in map(HALVES.feeds, range(len(ROWS))):
        assert_close(engine.run(feeds), onnx_runtime(HALVES.model(), feeds))
    assert engine.summary().streamable_weights_size_in_bytes == 2 * 64 * 48


def test_a_table_of_levels_without_avx2():
    check(LEVELS, "sse4", symbolic=False)


def test_an_override_keeps_activations_in_floats():
    overrides = {"MatMulNBits": "fp32"}
    engine = tempra.build(layers(4).model(False), device="cpu", precision_overrides=overrides)
    feeds = layers(4).feeds()
    assert_close(engine.run(feeds), onnx_runtime(layers(0).model(), feeds))
