"""Element types. They are NumPy's own, and those that ml_dtypes adds to it.

Importing ml_dtypes can take a second, so its types are known here by name, and loading an engine
that has none of them does not import it.
"""

from __future__ import annotations

import importlib
from functools import cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

DType: TypeAlias = "np.dtype[Any]"
Array: TypeAlias = NDArray[Any]

BOOL = np.dtype(np.bool_)
I8, U8 = np.dtype(np.int8), np.dtype(np.uint8)
I16, I32, I64 = np.dtype(np.int16), np.dtype(np.int32), np.dtype(np.int64)
F16, F32, F64 = np.dtype(np.float16), np.dtype(np.float32), np.dtype(np.float64)

INTEGERS = tuple(np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8))
SUPPORTED = (BOOL, *INTEGERS, F16, F32, F64)  # without ml_dtypes

# The kinds of the types from ml_dtypes. Those of fewer than 8 bits take a byte for each element.
_ADDED = {"int4": "i", "int2": "i", "uint4": "u", "uint2": "u"} | dict.fromkeys(
    (
        *("bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"),
        *("float8_e8m0fnu", "float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn"),
    ),
    "f",
)


def named(name: str) -> DType:
    return np.dtype(getattr(importlib.import_module("ml_dtypes"), name) if name in _ADDED else name)


@cache
def is_added(dtype: DType) -> bool:
    """Whether it is one of the types from ml_dtypes."""
    return dtype.name in _ADDED


def is_supported(dtype: DType) -> bool:
    return dtype in SUPPORTED or is_added(dtype)


@cache
def kind_of(dtype: DType) -> str:
    """One of "b", "i", "u" and "f". `dtype.kind` does not tell this of the added types."""
    return _ADDED.get(dtype.name, dtype.kind)


def is_float(dtype: DType) -> bool:
    return kind_of(dtype) == "f"


@cache
def computed_as(dtype: DType) -> DType:
    """Floats below 32 bits and integers below 8 are only stored as such, and widened for use."""
    if is_float(dtype):
        return F64 if dtype == F64 else F32
    return {"i": I8, "u": U8}[kind_of(dtype)] if is_added(dtype) else dtype


def summed_as(dtype: DType) -> DType:
    """The type of a matrix product or a convolution of such elements. 8-bit ones give 32 bits."""
    return dtype if dtype.itemsize > 1 else F32 if is_float(dtype) else I32


def limits(dtype: DType) -> tuple[float, float]:
    """The lowest and highest finite numbers."""
    source: Any = importlib.import_module("ml_dtypes") if is_added(dtype) else np
    if is_float(dtype):
        return float(source.finfo(dtype).min), float(source.finfo(dtype).max)
    return int(source.iinfo(dtype).min), int(source.iinfo(dtype).max)


def peak_of(values: Array) -> float:
    """The largest magnitude, or NaN if there is one."""
    return max(float(values.max(initial=0)), -float(values.min(initial=0)))


def extremes(dtype: DType) -> tuple[float, float]:
    """The lowest and highest values, which are the identities of max and min."""
    if is_float(dtype):
        return -np.inf, np.inf
    return (False, True) if dtype == BOOL else limits(dtype)


def saturated(values: Array, dtype: DType) -> Array:
    """The nearest finite numbers of a type, with ties to even."""
    low, high = limits(dtype)
    if is_float(dtype):
        return np.asarray(np.clip(values, low, high)).astype(dtype)
    return np.asarray(np.fmin(np.fmax(np.rint(values), low), high)).astype(dtype)


def short_name(dtype: DType) -> str:
    return dtype.name if dtype == BOOL or is_added(dtype) else f"{dtype.kind}{8 * dtype.itemsize}"
