"""The transforms of Winograd's F(2, 3) to F(4, 3), along one axis: y == At [(G w) * (Bt x)].

Each evaluates polynomials at a few points, among them 0 and infinity.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tempra.symbolic.scalar import Scalar

Line = Sequence[Scalar]
Matrix = tuple[tuple[float, ...], ...]


@dataclass(frozen=True)
class MinimalFilter:
    weights: Matrix  # G
    inputs: Callable[[Line], Line]  # Bt x
    outputs: Callable[[Line], Line]  # At m
    gain: int = 1  # Integer weights cannot hold fractions, so they give y times this.

    @property
    def size(self) -> int:
        return len(self.weights) - 2

    @property
    def recovery(self) -> tuple[dict[int, float], ...]:
        """Each of the three taps as a sum of transformed weights: their rows and their factors.

        The first row of G has only the first tap, and the last only the last. The next two are at
        opposite points. Once each is scaled to hold half the middle tap, the other taps cancel.
        """
        (first, _, _), (_, plus, _), (_, minus, _), *_, (_, _, last) = self.weights
        return {0: 1 / first}, {1: 0.5 / plus, 2: 0.5 / minus}, {self.size + 1: 1 / last}


def _weights_at(*points: float) -> Matrix:
    rows = (
        tuple(p**power / math.prod(p - q for q in points if q != p) for power in range(3))
        for p in points
    )
    return *rows, (0, 0, 1)


def _small_inputs(x: Line) -> Line:
    return x[2] - x[0], x[2] + x[1], x[2] - x[1], x[3] - x[1]


def _small_outputs(m: Line) -> Line:
    return m[0] + (m[1] + m[2]), (m[1] - m[2]) + m[3]


def _medium_inputs(x: Line) -> Line:
    odd = x[3] - x[1]
    return (
        odd + (x[0] - x[2]) * 2,
        odd - (x[2] + x[1]),
        odd - (x[2] - x[1]) * 3,
        odd,
        x[4] - x[2] - odd * 2,
    )


def _medium_outputs(m: Line) -> Line:
    plus = m[1] + m[2]
    return m[0] + plus + m[3], m[1] - m[2] + m[3] * 2, plus + m[3] * 4 + m[4]


# In floats, the points of F(4, 3) are 5/8 and 3/2 on either side of 0. They are exact in binary,
# and round less than the usual 1 and 2.
_A, _B = 0.625, 1.5


def _float_inputs(x: Line) -> Line:
    a2, b2 = _A**2, _B**2

    def end(n: int) -> Scalar:
        return x[n + 4] - x[n + 2] * (a2 + b2) + x[n] * (a2 * b2)

    def pair(point: float, other: float) -> Line:
        even, odd = x[4] - x[2] * other, x[3] - x[1] * other
        return even + odd * point, even - odd * point

    return end(0), *pair(_A, b2), *pair(_B, a2), end(1)


def _float_outputs(m: Line) -> Line:
    plus, minus, far_plus, far_minus = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return (
        m[0] + plus + far_plus,
        minus * _A + far_minus * _B,
        plus * _A**2 + far_plus * _B**2,
        m[5] + minus * _A**3 + far_minus * _B**3,
    )


# In integers, the points are 1, -1, 2 and -1/2. Transformed along both axes, bytes stay within 16
# bits: inputs reach 25,088 and weights 28,800. The gain has just one factor of 2, which matters
# because sums wrap around, and only an odd factor can be taken out of them without loss.
_INTEGER_WEIGHTS = (15, 0, 0), (-5, -5, -5), (5, -5, 5), (1, 2, 4), (-4, 2, -1), (0, 0, 15)


def _integer_inputs(x: Line) -> Line:
    odd, even = x[3] - x[1], x[4] - x[2]
    return (
        (x[0] - x[2] + even) * 2 - odd * 3,
        (even + odd) * 2 - (x[2] + x[3]) * 3,
        (even - odd) * 2 + (x[2] - x[3]) * 3,
        odd + even * 2,
        even - odd * 2,
        (x[5] - x[3] - odd) * 2 - even * 3,
    )


def _integer_outputs(m: Line) -> Line:
    plus, minus = m[1] + m[2], m[1] - m[2]
    return (
        m[0] + plus + m[3] + m[4] * 8,
        minus + m[3] * 2 - m[4] * 4,
        plus + m[3] * 4 + m[4] * 2,
        minus + m[3] * 8 - m[4] + m[5],
    )


FOR_FLOATS = (
    MinimalFilter(_weights_at(0, 1, -1), _small_inputs, _small_outputs),
    MinimalFilter(_weights_at(0, 1, -1, 2), _medium_inputs, _medium_outputs),
    MinimalFilter(_weights_at(0, _A, -_A, _B, -_B), _float_inputs, _float_outputs),
)
FOR_INTEGERS = (
    MinimalFilter(((-2, 0, 0), (1, 1, 1), (1, -1, 1), (0, 0, 2)), _small_inputs, _small_outputs, 2),
    MinimalFilter(_INTEGER_WEIGHTS, _integer_inputs, _integer_outputs, 30),
)
