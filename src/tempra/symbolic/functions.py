"""The scalar functions that every back end implements, each with its NumPy meaning.

Operands share one type, apart from the condition of "select". Other pointwise operators are
composed from these by the importer.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tempra.symbolic.dtypes import BOOL, Array, DType, computed_as, is_float


@dataclass(frozen=True)
class Function:
    meaning: Callable[..., Any]
    kinds: str  # the NumPy kinds of the types that it takes
    cost: int = 1  # roughly, in vector instructions
    compares: bool = False


def _divide(a: Array, b: Array) -> Array:
    """Integer quotients round towards zero."""
    return a / b if is_float(a.dtype) else (a - np.fmod(a, b)) // b


# Too rare to deserve vector code. C, CUDA and NumPy all have them under these names.
FROM_LIBRARY = (
    *("tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh"),
    *("expm1", "log1p"),
)
_NUMBERS, _BITS, _ANY = "iuf", "biu", "biuf"
FUNCTIONS = {
    "add": Function(np.add, _NUMBERS),
    "sub": Function(np.subtract, _NUMBERS),
    "mul": Function(np.multiply, _NUMBERS),
    "div": Function(_divide, _NUMBERS, cost=4),
    "rem": Function(np.fmod, _NUMBERS, cost=8),  # has the sign of the dividend
    "min": Function(np.minimum, _ANY),  # min and max pass NaN on
    "max": Function(np.maximum, _ANY),
    "neg": Function(np.negative, _NUMBERS),
    "abs": Function(np.abs, _NUMBERS),
    "floor": Function(np.floor, "f"),
    "ceil": Function(np.ceil, "f"),
    "round": Function(np.rint, "f"),  # ties go to the even neighbour
    "sqrt": Function(np.sqrt, "f", cost=4),
    "exp": Function(np.exp, "f", cost=12),
    "log": Function(np.log, "f", cost=20),
    "sin": Function(np.sin, "f", cost=20),
    "cos": Function(np.cos, "f", cost=20),
    "pow": Function(np.power, "f", cost=40),
    "tanh": Function(np.tanh, "f", cost=16),
    "erf": Function(np.vectorize(math.erf, otypes=[float]), "f", cost=16),
    "sigmoid": Function(lambda x: 1 / (1 + np.exp(-x)), "f", cost=16),
    **{name: Function(getattr(np, name), "f", cost=40) for name in FROM_LIBRARY},
    "eq": Function(np.equal, _ANY, compares=True),
    "lt": Function(np.less, _NUMBERS, compares=True),
    "le": Function(np.less_equal, _NUMBERS, compares=True),
    "and": Function(np.bitwise_and, _BITS),
    "or": Function(np.bitwise_or, _BITS),
    "xor": Function(np.bitwise_xor, _BITS),
    "not": Function(np.invert, _BITS),
    "shl": Function(np.left_shift, "iu"),  # shifts are by less than the type's width
    "shr": Function(np.right_shift, "iu"),
    "select": Function(np.where, _ANY),
}


def result_type(name: str, operand: DType) -> DType:
    return BOOL if FUNCTIONS[name].compares else operand


def compute(name: str, *operands: Array) -> Array:
    with np.errstate(all="ignore"):
        result = FUNCTIONS[name].meaning(*operands)
        return np.asarray(result).astype(result_type(name, operands[-1].dtype))


def convert(values: Array, dtype: DType) -> Array:
    """A cast. Floats become integers by rounding towards zero; any non-zero value is true."""
    with np.errstate(all="ignore"):
        return values.astype(computed_as(values.dtype), copy=False).astype(dtype)
