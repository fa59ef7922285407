"""Vector float32 exp, log, sigmoid, tanh and erf. LLVM would call the C library for each lane.

The coefficients are minimax fits of the relative error, lowest power first. Each function is
within 5e-7 of the true value, relatively, wherever that is a normal number. Each gives the right
limits at the infinities, and passes NaN on.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from tempra.backends.cpu.llvm.ir import IrBuilder, IrValue, Operand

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


APPROXIMATIONS = {"exp": exp, "log": log, "sigmoid": sigmoid, "tanh": tanh, "erf": erf}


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
