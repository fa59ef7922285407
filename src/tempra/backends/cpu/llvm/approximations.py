"""Functions of float32 vectors, for which LLVM would call the C library once for each lane.

The listed coefficients are minimax fits of the relative error, lowest power first. Each function is
within 5e-7 of the true value, relatively, wherever that is a normal number. Each gives the right
limits at the infinities, and passes NaN on.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from tempra.backends.cpu.llvm.ir import IrBuilder, IrValue, Operand, constant

_EXP = (1.0, 0.999999707, 0.499991495, 0.166676362, 0.0418979307, 0.00829031483)
_COTH = (2.0, 1 / 6, -0.00277)  # r * coth(r / 2), in powers of r**2
_LOG = (  # (log(1 + x) - x) / x**2
    *(-0.499999916, 0.333339502, -0.250017553, 0.199620718),
    *(-0.16570507, 0.149179765, -0.143075324, 0.0873484836),
)
_TANH = (
    (1.0, 0.134004686, 0.00351874639, 2.09938724e-05, 1.38976865e-08),
    (1.0, 0.467337889, 0.0259649029, 0.000332365189, 7.99655e-07),
)
_ERF = (
    (1.12837915, 0.189667613, 0.0526681895, 0.00373838062, 0.0002850631, 2.06646884e-06),
    (1.0, 0.501421327, 0.113819286, 0.0149143461, 0.00115738478, 3.82700221e-05),
)
_SIN = tuple((-1) ** n / math.factorial(2 * n + 1) for n in range(7))  # sin(r) / r, in r**2
_ATAN = tuple((-1) ** n / (2 * n + 1) for n in range(8))  # atan(t) / t, in t**2

_MOST_ANGLE = 2.0**20
_PI_HIGH = math.floor(math.pi * 2**30) / 2**30  # Its product with the turns of any angle is exact.
_PI_LOW = math.pi - _PI_HIGH + math.sin(math.pi)  # The sine is what a double's pi lacks.
_LN2_HIGH = 0.693359375  # It has so few bits that its product with an exponent is exact.
_LN2_LOW = math.log(2) - _LN2_HIGH
_BIAS, _FRACTION_BITS = 127, 23
_ROUNDER = 1.5 * 2**_FRACTION_BITS  # Adding it leaves the nearest integer in the lowest bits.
_ROUNDER_BITS, _ROOT_HALF_BITS = 0x4B400000, 0x3F3504F3


def exp(b: IrBuilder, x: IrValue) -> IrValue:
    """The power of two is applied in halves, to reach the subnormals and the largest numbers."""
    rest, rounded = _reduced(b, _clamped(b, x, -104, 89))
    fraction = _polynomial(b, rest, _EXP)
    power = b.binary("sub", b.convert("bitcast", rounded, "i32"), _ROUNDER_BITS + _BIAS)
    half = b.binary("ashr", power, 1)
    for part in (half, b.binary("sub", power, half)):
        fraction = b.binary("fmul", fraction, _from_exponent(b, b.binary("add", part, _BIAS)))
    return fraction


def normal_exp(b: IrBuilder, x: IrValue) -> IrValue:
    """A quicker exp, which is 0 below -87.7 and infinite above 88.4."""
    rest, rounded = _reduced(b, _clamped(b, x, -88, 89))
    scale = _from_exponent(b, b.convert("bitcast", rounded, "i32"))
    return b.binary("fmul", _polynomial(b, rest, _EXP), scale)


def sigmoid(b: IrBuilder, x: IrValue) -> IrValue:
    """exp(r) == (c + r) / (c - r) for c = r * coth(r / 2), and one division serves both ratios."""
    rest, rounded = _reduced(b, _clamped(b, x, -89, 88), sign=-1)
    c = _polynomial(b, b.binary("fmul", rest, rest), _COTH)
    above, below = b.binary("fadd", c, rest), b.binary("fsub", c, rest)
    scale = _from_exponent(b, b.convert("bitcast", rounded, "i32"))
    return b.binary("fdiv", above, b.intrinsic("fmuladd", below, scale, above))


def tanh(b: IrBuilder, x: IrValue) -> IrValue:
    return _saturating(b, x, *_TANH, limit=9.6)


def erf(b: IrBuilder, x: IrValue) -> IrValue:
    return _saturating(b, x, *_ERF, limit=4.2)


def log(b: IrBuilder, x: IrValue) -> IrValue:
    """log(2**n * m) == n * log(2) + log(m), for m between sqrt(1/2) and sqrt(2)."""
    is_subnormal = b.compare("olt", x, 2.0**-126)
    normal = b.select(is_subnormal, b.binary("fmul", x, 2.0**_FRACTION_BITS), x)
    bits = b.convert("bitcast", normal, "i32")
    power = b.binary("ashr", b.binary("sub", bits, _ROOT_HALF_BITS), _FRACTION_BITS)
    mantissa = b.binary("sub", bits, b.binary("shl", power, _FRACTION_BITS))
    m = b.binary("fsub", b.convert("bitcast", mantissa, "float"), 1)
    n = b.convert("sitofp", power, "float")
    n = b.select(is_subnormal, b.binary("fsub", n, _FRACTION_BITS), n)
    result = b.intrinsic("fmuladd", b.binary("fmul", m, m), _polynomial(b, m, _LOG), m)
    result = b.intrinsic("fmuladd", n, _LN2_HIGH, b.intrinsic("fmuladd", n, _LN2_LOW, result))
    result = b.select(b.compare("olt", x, math.inf), result, x)
    result = b.select(b.compare("oeq", x, 0), -math.inf, result)
    return b.select(b.compare("olt", x, 0), math.nan, result)


def log1p(b: IrBuilder, x: IrValue) -> IrValue:
    """The logarithm of the rounded sum, plus what the rounding took from it."""
    total = b.binary("fadd", x, 1)
    lost = b.binary("fdiv", b.binary("fsub", x, b.binary("fsub", total, 1)), total)
    return b.binary("fadd", log(b, total), b.select(b.compare("ord", lost, lost), lost, 0))


def sin(b: IrBuilder, x: IrValue) -> IrValue:
    return _unless_huge(b, x, _with_sign(b, _sine(b, x, shift=0), x), "sinf")


def cos(b: IrBuilder, x: IrValue) -> IrValue:
    return _unless_huge(b, x, _sine(b, x, shift=0.5), "cosf")


def atan(b: IrBuilder, x: IrValue) -> IrValue:
    """The angle is measured from the nearest of 0, 45 and 90 degrees."""
    size = b.intrinsic("fabs", x)
    is_low, is_high = (b.compare(*test) for test in [("olt", size, 0.4142), ("ogt", size, 2.4142)])

    def by_range(low: Operand, middle: IrValue, high: Operand) -> IrValue:
        return b.select(is_low, low, b.select(is_high, high, middle))

    above = by_range(size, b.binary("fsub", size, 1), -1)
    t = b.binary("fdiv", above, by_range(1, b.binary("fadd", size, 1), size))
    base = by_range(0, constant(math.pi / 4, "float"), math.pi / 2)
    angle = b.intrinsic("fmuladd", t, _polynomial(b, b.binary("fmul", t, t), _ATAN), base)
    return _with_sign(b, angle, x)


def asin(b: IrBuilder, x: IrValue) -> IrValue:
    """Near 1, (1 - x) * (1 + x) keeps the digits that 1 - x * x would cancel."""
    square = b.binary("fmul", b.binary("fsub", 1, x), b.binary("fadd", 1, x))
    return atan(b, b.binary("fdiv", x, b.intrinsic("sqrt", square)))


def acos(b: IrBuilder, x: IrValue) -> IrValue:
    """tan(angle / 2) == sqrt((1 - x) / (1 + x))."""
    square = b.binary("fdiv", b.binary("fsub", 1, x), b.binary("fadd", 1, x))
    return b.binary("fmul", atan(b, b.intrinsic("sqrt", square)), 2)


APPROXIMATIONS = {
    f.__name__: f for f in (exp, log, log1p, sigmoid, tanh, erf, sin, cos, atan, asin, acos)
}


def _sine(b: IrBuilder, x: IrValue, shift: float) -> IrValue:
    """sin(|x| + shift * pi). It works in doubles, since reducing an angle cancels many digits."""
    size, rounder = b.convert("fpext", b.intrinsic("fabs", x), "double"), 1.5 * 2**52
    rounded = b.binary("fadd", b.intrinsic("fmuladd", size, 1 / math.pi, shift), rounder)
    turns = b.binary("fsub", b.binary("fsub", rounded, rounder), shift)
    r = b.intrinsic("fmuladd", turns, -_PI_LOW, b.intrinsic("fmuladd", turns, -_PI_HIGH, size))
    sine = b.binary("fmul", r, _polynomial(b, b.binary("fmul", r, r), _SIN))
    is_odd = b.binary("shl", b.convert("bitcast", rounded, "i64"), 63)
    signed = b.binary("xor", b.convert("bitcast", sine, "i64"), is_odd)
    return b.convert("fptrunc", b.convert("bitcast", signed, "double"), "float")


def _with_sign(b: IrBuilder, y: IrValue, x: IrValue) -> IrValue:
    """y, negated where x has its sign bit set."""
    sign = b.binary("and", b.convert("bitcast", x, "i32"), -(2**31))
    return b.convert("bitcast", b.binary("xor", b.convert("bitcast", y, "i32"), sign), "float")


def _unless_huge(b: IrBuilder, x: IrValue, y: IrValue, exact: str) -> IrValue:
    """y, but for a huge angle what the C library's function gives."""

    def is_huge(angle: IrValue) -> IrValue:
        return b.compare("ogt", b.intrinsic("fabs", angle), _MOST_ANGLE)

    results = b.variable(y)
    with b.when(b.any_lane(is_huge(x)), is_rare=True):
        angles = b.variable(x)
        for lane in b.count(constant(0, "i64"), constant(x.lanes, "i64")):
            angle = b.read(b.advanced(angles.slot, lane), "float")
            with b.when(is_huge(angle)):
                b.write(b.advanced(results.slot, lane), b.external(exact, "float", angle))
    return results.get()


def _reduced(b: IrBuilder, x: IrValue, sign: int = 1) -> tuple[IrValue, IrValue]:
    """The small r in x == sign * n * log(2) + r, and a float whose lowest bits are n + bias."""
    rounded = b.intrinsic("fmuladd", x, sign / math.log(2), _ROUNDER + _BIAS)
    n = b.binary("fsub", rounded, _ROUNDER + _BIAS)
    rest = b.intrinsic("fmuladd", n, -sign * _LN2_HIGH, x)
    return b.intrinsic("fmuladd", n, -sign * _LN2_LOW, rest), rounded


def _from_exponent(b: IrBuilder, biased: IrValue) -> IrValue:
    return b.convert("bitcast", b.binary("shl", biased, _FRACTION_BITS), "float")


def _saturating(
    b: IrBuilder, x: IrValue, above: Sequence[float], below: Sequence[float], limit: float
) -> IrValue:
    """x * above(x**2) / below(x**2). At `limit` the ratio has passed 1, so it ends at exactly 1."""
    x = _clamped(b, x, -limit, limit)
    square = b.binary("fmul", x, x)
    numerator = b.binary("fmul", x, _polynomial(b, square, above))
    return _clamped(b, b.binary("fdiv", numerator, _polynomial(b, square, below)), -1, 1)


def _polynomial(b: IrBuilder, x: IrValue, coefficients: Sequence[float]) -> IrValue:
    result = b.intrinsic("fmuladd", x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        result = b.intrinsic("fmuladd", result, x, coefficient)
    return result


def _clamped(b: IrBuilder, x: IrValue, low: Operand, high: Operand) -> IrValue:
    x = b.select(b.compare("olt", x, low), low, x)
    return b.select(b.compare("ogt", x, high), high, x)
