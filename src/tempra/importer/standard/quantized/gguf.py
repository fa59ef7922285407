"""DequantizePacked: the block formats of GGUF files, apart from those with large codebooks.

A format's reader takes bytes as [blocks, size], and gives the codes and the scales in them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tempra.errors import ModelError
from tempra.graph import primitives as p
from tempra.graph.encoded import CodeFormat, Encoding
from tempra.graph.value import Value
from tempra.importer.registry import Ints, element_type, importer, one_of
from tempra.symbolic import dims
from tempra.symbolic.dtypes import F16, F32, I8, I16, I32, U8, DType

_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_DOUBLED_FP4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


class _Blocks(NamedTuple):
    """Each tensor has a row for each block. Several scales cut a block into equal parts."""

    bits: int  # the fewest of 2, 4 and 8 that hold a code
    codes: Value
    scales: Value
    zero: int = 0
    offsets: Value | None = None
    levels: tuple[int, ...] = ()


def _float(blocks: Value, start: int, dtype: DType = F16) -> Value:
    word = I16 if dtype == F16 else I32
    pieces = (
        blocks.slice(1, start + n, 1).cast(word).map("shl", 8 * n) for n in range(word.itemsize)
    )
    return functools.reduce(Value.__or__, pieces).apply(p.Reinterpret(dtype))


def _times(blocks: Value, start: int, factors: Value) -> Value:
    return _float(blocks, start).cast(F32) * factors.cast(F32)


def _codes(blocks: Value, start: int, size: int, bits: int, run: int) -> Value:
    """A run of bytes holds a run of codes in its lowest bits, another in the next, and so on."""
    runs = blocks.slice(1, start, size).cast(I32).unflattened(1, size // run, 1, run)
    shifts = (blocks.graph.iota(8 // bits) * bits).cast(I32).along(0, 2)
    return (runs.map("shr", shifts) & (2**bits - 1)).reshape(blocks.shape[0], size * 8 // bits)


def _signed(blocks: Value, start: int, size: int) -> Value:
    return blocks.slice(1, start, size).apply(p.Reinterpret(I8)).cast(F32)


def _four(blocks: Value, start: int) -> Value:
    return _codes(blocks, start, 16, 4, 16)


def _five(blocks: Value, start: int) -> Value:
    return _four(blocks, start + 4) + _codes(blocks, start, 4, 1, 1) * 16


def _eight(blocks: Value, start: int, size: int, scales: Value) -> _Blocks:
    return _Blocks(8, blocks.slice(1, start, size).map("xor", 128), scales, 128)


def _q2_k(b: Value) -> _Blocks:
    scales, floors = _codes(b, 0, 16, 4, 16).cast(F32).unflattened(1, 2, 16).unstacked(1, 2)
    codes = _codes(b, 16, 64, 2, 32)
    return _Blocks(2, codes, _times(b, 80, scales), offsets=-_times(b, 82, floors))


def _q3_k(b: Value) -> _Blocks:
    scales = _codes(b, 96, 8, 4, 8) + _codes(b, 104, 4, 2, 4) * 16 - 32
    codes = _codes(b, 32, 64, 2, 32) + _codes(b, 0, 32, 1, 32) * 4
    return _Blocks(4, codes, _times(b, 108, scales), 4)


def _affine_k(b: Value, bits: int, codes: Value) -> _Blocks:
    """Eight scales and eight floors of six bits. The last four of each are in two pieces."""
    whole = b.slice(1, 4, 8).cast(I32).unflattened(1, 2, 4)
    pieced = _codes(b, 12, 4, 4, 4).unflattened(1, 2, 4) + whole.map("shr", 6) * 16
    scales, floors = (whole & 63).concat(2, pieced).unstacked(1, 2)
    return _Blocks(bits, codes, _times(b, 0, scales), offsets=-_times(b, 2, floors))


def _q6_k(b: Value) -> _Blocks:
    codes = _codes(b, 0, 128, 4, 64) + _codes(b, 128, 64, 2, 32) * 16
    return _Blocks(8, codes, _times(b, 208, _signed(b, 192, 16)), 32)


def _iq4_xs(b: Value) -> _Blocks:
    scales = _codes(b, 4, 4, 4, 1) + _codes(b, 2, 2, 2, 1) * 16 - 32
    return _Blocks(4, _codes(b, 8, 128, 4, 16), _times(b, 0, scales), levels=_NONLINEAR)


def _mxfp4(b: Value) -> _Blocks:
    halved_powers = b.graph.constant(np.ldexp(0.5, np.arange(256) - 127), F32)
    scales = halved_powers.gather(0, b.slice(1, 0, 1).cast(I32))
    return _Blocks(4, _four(b, 1), scales, levels=_DOUBLED_FP4)


# The elements and the bytes of a block, and its reader.
FORMATS: dict[str, tuple[int, int, Callable[[Value], _Blocks]]] = {
    "gguf:q4_0": (32, 18, lambda b: _Blocks(4, _four(b, 2), _float(b, 0), 8)),
    "gguf:q4_1": (32, 20, lambda b: _Blocks(4, _four(b, 4), _float(b, 0), offsets=_float(b, 2))),
    "gguf:q5_0": (32, 22, lambda b: _Blocks(8, _five(b, 2), _float(b, 0), 16)),
    "gguf:q5_1": (32, 24, lambda b: _Blocks(8, _five(b, 4), _float(b, 0), offsets=_float(b, 2))),
    "gguf:q8_0": (32, 34, lambda b: _eight(b, 2, 32, _float(b, 0))),
    "gguf:q8_1": (32, 36, lambda b: _eight(b, 4, 32, _float(b, 0))),
    "gguf:q2_k": (256, 84, _q2_k),
    "gguf:q3_k": (256, 110, _q3_k),
    "gguf:q4_k": (256, 144, lambda b: _affine_k(b, 4, _codes(b, 16, 128, 4, 32))),
    "gguf:q5_k": (
        256,
        176,
        lambda b: _affine_k(b, 8, _codes(b, 48, 128, 4, 32) + _codes(b, 16, 32, 1, 32) * 16),
    ),
    "gguf:q6_k": (256, 210, _q6_k),
    "gguf:q8_k": (256, 292, lambda b: _eight(b, 4, 256, _float(b, 0, F32))),
    "gguf:iq4_nl": (32, 18, lambda b: _Blocks(4, _four(b, 2), _float(b, 0), levels=_NONLINEAR)),
    "gguf:iq4_xs": (256, 136, _iq4_xs),
    "gguf:tq2_0": (256, 66, lambda b: _Blocks(2, _codes(b, 0, 64, 2, 32), _float(b, 64), 1)),
    "gguf:mxfp4": (32, 17, _mxfp4),
}


@importer("DequantizePacked", since=29)
def dequantize_packed(x: Value, *, format: str, shape: Ints, output_dtype: int = 1) -> Value:
    elements, size, read = one_of("format", format, FORMATS)
    if x.dtype != U8 or not shape or min(shape) < 0 or shape[-1] % elements:
        raise ModelError(
            f"{x.type} cannot hold {list(shape)} in rows of whole blocks of {elements}"
        )
    blocks = read(x.reshape(dims.product(shape) // elements, size))
    block = elements // dims.typical(blocks.scales.shape[1])

    def in_rows(part: Value, each: int = block) -> Value:
        return part.reshape(dims.product(shape[:-1]), shape[-1] // each)

    encoding = Encoding.of_rows(
        CodeFormat(blocks.bits, block, blocks.levels),
        in_rows(blocks.codes.cast(U8), 1),
        in_rows(blocks.scales),
        blocks.zero,
        in_rows(blocks.offsets) if blocks.offsets else 0,
    )
    return encoding.decoded().swap_last().reshape(*shape).cast(element_type(output_dtype))
