"""The transforms of Winograd's F(2, 3) and F(4, 3), along one axis: y == At [(G w) * (Bt x)].

They evaluate polynomials at 0, at pairs of opposite points, and at infinity. For F(4, 3) the pairs
are 5/8 and 3/2, which are exact in binary and round less than the usual 1 and 2.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from tempra.graph.dtypes import Array
from tempra.graph.scalar import Scalar

Line = Sequence[Scalar]

_A, _B = 0.625, 1.5
_POINTS = {2: (0, 1, -1), 4: (0, _A, -_A, _B, -_B)}
SIZES = tuple(_POINTS)


def filter_matrix(size: int) -> Array:
    """G."""
    points = _POINTS[size]
    rows = [np.array([1, p, p * p]) / math.prod(p - q for q in points if q != p) for p in points]
    return np.array([*rows, [0, 0, 1]])


def transform_inputs(x: Line) -> Line:
    """Bt x."""
    if len(x) == 4:
        return x[2] - x[0], x[2] + x[1], x[2] - x[1], x[3] - x[1]
    a2, b2 = _A**2, _B**2

    def end(n: int) -> Scalar:
        return x[n + 4] - x[n + 2] * (a2 + b2) + x[n] * (a2 * b2)

    def pair(point: float, other: float) -> Line:
        even, odd = x[4] - x[2] * other, x[3] - x[1] * other
        return even + odd * point, even - odd * point

    return end(0), *pair(_A, b2), *pair(_B, a2), end(1)


def transform_outputs(m: Line) -> Line:
    """At m."""
    plus, minus = m[1] + m[2], m[1] - m[2]
    if len(m) == 4:
        return m[0] + plus, minus + m[3]
    far_plus, far_minus = m[3] + m[4], m[3] - m[4]
    return (
        m[0] + plus + far_plus,
        minus * _A + far_minus * _B,
        plus * _A**2 + far_plus * _B**2,
        m[5] + minus * _A**3 + far_minus * _B**3,
    )
