"""ONNX Runtime's operators for weights that are quantized in blocks, each with its own scale."""

from __future__ import annotations

from tempra.errors import ModelError, ShapeError
from tempra.graph import primitives as p
from tempra.graph.quantized import dequantize
from tempra.graph.value import Value
from tempra.importer.registry import importer, one_of
from tempra.importer.standard.nn.layers import matmul
from tempra.importer.standard.quantized.conversions import spread
from tempra.symbolic import dims
from tempra.symbolic.dims import Dim
from tempra.symbolic.dtypes import F32, I32, I64, U8

# What the 16 codes of bitsandbytes' two formats stand for, as fractions of a block's peak.
_FP4 = tuple(sign * size / 12 for sign in (1, -1) for size in (0, 0.0625, 8, 12, 4, 6, 2, 3))
_NF4 = (
    *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.09105004, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
)


def unpacked(packed: Value, bits: int, count: Dim | None = None) -> Value:
    """The first `count` codes along the last axis. A byte holds them from its low bits up."""
    one_of("bits", bits, dict.fromkeys((2, 4, 8)))
    if packed.dtype != U8:
        raise ModelError(f"packed codes must be uint8, not {packed.type}")
    total, codes = packed.shape[packed.axis(-1)] * (8 // bits), packed
    if bits < 8:
        shifts = packed.graph.constant(range(0, 8, bits), U8)
        codes = packed.stacked(-1).map("shr", shifts) & (2**bits - 1)
    count = total if count is None else count
    packed.graph.require(dims.is_at_most(count, total), "{} holds too few codes", packed.shape)
    return codes.reshape(*packed.shape[:-1], total).slice(-1, 0, count)


@importer("com.microsoft.MatMulNBits")
def matmul_n_bits(
    a: Value,
    packed: Value,
    scales: Value,
    zeros: Value | None = None,
    groups: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,  # noqa: N803
    N: int,  # noqa: N803
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,  # It permits rounding the activations, which is never done here.
    weight_prepacked: int = 0,
) -> Value:
    """Each column of weights is cut into blocks."""
    one_of("weight_prepacked", weight_prepacked, {0: None})
    one_of("bits", bits, dict.fromkeys((2, 4, 8)))
    if min(K, N, block_size) < 1:
        raise ShapeError("K, N and block_size must be positive")
    blocks = dims.ceildiv(K, block_size)

    def codes_of(x: Value, count: Dim) -> Value:
        return unpacked(x.reshape(N, dims.ceildiv(count * bits, 8)), bits, count)

    def for_each_weight(x: Value) -> Value:
        x = x.reshape(N, blocks)
        if groups is None:
            return spread(x, q, 1, block_size)
        x.graph.require(dims.is_at_most(K, groups.size), "g_idx of {} is too short", groups.shape)
        return x.gather(1, groups.reshape(groups.size).slice(0, 0, K))

    q = codes_of(packed, blocks * block_size).slice(1, 0, K)
    if zeros is None:
        weights = dequantize(q, for_each_weight(scales), q.like(2 ** (bits - 1)))
    else:
        zeros = for_each_weight(codes_of(zeros, blocks) if zeros.dtype == U8 else zeros)
        weights = dequantize(q.cast(zeros.dtype), for_each_weight(scales), zeros)
    result = matmul(a, weights.cast(a.dtype).swap_last())
    return result + bias if bias else result


@importer("com.microsoft.MatMulBnb4")
def matmul_bnb4(
    a: Value,
    packed: Value,
    peaks: Value,
    *,
    K: int,  # noqa: N803
    N: int,  # noqa: N803
    block_size: int,
    quant_type: int,
    training_mode: int = 0,  # It only affects how ONNX Runtime caches the weights.
    transB: int = 1,  # noqa: N803
) -> Value:
    """Blocks run through the flattened [N, K] weights, and a byte's first code is its high half."""
    one_of("transB", transB, {1: None})  # The other form is for training.
    table = a.graph.constant(one_of("quant_type", quant_type, {0: _FP4, 1: _NF4}), F32)
    if min(K, N, block_size) < 1:
        raise ShapeError("K, N and block_size must be positive")
    pairs = unpacked(packed.reshape(dims.ceildiv(N * K, 2), 1), 4).flipped(1)
    codes = pairs.reshape(pairs.size).slice(0, 0, N * K)
    scales = spread(peaks.reshape(peaks.size), codes, 0, block_size).cast(F32)
    weights = (table.gather(0, codes.cast(I32)) * scales).reshape(N, K).cast(a.dtype)
    return matmul(a, weights.swap_last())


@importer("com.microsoft.GatherBlockQuantized")
def gather_block_quantized(
    table: Value,
    indices: Value,
    scales: Value,
    zeros: Value | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    """Only the rows that are picked are decoded, so the table stays narrow in memory."""
    axis, blocked, is_packed = table.axis(gather_axis), table.axis(quantize_axis), table.dtype == U8
    if is_packed and bits < 8 and not axis < blocked == table.rank - 1:
        raise ModelError("packed codes must be quantized along the last axis, and not gathered")
    size, indices = table.shape[axis], indices.cast(I64)
    block_size = block_size or dims.typical(table.shape[blocked])
    is_inside = (indices >= -size) & (indices < size)  # Any other index gives zeros.
    rows = is_inside.select((indices < 0).select(indices + size, indices), 0)
    codes = table.gather(axis, rows)
    codes = unpacked(codes, bits) if is_packed else codes

    def for_each_code(x: Value) -> Value:
        x = x.stretched(*p.replaced(table.shape, blocked, x.shape[x.axis(blocked)]))
        if axis == blocked:
            return x.gather(axis, rows / block_size)
        return spread(x.gather(axis, rows), codes, moved_to, block_size)

    moved_to = blocked if blocked < axis else blocked + indices.rank - 1
    if zeros is None:
        zero = codes.like(2 ** (bits - 1) if is_packed else 0)
    elif is_packed and bits < 8:
        count = scales.shape[scales.axis(blocked)]
        zero = spread(unpacked(zeros.gather(axis, rows), bits, count), codes, -1, block_size)
    else:
        zero = for_each_code(zeros)
    values = dequantize(codes, for_each_code(scales), zero).cast(scales.dtype)
    return is_inside.reshape(*indices.shape, *[1] * (table.rank - axis - 1)).select(values, 0)
