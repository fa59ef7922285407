"""A decoder's products of one row with 4-bit weights, in each way to write them."""

from dataclasses import astuple

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import tempra
from support.cases import build, f32, onnx_runtime
from support.marks import on_gpus
from support.microsoft import Fused
from tempra.backends.cuda.generation import Generator
from tempra.backends.cuda.kernels.matvec import WholeColumns
from tempra.backends.cuda.kernels.nibble_matvec import NibbleColumns
from tempra.lowering.matvec import MatvecKernel

TACTICS = [
    WholeColumns(length=4, warps=2),
    NibbleColumns(length=8, warps=2),
    NibbleColumns(length=32, warps=8),
    NibbleColumns(length=64, warps=4),
]


@pytest.fixture(params=TACTICS, ids=lambda x: f"{type(x).__name__}{astuple(x)}")
def tactic(request, monkeypatch):
    ranked, used = Generator.tactics, []

    def tactics(self, kernel, point):
        offered = ranked(self, kernel, point)
        if not isinstance(kernel, MatvecKernel):
            return offered
        if request.param.is_gluon and not self.gpu.has_wide_tensor_cores:
            used.append(None)
            pytest.skip("this card's tensor cores are too old")
        used.extend(x for x in offered if type(x) is type(request.param))
        return [request.param]

    monkeypatch.setattr(Generator, "tactics", tactics)
    yield request.param
    assert used


def layer(text, depth, columns, block, **inputs):
    """`text` has products by `w0` and `w1`, such as `y = {0}(x, w0, s0)`."""
    rng, blocks = np.random.default_rng(0), -(-depth // block)
    weights = {}
    for n in range(2):
        weights[f"w{n}"] = rng.integers(0, 256, (columns, blocks, block // 2), "u1")
        weights[f"s{n}"] = rng.uniform(-0.02, 0.02, columns * blocks).astype("f2").astype("f4")
        weights[f"z{n}"] = rng.integers(0, 256, columns * -(-blocks // 2), "u1")
    product = f"ms.MatMulNBits<K={depth}, N={columns}, bits=4, block_size={block}>"
    used = {name: x for name, x in weights.items() if name in text}
    return beside_a_cache(text.format(product), x=f32[1, depth], **inputs, **used)


def beside_a_cache(text, **keywords):
    """Only a model with one has kernels for a single token."""
    text += "; y1 = Concat<axis=0>(past, tail)"
    return Fused(text, past=f32["T", 4], tail=f32[1, 4], **keywords)


def reference(model, feeds):
    return {"y": ReferenceEvaluator(model).run(["y"], feeds)[0]}


def error_of(case, backend, feeds=None, oracle=onnx_runtime):
    model, feeds = case.model(), case.feeds() | (feeds or {})
    got = build(model, backend, precision="fp16", state={"past": "y1"}).run(feeds)["y"]
    want = oracle(model, feeds)["y"]
    return np.abs(got - want).max() / np.abs(want).max()


@on_gpus
@pytest.mark.parametrize(
    ("depth", "columns", "block"), [(72, 21, 32), (1024, 64, 128), (1100, 9, 64)]
)
def test_a_product_with_zero_points_and_a_residual(depth, columns, block, tactic, backend):
    text = "h = {0}(x, w0, s0, z0); y = Add(h, r)"
    assert error_of(layer(text, depth, columns, block, r=f32[1, columns]), backend) < 1e-3


@on_gpus
@pytest.mark.parametrize("scales", [(), (24,)], ids=["tensor", "column"])
def test_one_scale_for_a_whole(scales, tactic, backend):
    rng = np.random.default_rng(0)
    case = beside_a_cache(
        "w = DequantizeLinear<axis=1>(codes, scales); y = MatMul(x, w)",
        x=f32[1, 150],
        codes=rng.integers(-8, 8, (150, 24)).astype(ml_dtypes.int4),
        scales=rng.uniform(0.01, 0.02, scales).astype("f4"),
    )
    assert error_of(case, backend, oracle=reference) < 1e-3


@on_gpus
@pytest.mark.skipif(onnx.defs.onnx_opset_version() < 29, reason="needs a newer onnx")
def test_blocks_with_offsets(tactic, backend):
    blocks = np.random.default_rng(0).integers(0, 256, (12 * 2, 144), np.uint8)
    blocks[:, :4] = np.array([1e-3, 7e-3], "f2").view("u1")  # the factors of scales and offsets
    case = beside_a_cache(
        'w = DequantizePacked<format="gguf:q4_k", shape=[12,512]>(data); y = Gemm<transB=1>(x, w)',
        x=f32[1, 512],
        data=blocks.reshape(-1),
        opset=29,
    )
    assert error_of(case, backend, oracle=reference) < 1e-3


@on_gpus
@pytest.mark.parametrize("norm", ["SimplifiedLayerNormalization", "LayerNormalization"])
def test_a_gated_product_of_a_normalized_row(norm, tactic, backend):
    text = f"""n = {norm}(x, gain); g = {{0}}(n, w0, s0); u = {{0}}(n, w1, s1)
        s = Sigmoid(g); gs = Mul(g, s); y = Mul(gs, u)"""
    case = layer(text, 576, 40, 32, gain=f32[576].between(0.5, 1.5).weight)
    assert error_of(case, backend) < 2e-3


@on_gpus
@pytest.mark.parametrize("peak", [2.0**-17, 1, 6e4])
def test_operands_of_all_sizes_in_one_run_lose_no_digits(peak, tactic, backend):
    rng = np.random.default_rng(1)
    x = peak * rng.uniform(-1, 1, (1, 256)) * 2.0 ** -rng.integers(0, 14, (1, 256))
    case = layer("y = {0}(x, w0, s0)", 256, 16, 32)
    assert error_of(case, backend, {"x": x.astype("f2").astype("f4")}) < 1e-3


@on_gpus
def test_an_operand_beyond_float16_is_multiplied_or_reported(tactic, backend):
    case = layer("n = Mul(x, x); y = {0}(n, w0, s0)", 64, 8, 32)
    feeds = {"x": np.full((1, 64), 260, "f4")}
    if isinstance(tactic, WholeColumns):
        assert error_of(case, backend, feeds) < 1e-3
    else:
        with pytest.raises(tempra.Error, match="beyond the range of float16"):
            error_of(case, backend, feeds)
