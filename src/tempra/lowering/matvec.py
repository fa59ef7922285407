"""Products with a single row, as loops: each result is a sum over one column of the weights."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable
from dataclasses import dataclass

from tempra.graph.encoded import WORD_BITS
from tempra.lowering.formulas.encoded import EncodedWeight, level_of
from tempra.lowering.formulas.lazy import Lazy
from tempra.lowering.kernels import Kernel, MatmulKernel
from tempra.symbolic import dims, scalar
from tempra.symbolic.dims import Dim
from tempra.symbolic.dtypes import F16, F32, DType
from tempra.symbolic.scalar import Scalar, apply

_LINEAR_BITS = 24  # A float32 is proportional to its bits while only this many are set.
_SUBNORMAL_POWER = 149  # Its last bit is then worth 2 to minus this.


@dataclass(frozen=True)
class MatvecKernel(Kernel):
    """A loop over one axis, whose sums have fixed lengths and read weights that nothing reuses."""


def column_sum(product: MatmulKernel, column: Dim) -> Scalar:
    """The product's one row times a column of its weights."""
    row, weight = product.a.reshaped(product.a.shape[2]), product.encoded
    if weight and (run := _run_of(weight)):
        return _sum_over_words(row, weight, run, column, product.precision)
    return scalar.reduce("add", row.shape[0], lambda k: row[(k,)] * product.b[0, k, column])


def _run_of(weight: EncodedWeight) -> int:
    """How many consecutive codes share their words, or 0 unless they also share their scale."""
    if not weight.panels or weight.panels.layout.columns != 1:
        return 0
    run = weight.panels.layout.words * weight.format.per_word
    return run if weight.format.block % run == 0 or weight.scales.shape[0] == 1 else 0


def _sum_over_words(
    row: Lazy, weight: EncodedWeight, run: int, column: Dim, precision: DType
) -> Scalar:
    """Each word of codes is loaded once, and scaled once."""
    panels, format = weight.panels, weight.format
    assert panels
    layout, members = panels.layout, range(format.per_word)
    unit = 1 if format.levels else 2.0 ** _deficit(precision)

    def term(codes: Scalar, x: Scalar, shift: int) -> Scalar:
        if not format.levels:
            return _term(x, codes, shift, format.bits, precision)
        code = apply("and", apply("shr", codes, shift), 2**format.bits - 1)
        return x * level_of(code, format.levels)

    def word_sum(word: Dim) -> Scalar:
        codes = panels.words[column, word, 0]
        depths = [layout.depth_of(word, member, format.per_word) for member in members]
        block = word // layout.words * run // format.block if weight.scales.shape[0] != 1 else 0
        scale, zero, offset = (x[column, block, 0].to(F32) for x in panels.parameters)
        xs = [_or_zero(row, k) for k in depths]
        shifts = (dims.typical(layout.shift(n, format.bits)) for n in members)
        terms, plain = [*map(functools.partial(term, codes), xs, shifts)], _total(xs)
        # Starting a sum from its correction lets every term be one multiply-add.
        start = [] if scalar.known(zero) == 0 else [plain * (zero * (-1 / unit))]
        total = _total([*start, *terms]) * scale
        return total if scalar.known(offset) == 0 else total + offset * (plain * (1 / unit))

    words = dims.ceildiv(row.shape[0], run) * layout.words
    return scalar.reduce("add", words, word_sum) * unit


def _or_zero(row: Lazy, k: Dim) -> Scalar:
    """A mask would reach into any normalization in the row, so the index is clamped."""
    (length,) = row.shape
    return scalar.select(scalar.less(k, length), row[(dims.minimum(k, length - 1),)], 0)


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
