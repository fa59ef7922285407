"""An encoded weight as formulas: its parts, their packed form, and its decoded elements."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from tempra.graph.encoded import WORD_BITS, CodeFormat, Decode
from tempra.graph.value import Value
from tempra.lowering.formulas.bodies import concatenated, lowering
from tempra.lowering.formulas.lazy import Lazy, position_in
from tempra.symbolic import scalar
from tempra.symbolic.dims import Dim
from tempra.symbolic.dtypes import F32, DType
from tempra.symbolic.scalar import Scalar, apply, select


@dataclass(frozen=True)
class CodeLayout:
    """How a back end wants codes: in 32-bit words, each with codes of one column.

    Consecutive codes are dealt in turn to that many `words`, until those are full. A word deals its
    members in turn to that many `fields`. With 4 fields, one shift and one mask give four
    consecutive members as bytes. With 2, they give two as 16-bit halves.
    """

    columns: int  # in a panel. With 1, each column's words lie together.
    fields: int = 1
    depth: int = 32  # The depth is padded with codes of 0 to a multiple of this.
    words: int = 1  # `depth` must be a multiple of the codes that they hold.

    def run(self, per_word: int) -> int:
        """How many consecutive codes share their words."""
        return self.words * per_word

    def place_of(self, k: Dim, per_word: int) -> tuple[Dim, Dim]:
        """The word and the member that hold the code at a depth."""
        run = self.run(per_word)
        return k // run * self.words + k % self.words, k % run // self.words

    def depth_of(self, word: Dim, member: Dim, per_word: int) -> Dim:
        """The inverse of `place_of`."""
        return (word // self.words * per_word + member) * self.words + word % self.words

    def shift(self, member: Dim, bits: int) -> Dim:
        """The lowest bit of a word's member."""
        return member % self.fields * (WORD_BITS // self.fields) + member // self.fields * bits


@dataclass(frozen=True)
class Panels:
    """An encoded weight in prepared buffers, with its last panel padded.

    `words` is int32 [panel, depth // codes per word, column], and the others are
    [panel, block, column]. Each is a dense view, or else one number with no buffer.
    """

    layout: CodeLayout
    words: Lazy
    scales: Lazy
    zeros: Lazy
    offsets: Lazy

    @property
    def parameters(self) -> tuple[Lazy, ...]:
        return self.scales, self.zeros, self.offsets


@dataclass(frozen=True)
class EncodedWeight:
    """weights[k, n] = (level(codes[k, n]) - zeros[b, n]) * scales[b, n] + offsets[b, n].

    Here b is k // format.block. The codes are unsigned. If the weight has been packed, these four
    formulas read its `panels`, and otherwise the model's own tensors.
    """

    format: CodeFormat
    codes: Lazy
    scales: Lazy
    zeros: Lazy
    offsets: Lazy
    dtype: DType  # of the decoded weights
    panels: Panels | None = None

    @property
    def parameters(self) -> tuple[Lazy, ...]:
        return self.scales, self.zeros, self.offsets

    @cached_property
    def decoded(self) -> Lazy:
        k, n = position_in(self.codes.shape)
        parameters = (x[k // self.format.block, n] for x in self.parameters)
        value = decoded_element(level_of(self.codes.value, self.format.levels), *parameters)
        # A parameter that is just a number is shared by all layers, and has all their names.
        parts = (self.codes, *(x for x in self.parameters if x.loads))
        nodes = dict.fromkeys(node for x in parts for node in x.nodes)
        return Lazy(self.codes.shape, value, self.dtype, tuple(nodes))

    def beside(self, other: EncodedWeight) -> EncodedWeight | None:
        """These columns and then the other's, if both have one format and one depth."""
        if (self.format, self.codes.shape[0]) != (other.format, other.codes.shape[0]):
            return None
        pairs = zip((self.codes, *self.parameters), (other.codes, *other.parameters), strict=True)
        codes, scales, zeros, offsets = (_joined(a, b) for a, b in pairs)
        return EncodedWeight(self.format, codes, scales, zeros, offsets, self.dtype)


def decoded_element(level: Scalar, scale: Scalar, zero: Scalar, offset: Scalar) -> Scalar:
    value = (level if scalar.known(zero) == 0 else level - zero.to(F32)) * scale.to(F32)
    return value if scalar.known(offset) == 0 else value + offset.to(F32)


def level_of(code: Scalar, levels: Sequence[float]) -> Scalar:
    """The float32 that a code stands for. A table is searched by the code's bits, in registers."""
    if not levels:
        return code.to(F32)
    choices, bit = [scalar.const(level, F32) for level in levels], 1
    while len(choices) > 1:
        is_clear = apply("eq", apply("and", code, bit), 0)
        pairs = zip(choices[::2], choices[1::2], strict=True)
        choices, bit = [select(is_clear, even, odd) for even, odd in pairs], 2 * bit
    return choices[0]


@lowering(Decode)
def decode(op: Decode, out: Value, codes: Lazy, scales: Lazy, zeros: Lazy, offsets: Lazy) -> Lazy:
    return EncodedWeight(op.format, codes, scales, zeros, offsets, op.dtype).decoded


def _joined(a: Lazy, b: Lazy) -> Lazy:
    shape = (a.shape[0], a.shape[1] + b.shape[1])
    if a.value is b.value and scalar.known(a.value) is not None:
        return replace(a, shape=shape)
    if a.value.dtype != b.value.dtype:
        a, b = (Lazy(x.shape, x.value.to(F32), F32) for x in (a, b))
    return concatenated(1, [a, b], shape)
