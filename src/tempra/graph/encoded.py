"""Encoded weights: matrices of narrow codes, with a scale for each block of a column."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tempra.errors import ModelError
from tempra.graph import primitives as p
from tempra.symbolic import dims
from tempra.symbolic.dims import Dim
from tempra.symbolic.dtypes import F32, I32, U8, Array, DType, is_float, limits, named
from tempra.symbolic.types import Require, TensorType

if TYPE_CHECKING:
    from tempra.graph.value import Value

WORD_BITS = 32  # Codes are packed in words of this size.


@dataclass(frozen=True)
class CodeFormat:
    bits: int  # 2, 4 or 8
    block: int  # This many codes along the depth share a scale. The last block may be shorter.
    levels: tuple[float, ...] = ()  # what each code stands for, if not for its own number
    int8_activations: bool = False  # whether a product may round its other operand to 8 bits

    @property
    def per_word(self) -> int:
        return WORD_BITS // self.bits


@dataclass(frozen=True)
class Decode(p.Op):
    """(level(code) - zero) * scale + offset, for inputs codes, scales, zeros and offsets.

    The codes are uint8 [depth, columns]. The others are [blocks, columns], of any type.
    """

    format: CodeFormat
    dtype: DType = F32

    def infer(self, require: Require, *inputs: TensorType) -> TensorType:
        return TensorType(self.dtype, inputs[0].shape)

    def meaning(self, codes: Array, *parameters: Array) -> Array:
        blocks = np.arange(len(codes)) // self.format.block
        scales, zeros, offsets = (x.astype(F32)[blocks] for x in parameters)
        levels = np.array(self.format.levels, F32)[codes] if self.format.levels else codes
        return np.asarray((levels.astype(F32) - zeros) * scales + offsets).astype(self.dtype)


class Encoding(NamedTuple):
    """The format and the inputs of a `Decode`."""

    format: CodeFormat
    codes: Value
    scales: Value
    zeros: Value
    offsets: Value

    @staticmethod
    def of_rows(
        format: CodeFormat,
        codes: Value,
        scales: Value,
        zeros: Value | float = 0,
        offsets: Value | float = 0,
    ) -> Encoding:
        """From codes of [columns, depth], as most files have them. The others may broadcast."""
        columns, depth = codes.shape
        shape = (columns, dims.ceildiv(depth, format.block))
        given = (
            codes.graph.constant(x, F32) if isinstance(x, (int, float)) else x
            for x in (scales, zeros, offsets)
        )
        parameters = (x.stretched(*shape).swap_last() for x in given)
        return Encoding(format, codes.swap_last(), *parameters)

    @staticmethod
    def of_numbers(rows: Value, block: int, scales: Value, zeros: Value) -> Encoding | None:
        """The same, for the integers or 4-bit floats that ONNX's DequantizeLinear takes."""
        if rows.dtype == named("float4_e2m1fn"):
            levels = np.arange(16, dtype=U8).view(rows.dtype).astype(F32).tolist()
            codes = rows.apply(p.Reinterpret(U8))
            return Encoding.of_rows(CodeFormat(4, block, tuple(levels)), codes, scales, zeros)
        if is_float(rows.dtype) or rows.dtype.itemsize > 1 or rows.dtype.kind == "b":
            return None
        low, high = map(int, limits(rows.dtype))
        codes, zeros = ((x.cast(I32) - low if low else x).cast(U8) for x in (rows, zeros))
        return Encoding.of_rows(CodeFormat((high - low).bit_length(), block), codes, scales, zeros)

    @property
    def parts(self) -> tuple[Value, ...]:
        return self.codes, self.scales, self.zeros, self.offsets

    @property
    def can_be_packed(self) -> bool:
        """Whether it is known at load, and no word of its codes would span two blocks."""
        if not all(x.is_constant and x.size != 0 for x in self.parts):
            return False
        return self.scales.shape[0] == 1 or self.format.block % self.format.per_word == 0

    def decoded(self, dtype: DType = F32) -> Value:
        """As [depth, columns]."""
        return self.codes.apply(Decode(self.format, dtype), *self.parts[1:])


def unpacked(packed: Value, bits: int, count: Dim | None = None) -> Value:
    """The first `count` codes along the last axis. A byte holds them from its low bits up."""
    if packed.dtype != U8:
        raise ModelError(f"packed codes must be uint8, not {packed.type}")
    total, codes = packed.shape[packed.axis(-1)] * (8 // bits), packed
    if bits < 8:
        shifts = packed.graph.constant(range(0, 8, bits), U8)
        codes = packed.stacked(-1).map("shr", shifts) & (2**bits - 1)
    count = total if count is None else count
    packed.graph.require(dims.is_at_most(count, total), "{} holds too few codes", packed.shape)
    return codes.reshape(*packed.shape[:-1], total).slice(-1, 0, count)


def side_by_side(pieces: Sequence[Encoding]) -> Encoding | None:
    """The columns of several encodings as one, if they have one format."""
    if len({piece.format for piece in pieces}) > 1:
        return None

    def joined(parts: Sequence[Value]) -> Value:
        if (number := _number(parts[0])) is not None and {*map(_number, parts)} == {number}:
            width = dims.total(x.shape[1] for x in parts)
            return parts[0].like(number).stretched(parts[0].shape[0], width)
        dtype = parts[0].dtype if len({x.dtype for x in parts}) == 1 else F32
        first, *others = (x.cast(dtype) for x in parts)
        return first.concat(1, *others)

    parts = zip(*(piece.parts for piece in pieces), strict=True)
    return Encoding(pieces[0].format, *map(joined, parts))


def _number(x: Value) -> float | None:
    """The one number in all of a tensor, if that is known without reading a weight."""
    while isinstance(x.op, p.VIEWS):
        (x,) = x.inputs
    numbers = np.unique(x.graph.contents(x)) if isinstance(x.op, p.Constant) else np.empty(0)
    return float(numbers[0]) if len(numbers) == 1 else None
