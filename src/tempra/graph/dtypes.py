"""Element types. They are NumPy's own."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

DType: TypeAlias = "np.dtype[Any]"
Array: TypeAlias = NDArray[Any]

BOOL = np.dtype(np.bool_)
I32, I64 = np.dtype(np.int32), np.dtype(np.int64)
F16, F32, F64 = np.dtype(np.float16), np.dtype(np.float32), np.dtype(np.float64)

FLOATS = (F16, F32, F64)
INTEGERS = tuple(np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8))
SUPPORTED = (BOOL, *INTEGERS, *FLOATS)


def is_float(dtype: DType) -> bool:
    return dtype in FLOATS


def computed_as(dtype: DType) -> DType:
    """Half-precision values are only stored as such: kernels compute with them in float32."""
    return F32 if dtype == F16 else dtype


def extremes(dtype: DType) -> tuple[float, float]:
    """The lowest and highest values, which are the identities of max and min."""
    if is_float(dtype):
        return -np.inf, np.inf
    return (False, True) if dtype == BOOL else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def short_name(dtype: DType) -> str:
    return "bool" if dtype == BOOL else f"{dtype.kind}{8 * dtype.itemsize}"
