"""Products with a single row, as loops: each result is a sum over one column of the weights."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable
from dataclasses import dataclass

from tempra.lowering.formulas.encoded import EncodedWeight, level_of
from tempra.lowering.formulas.lazy import Lazy
from tempra.lowering.kernels import Kernel, MatmulKernel
from tempra.symbolic import dims, scalar
from tempra.symbolic.dims import Dim
from tempra.symbolic.dtypes import F32
from tempra.symbolic.scalar import Scalar, apply

_HALF_WORD, _FRACTION_BITS, _EXPONENT_BIAS = 16, 23, 127


@dataclass(frozen=True)
class MatvecKernel(Kernel):
    """A loop over one axis, whose sums have fixed lengths and read weights that nothing reuses."""


def column_sum(product: MatmulKernel, column: Dim) -> Scalar:
    """The product's one row times a column of its weights."""
    row, weight = product.a.reshaped(product.a.shape[2]), product.encoded
    if weight and (run := _run_of(weight)):
        return _sum_over_words(row, weight, run, column)
    return scalar.reduce("add", row.shape[0], lambda k: row[(k,)] * product.b[0, k, column])


def _run_of(weight: EncodedWeight) -> int:
    """How many consecutive codes share their words, or 0 unless they also share their scale."""
    if not weight.panels or weight.panels.layout.columns != 1:
        return 0
    run = weight.panels.layout.words * weight.format.per_word
    return run if weight.format.block % run == 0 or weight.scales.shape[0] == 1 else 0


def _sum_over_words(row: Lazy, weight: EncodedWeight, run: int, column: Dim) -> Scalar:
    """Each word of codes is loaded once, and scaled once."""
    panels, format = weight.panels, weight.format
    assert panels
    layout, members = panels.layout, range(format.per_word)

    def word_sum(word: Dim) -> Scalar:
        codes = panels.words[column, word, 0]
        depths = [layout.depth_of(word, member, format.per_word) for member in members]
        block = word // layout.words * run // format.block if weight.scales.shape[0] != 1 else 0
        scale, zero, offset = (x[column, block, 0].to(F32) for x in panels.parameters)
        xs = [_or_zero(row, k) for k in depths]
        shifts = (dims.typical(layout.shift(n, format.bits)) for n in members)
        levels = (_level(codes, shift, weight) for shift in shifts)
        dot, plain = _total(map(operator.mul, levels, xs)), _total(xs)
        total = (dot if scalar.known(zero) == 0 else dot - zero * plain) * scale
        return total if scalar.known(offset) == 0 else total + offset * plain

    return scalar.reduce("add", dims.ceildiv(row.shape[0], run) * layout.words, word_sum)


def _or_zero(row: Lazy, k: Dim) -> Scalar:
    """A mask would reach into any normalization in the row, so the index is clamped."""
    (length,) = row.shape
    return scalar.select(scalar.less(k, length), row[(dims.minimum(k, length - 1),)], 0)


def _level(word: Scalar, shift: int, weight: EncodedWeight) -> Scalar:
    """The value of the code at some bit of a word.

    Converting an integer is a slow instruction. So the code becomes the fraction of a power of two
    in which its lowest bit is worth 1, and that power is taken away again.
    """
    mask = 2**weight.format.bits - 1
    if weight.format.levels:
        return level_of(apply("and", apply("shr", word, shift), mask), weight.format.levels)
    if shift >= _HALF_WORD:
        word, shift = apply("shr", word, _HALF_WORD), shift - _HALF_WORD
    power = _FRACTION_BITS - shift
    bits = apply("or", apply("and", word, mask << shift), _EXPONENT_BIAS + power << _FRACTION_BITS)
    return scalar.bitcast(bits, F32) - 2.0**power


def _total(terms: Iterable[Scalar]) -> Scalar:
    return functools.reduce(operator.add, terms)
