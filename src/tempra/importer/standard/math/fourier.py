"""The discrete Fourier transform of any length, as matrix products.

A signal is [..., points, parts], where `parts` is 1 for real numbers and 2 for complex ones. A
short transform is one product. A long one is split by the factors of its length (Cooley-Tukey),
and one that will not split is a convolution whose length does (Bluestein).
"""

from __future__ import annotations

import math
from collections.abc import Callable

from tempra.graph.value import Value
from tempra.importer.flow.branches import branch
from tempra.symbolic import dims
from tempra.symbolic.dims import Dim, Shape
from tempra.symbolic.dtypes import F64, DType

_MOST_DIRECT = 512  # Up to this length, one product beats two and the pass between them.
_MOST_PRIME = 2048  # A fixed length may have this factor, since its matrix is made once, at load.


def fourier(x: Value, length: Dim, bins: Dim, sign: int) -> Value:
    """The first bins of sum(x[n] * exp(sign * 2 pi i * n * k / length)). Missing points are 0."""
    if isinstance(length, int):
        factors = _factors(length)
        if max(factors) <= _MOST_PRIME:
            return _cooley_tukey(x, factors, bins, sign)
        return _bluestein(x, length, bins, sign)

    def long() -> Value:
        factors = _covering_factors(length)
        return _either(
            x,
            dims.is_equal(length % (factors[0] * factors[1]), 0),
            lambda: _cooley_tukey(x, factors, bins, sign),
            lambda: _bluestein(x, length, bins, sign),
        )

    is_short = dims.is_at_most(length, _MOST_DIRECT)
    return _either(x, is_short, lambda: _cooley_tukey(x, (length,), bins, sign), long)


def _either(
    x: Value, condition: Dim, then: Callable[[], Value], otherwise: Callable[[], Value]
) -> Value:
    (result,) = branch(x.graph, condition, lambda: [then()], lambda: [otherwise()])
    assert isinstance(result, Value)
    return result


def _factors(length: int) -> tuple[int, ...]:
    """Factors that are short enough for one product each, as far as the length has any."""
    root = next(n for n in range(math.isqrt(length), 0, -1) if length % n == 0)
    if length <= _MOST_DIRECT or root == 1:
        return (length,)
    return (*_factors(root), *_factors(length // root))


def _covering_factors(least: Dim) -> Shape:
    """Three factors near the cube root, whose product is `least` or just above it."""
    larger = 96 * dims.is_at_most(2**18, least) + 384 * dims.is_at_most(2**24, least)
    radix = dims.sealed(32 + larger)
    return radix, radix, dims.sealed(dims.ceildiv(least, radix * radix))


def _cooley_tukey(x: Value, factors: Shape, bins: Dim, sign: int) -> Value:
    """For a length that is the product of the factors. Each takes one matrix product."""
    (*batch, points, parts), graph = x.shape, x.graph
    rows, *others = factors
    if not others:
        turns = graph.iota(points).along(0, 2) * graph.iota(bins)
        roots = _roots_of_unity(turns, rows, sign, x.dtype)
        matrix = roots.stacked(1, *[_times_i(roots)] * (parts == 2))
        flat = x.reshape(*batch, points * parts) @ matrix.reshape(points * parts, bins * 2)
        return flat.reshape(*batch, bins, 2)
    columns, length = dims.product(others), dims.product(factors)
    grid = x.padded(-2, 0, length - points).unflattened(-2, rows, columns)
    down = _cooley_tukey(grid.moved(-3, -2), (rows,), rows, sign)
    turns = graph.iota(columns).along(0, 2) * graph.iota(rows)
    twiddled = _times(down, _roots_of_unity(turns, length, sign, x.dtype, are_reduced=True))
    across = _cooley_tukey(twiddled.moved(-3, -2), tuple(others), columns, sign)
    return across.moved(-3, -2).reshape(*batch, length, 2).slice(-2, 0, bins)


def _bluestein(x: Value, length: Dim, bins: Dim, sign: int) -> Value:
    """Since 2nk = n^2 + k^2 - (k - n)^2, the transform is a convolution between two chirps."""
    graph, points = x.graph, x.shape[-2]
    # The filter is shifted so that k - n is never a negative index.
    shift = dims.maximum(points, 1)
    factors = _covering_factors(shift + bins)
    size = dims.product(factors)

    def chirp(count: Dim, first: Dim, direction: int) -> Value:
        n = graph.iota(count) + first
        return _roots_of_unity(n * n, 2 * length, direction, x.dtype)

    signal = _cooley_tukey(_times(x, chirp(points, 0, sign)), factors, size, -1)
    response = _cooley_tukey(chirp(size, -shift, -sign), factors, size, -1)
    convolved = _cooley_tukey(_times(signal, response), factors, size, 1).slice(-2, shift, bins)
    return _times(convolved, chirp(bins, 0, sign) / size)


def _times(a: Value, b: Value) -> Value:
    """The product of real or complex numbers with complex ones."""
    result = a.slice(-1, 0, 1) * b
    return result if a.shape[-1] == 1 else result + a.slice(-1, 1, 1) * _times_i(b)


def _times_i(z: Value) -> Value:
    return z.flipped(-1) * z.graph.constant([-1, 1], z.dtype)


def _roots_of_unity(
    turns: Value, length: Dim, sign: int, dtype: DType, are_reduced: bool = False
) -> Value:
    """exp(sign * 2 pi i * turns / length). `are_reduced` says that turns < length already."""
    turns = turns if are_reduced else turns.map("rem", length)
    # In quarters of a step, the real part is the cosine of 4t, and the imaginary one of 4t -+ n.
    phase = (turns.stacked(-1) * 4 - turns.graph.iota(2) * (sign * length)).map("abs")
    # Each is taken as the sine of an angle within a quarter turn, so that zeros are exact.
    folded = phase.like(length) - ((phase - 2 * length).map("abs") - 2 * length).map("abs")
    wide = F64 if turns.is_constant else dtype  # A table that is made at load can afford it.
    return (folded.cast(wide) / length * (math.pi / 2)).map("sin").cast(dtype)
