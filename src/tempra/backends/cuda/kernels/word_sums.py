"""Sums over packed weights in plain arithmetic, which loads each word once and scales it once."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable
from dataclasses import replace

from tempra.graph.encoded import WORD_BITS
from tempra.lowering.formulas.encoded import level_of
from tempra.lowering.kernels import Kernel
from tempra.lowering.matvec import PackedWeight, packed_factors
from tempra.symbolic import dims, scalar
from tempra.symbolic.dims import Axis, Dim
from tempra.symbolic.dtypes import F16, F32, DType
from tempra.symbolic.scalar import Load, Reduction, Scalar, apply

_LINEAR_BITS = 24  # A float32 is proportional to its bits while only this many are set.
_SUBNORMAL_POWER = 149  # Its last bit is then worth 2 to minus this.


def with_sums_over_words(kernel: Kernel) -> Kernel:
    def rewritten(part: Scalar) -> Scalar:
        if isinstance(part, Reduction) and (factors := packed_factors(part)):
            return _sum_over_words(*factors, part.axis)
        return part

    return kernel.mapped(lambda x: replace(x, value=scalar.transform(x.value, rewritten)))


def _sum_over_words(x: Scalar, weight: PackedWeight, axis: Axis) -> Scalar:
    format, layout, precision = weight.format, weight.layout, weight.precision
    members = range(format.per_word)
    unit = 1 if format.levels else 2.0 ** _deficit(precision)

    def at(value: Scalar, k: Dim) -> Scalar:
        return scalar.substitute(value, {axis: k})

    def operand(k: Dim) -> Scalar:
        """A mask would reach into any normalization in the row, so the index is clamped."""
        inside = at(x, dims.minimum(k, axis.extent - 1))
        return scalar.select(scalar.less(k, axis.extent), inside, 0)

    def term(codes: Scalar, x: Scalar, shift: int) -> Scalar:
        if not format.levels:
            return _term(x, codes, shift, format.bits, precision)
        code = apply("and", apply("shr", codes, shift), 2**format.bits - 1)
        return x * level_of(code, format.levels)

    def word_sum(word: Dim) -> Scalar:
        xs = [operand(layout.depth_of(word, member, format.per_word)) for member in members]
        start_of_run = word // layout.words * weight.run
        first, scale, zero, offset = (at(part, start_of_run) for part in weight.operands)
        assert isinstance(first, Load)
        codes = scalar.load(first.buffer, first.offset + word % layout.words)
        shifts = (dims.typical(layout.shift(n, format.bits)) for n in members)
        terms, plain = [*map(functools.partial(term, codes), xs, shifts)], _total(xs)
        # Starting a sum from its correction lets every term be one multiply-add.
        start = [] if scalar.known(zero) == 0 else [plain * (zero * (-1 / unit))]
        total = _total([*start, *terms]) * scale
        return total if scalar.known(offset) == 0 else total + offset * (plain * (1 / unit))

    words = dims.ceildiv(axis.extent, weight.run) * layout.words
    return scalar.reduce("add", words, word_sum) * unit


def _term(x: Scalar, word: Scalar, shift: int, bits: int, precision: DType) -> Scalar:
    """An operand times the code at some bit of a word, over 2 to the power `_deficit`.

    Converting an integer is a slow instruction. But a code whose word is otherwise cleared is
    already a subnormal float, and GPUs multiply those at full speed. It only needs scaling by a
    power of two. Operands in the range of float16 can take that on, once for all columns.
    """
    if shift + bits > _LINEAR_BITS:
        excess = WORD_BITS - _LINEAR_BITS
        word, shift = apply("shr", word, excess), shift - excess
    tiny = scalar.bitcast(apply("and", word, 2**bits - 1 << shift), F32)
    factor = 2.0 ** (_SUBNORMAL_POWER - _deficit(precision) - shift)
    return tiny * (x * factor) if precision == F16 else tiny * factor * x


def _deficit(precision: DType) -> int:
    """As little as a finite factor allows, or what leaves float16 values room on both sides."""
    return 74 if precision == F16 else 22


def _total(terms: Iterable[Scalar]) -> Scalar:
    return functools.reduce(operator.add, terms)
