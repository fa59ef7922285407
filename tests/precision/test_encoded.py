"""Weights of 2, 4 and 8 bits reach their products and lookups whole, in every form they come in."""

import functools
from unittest import mock

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import tempra
from support.cases import assert_close, build, f16, f32, i8, i64, onnx_runtime, u8
from support.microsoft import Fused
from tempra.importer.standard.quantized.gguf import FORMATS
from tempra.lowering.formulas.encoded import CodeLayout
from tempra.lowering.fusion import lower
from tempra.lowering.kernels import MatmulKernel
from tempra.passes.rewrite import apply_rules
from tempra.precision.rewrites import QUANTIZING_PASSES

BYTES, SIGNED = u8.between(0, 256).weight, i8.between(-128, 128).weight
SCALES, HALF_SCALES = f32.between(0.005, 0.02).weight, f16.between(0.005, 0.02).weight
ROWS = [{"S": 1}, {"S": 3}, {"S": 37}]
RNG = np.random.default_rng(0)
Encoded = functools.partial(Fused, sizes=ROWS)


def nibbles(*shape, dtype=ml_dtypes.int4):
    return RNG.integers(0, 16, shape).astype(dtype)


CASES = {
    "4 bits with zero points, and ragged edges": Encoded(
        "ms.MatMulNBits<K=72, N=41, block_size=16>(x, w, s, z)",
        x=f32["S", 72],
        w=BYTES[41, 5, 8],
        s=SCALES[41, 5],
        z=BYTES[41, 3],
    ),
    "8 bits in long blocks": Encoded(
        "ms.MatMulNBits<K=192, N=32, bits=8, block_size=128>(x, w, s)",
        x=f32[2, "S", 192],
        w=BYTES[32, 2, 128],
        s=SCALES[32, 2],
    ),
    "2 bits": Encoded(
        "ms.MatMulNBits<K=64, N=70, bits=2, block_size=32>(x, w, s)",
        x=f32["S", 64],
        w=BYTES[70, 2, 8],
        s=SCALES[70, 2],
    ),
    "float16": Encoded(
        "ms.MatMulNBits<K=64, N=48, block_size=32>(x, w, s)",
        x=f16["S", 64],
        w=BYTES[48, 2, 16],
        s=HALF_SCALES[48, 2],
    ),
    "a table of levels": Encoded(
        "ms.MatMulBnb4<K=96, N=24, block_size=64, quant_type=1>(x, w, s)",
        x=f32["S", 96],
        w=BYTES[1152],
        s=SCALES[36],
    ),
    "blocks of int4": Encoded(
        "w = DequantizeLinear<axis=0, block_size=32>(q, s, z); y = MatMul(x, w)",
        x=f32["S", 80],
        q=nibbles(80, 21),
        s=SCALES[3, 21],
        z=nibbles(3, 21),
    ),
    "blocks of a transposed uint4": Encoded(
        "w = DequantizeLinear<axis=1, block_size=8>(q, s); y = Gemm<transB=1>(x, w, b)",
        x=f32["S", 40],
        q=nibbles(33, 40, dtype=ml_dtypes.uint4),
        s=SCALES[33, 5],
        b=f32[33].weight,
    ),
    "int8 by channel": Encoded(
        "w = DequantizeLinear<axis=1>(q, s, z); y = MatMul(x, w)",
        x=f32["S", 45],
        q=SIGNED[45, 30],
        s=SCALES[30],
        z=SIGNED[30],
    ),
    "a gated pair": Encoded(
        "a = ms.MatMulNBits<K=64, N=40, block_size=32>(x, w0, s0); g = Sigmoid(a)\n"
        "b = ms.MatMulNBits<K=64, N=40, block_size=32>(x, w1, s1); y = Mul(g, b)",
        x=f32["S", 64],
        **{f"w{n}": BYTES[40, 2, 16] for n in range(2)},
        **{f"s{n}": SCALES[40, 2] for n in range(2)},
    ),
    "projections of two formats": Encoded(
        "a = ms.MatMulNBits<K=64, N=40, block_size=32>(x, w0, s0); y0 = Transpose(a)\n"
        "b = ms.MatMulNBits<K=64, N=40, block_size=32>(x, w1, s1); y1 = Transpose(b)\n"
        "c = ms.MatMulNBits<K=64, N=40, bits=8, block_size=32>(x, w2, s2); y2 = Transpose(c)",
        x=f32["S", 64],
        **{f"w{n}": BYTES[40, 2, size] for n, size in enumerate([16, 16, 32])},
        **{f"s{n}": SCALES[40, 2] for n in range(3)},
    ),
    "a tied table of 4 bits": Encoded(
        "table = Reshape(w, shape); x = ms.GatherBlockQuantized<block_size=32>(table, ids, s)\n"
        "y = ms.MatMulNBits<K=64, N=50, block_size=32>(x, w, s)",
        ids=i64["S"].between(-50, 50),
        w=BYTES[50, 2, 16],
        shape=[50, 32],
        s=SCALES[50, 2],
    ),
    "a tied table of int8": Encoded(
        "table = DequantizeLinear<axis=0>(q, s); x = Gather(table, ids)\n"
        "y = Gemm<transB=1>(x, table)",
        ids=i64["S"].between(-48, 48),
        q=SIGNED[48, 64],
        s=SCALES[48],
    ),
}


def products_of(case):
    graph = case.optimized_graph()
    apply_rules(graph, QUANTIZING_PASSES["encode"])
    return [kernel for kernel in lower(graph).kernels if isinstance(kernel, MatmulKernel)]


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_matches_onnx_runtime(case, device):
    assert all(product.encoded for product in products_of(case))
    case.check(device)


@pytest.mark.parametrize("name", [next(iter(CASES)), "a gated pair", "a tied table of int8"])
def test_the_gpus_kernels_under_the_interpreter(name):
    CASES[name].check("interpreted")


def test_projections_of_one_format_are_one_product():
    products = products_of(CASES["projections of two formats"])
    assert [(x.encoded.format.bits, x.b.shape[2]) for x in products] == [(4, 80), (8, 40)]
    assert not any(x.encoded.zeros.loads for x in products)


def test_a_table_reads_any_layout_back():
    case, layout = CASES["a tied table of 4 bits"], CodeLayout(1, fields=2, depth=64, words=4)
    with mock.patch("tempra.backends.cpu.templates.code_layout", return_value=layout):
        case.check("cpu", symbolic=False)


def test_a_tied_table_is_kept_once_and_can_be_streamed_and_refitted(device, tmp_path):
    case = Encoded(
        "table = Reshape(w, shape); x = ms.GatherBlockQuantized<block_size=32>(table, ids, s)\n"
        "y = ms.MatMulNBits<K=256, N=2048, block_size=32>(x, w, s)",
        ids=i64[2].between(0, 2048),
        w=BYTES[2048, 8, 16],
        shape=[2048, 128],
        s=SCALES[2048, 8],
    )
    build(case.model(), device).save(tmp_path / "engine")
    engine = tempra.load(tmp_path / "engine", device=device, weight_budget=0)
    summary = engine.summary()
    assert summary.streamable_weights_size_in_bytes == summary.total_weights_size_in_bytes - 16
    case.tensors["w"] = u8.between(30, 200)[2048, 8, 16].weight
    engine.refit(case.model())
    assert_close(engine.run(case.feeds()), onnx_runtime(case.model(), case.feeds()))


def test_the_meaning_of_decoding():
    CASES["4 bits with zero points, and ragged edges"].check_meaning()
    CASES["a table of levels"].check_meaning()


@pytest.mark.parametrize("axis", [0, 1])
def test_a_dequantized_table_is_not_expanded(axis, device):
    case = Encoded(
        f"table = DequantizeLinear<axis={axis}>(q, s); y = Gather(table, ids)",
        ids=i64["S"].between(-64, 64),
        q=SIGNED[64, 64],
        s=SCALES[64],
    )
    assert case.check(device).summary().streamable_weights_size_in_bytes < 1.15 * 64 * 68


@pytest.mark.skipif(onnx.defs.onnx_opset_version() < 29, reason="needs a newer onnx")
@pytest.mark.parametrize("name", ["q8_0", "q2_k", "iq4_nl"])
def test_a_product_of_gguf_blocks(name):
    elements, size, _ = FORMATS[f"gguf:{name}"]
    rows = 1024 // size + 1
    case = Encoded(
        f'w = DequantizePacked<format="gguf:{name}", shape=[{rows},{2 * elements}]>(data)\n'
        "y = Gemm<transB=1>(x, w)",
        x=f32["S", 2 * elements],
        data=RNG.integers(0, 256, 2 * rows * size, np.uint8) & 0xBF,  # Each scale is then finite.
        opset=29,
    )
    assert all(product.encoded for product in products_of(case))
    engine, reference = build(case.model(), "cpu"), ReferenceEvaluator(case.model())
    for feeds in map(case.feeds, range(3)):
        assert_close(engine.run(feeds), {"y": reference.run(None, feeds)[0]})
