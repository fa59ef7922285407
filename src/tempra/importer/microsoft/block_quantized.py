"""ONNX Runtime's operators for weights that are quantized in blocks, each with its own scale."""

from __future__ import annotations

import math

from tempra.errors import ModelError, ShapeError
from tempra.graph import primitives as p
from tempra.graph.encoded import CodeFormat, Encoding, unpacked
from tempra.graph.quantized import dequantize
from tempra.graph.value import Value
from tempra.importer.registry import importer, one_of
from tempra.importer.standard.nn.layers import matmul
from tempra.importer.standard.quantized.conversions import encoded_in_blocks, spread
from tempra.symbolic import dims
from tempra.symbolic.dims import Dim
from tempra.symbolic.dtypes import I64, U8

# What the 16 codes of bitsandbytes' two formats stand for, as fractions of a block's peak.
_FP4 = tuple(sign * size / 12 for sign in (1, -1) for size in (0, 0.0625, 8, 12, 4, 6, 2, 3))
_NF4 = (
    *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.09105004, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
)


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
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Value:
    """Each column of weights is cut into blocks. Accuracy level 4 allows 8-bit activations."""
    one_of("weight_prepacked", weight_prepacked, {0: None})
    one_of("bits", bits, dict.fromkeys((2, 4, 8)))
    if min(K, N, block_size) < 1:
        raise ShapeError("K, N and block_size must be positive")
    blocks = dims.ceildiv(K, block_size)

    def codes_of(x: Value, count: Dim) -> Value:
        return unpacked(x.reshape(N, dims.ceildiv(count * bits, 8)), bits, count)

    codes, scales = codes_of(packed, blocks * block_size).slice(1, 0, K), scales.reshape(N, blocks)
    if zeros is None:
        zeros = codes.like(2 ** (bits - 1)).stretched(N, blocks)
    else:
        zeros = codes_of(zeros, blocks) if zeros.dtype == U8 else zeros.reshape(N, blocks)
    if groups is not None:  # Any row of the weights may then belong to any block.
        a.graph.require(dims.is_at_most(K, groups.size), "g_idx of {} is too short", groups.shape)
        groups, block_size = groups.reshape(groups.size).slice(0, 0, K), 1
        scales, zeros = (x.gather(1, groups) for x in (scales, zeros))
    format = CodeFormat(bits, block_size, int8_activations=accuracy_level == 4)
    result = matmul(a, Encoding.of_rows(format, codes, scales, zeros).decoded().cast(a.dtype))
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
    levels = one_of("quant_type", quant_type, {0: _FP4, 1: _NF4})
    if min(K, N, block_size) < 1:
        raise ShapeError("K, N and block_size must be positive")
    pairs = unpacked(packed.reshape(dims.ceildiv(N * K, 2), 1), 4).flipped(1)
    codes = pairs.reshape(pairs.size).slice(0, 0, N * K)
    block = math.gcd(K, block_size)  # No run of this many crosses the end of a block or a row.
    scales = spread(peaks.reshape(peaks.size), codes, 0, block_size)
    scales = scales.slice(0, 0, N * K // block, block).reshape(N, K // block)
    encoding = Encoding.of_rows(CodeFormat(4, block, levels), codes.reshape(N, K), scales)
    return matmul(a, encoding.decoded().cast(a.dtype))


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
    one_of("bits", bits, dict.fromkeys((2, 4, 8)))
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
    values = dequantize(codes, for_each_code(scales), zero)
    if (table.rank, axis, blocked) == (2, 0, 1):  # It may be the weight of a product too.
        whole = _encoded_table(table, scales, zeros, bits, block_size)
        values = whole.gather(0, rows) if whole else values
    values = values.cast(scales.dtype)
    return is_inside.reshape(*indices.shape, *[1] * (table.rank - axis - 1)).select(values, 0)


def _encoded_table(
    table: Value, scales: Value, zeros: Value | None, bits: int, block_size: int
) -> Value | None:
    if not all(x.is_constant for x in (table, scales, zeros) if x):
        return None
    scales = scales.stretched(table.shape[0], scales.shape[-1])
    if table.dtype != U8:
        zeros = zeros and zeros.stretched(*scales.shape)
        return encoded_in_blocks(table, scales, zeros, 1, block_size)
    zero = unpacked(zeros, bits, scales.shape[1]) if zeros else table.like(2 ** (bits - 1))
    encoding = Encoding.of_rows(CodeFormat(bits, block_size), unpacked(table, bits), scales, zero)
    return encoding.decoded().swap_last()
