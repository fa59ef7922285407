"""Convert weights, once, to the types that an engine stores. A build and a refit both come here."""

from __future__ import annotations

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import xxhash

from tempra.errors import InputError
from tempra.host import usable_cores
from tempra.program.engine_file import Durable
from tempra.program.ranges import SCALES
from tempra.program.settings import BuildSettings
from tempra.symbolic.dtypes import F16, F32, Array, DType, is_float, limits, peak_of, saturated

LARGEST_FP16 = limits(F16)[1]
SMALLEST_FP16 = float(np.finfo(F16).tiny)  # Below this, FP16 numbers lose digits.
SHORTEST_LINE = 8  # A shorter row or column of a matrix may be near zero by chance.
TOLERATED_DEAD_LINES = 0.01  # Training leaves a few rows near zero, such as unused tokens'.


def is_scales(name: str) -> bool:
    """Whether a stored array holds the scales of an 8-bit weight, and is no weight of the model."""
    return name.endswith(SCALES)


def overflows_fp16(weight: Array) -> bool:
    return not peak_of(weight) <= LARGEST_FP16


def underflows_fp16(weight: Array) -> bool:
    """Whether a whole weight is too small for FP16, or more than a few of a matrix's lines."""
    if weight.ndim < 2 or weight.size == 0:
        return False
    lines = [axis for axis in (0, 1) if weight.ndim == 2 and weight.shape[axis] >= SHORTEST_LINE]
    for axis in lines or (None,):
        peaks = np.maximum(weight.max(axis), -weight.min(axis))
        if np.mean((peaks > 0) & (peaks < SMALLEST_FP16)) > TOLERATED_DEAD_LINES:
            return True
    return False


def digests_of(weights: Mapping[str, Array]) -> dict[str, int]:
    """A checksum of each weight that ranges depend on. Wide integers hold only sizes or indices.

    It has 30 bits, so that it reads as an ordinary float32 in a calibration cache.
    """

    def digest(weight: Array) -> int:
        plain = np.ascontiguousarray(weight, F32 if is_float(weight.dtype) else None)
        return xxhash.xxh3_64_intdigest(plain.reshape(-1).data) % 2**30

    return {
        name: digest(x) for name, x in weights.items() if is_float(x.dtype) or x.dtype.itemsize == 1
    }


def dequantized(name: str, weights: Mapping[str, Array], settings: BuildSettings) -> Array:
    """The float32 values that a weight stored in 8 bits stands for."""
    scaling = settings.scalings[name]
    weight = weights[name].astype(F32) * weights[name + SCALES]
    if scaling.tensor:
        weight /= scaling.factors(weight.shape, settings.ranges[scaling.tensor])
    return weight


def narrowed(durable: Durable, new: Mapping[str, Array]) -> dict[str, Array]:
    """The entries of `durable.weights` that stand for new values of some of the model's weights."""
    types = {name: durable.weights[name].dtype for name in new}
    return converted_weights(types, new, durable.settings)


def converted_weights(
    types: Mapping[str, DType], weights: Mapping[str, Array], settings: BuildSettings
) -> dict[str, Array]:
    """The stored arrays for the weights in `types`: each in its type, and an 8-bit one's scales."""

    def entries(name: str) -> dict[str, Array]:
        if name not in settings.scalings:
            return {name: _rounded(name, weights[name], types[name])}
        quantized, scales = _quantized(name, weights[name], types[name], settings)
        return {name: quantized, name + SCALES: scales}

    with ThreadPoolExecutor(usable_cores()) as pool:  # NumPy works without the GIL.
        return {name: x for some in pool.map(entries, types) for name, x in some.items()}


def _rounded(name: str, weight: Array, dtype: DType) -> Array:
    with np.errstate(over="ignore"):
        rounded = weight.astype(dtype, copy=False)
    if rounded is weight or not is_float(dtype):
        return rounded
    is_within = peak_of(weight) <= limits(dtype)[1]
    if not is_within and (np.isinf(rounded) & ~np.isinf(weight)).any():
        raise InputError(
            f"weight {name!r} has values beyond the range of {dtype}, which the engine keeps it in",
            hint="build the engine again with these weights",
        )
    return rounded


def _quantized(
    name: str, weight: Array, dtype: DType, settings: BuildSettings
) -> tuple[Array, Array]:
    scaling, weight = settings.scalings[name], weight.astype(F32, copy=False)
    if scaling.tensor:
        weight = weight * scaling.factors(weight.shape, settings.ranges[scaling.tensor])
    others = tuple(axis for axis in range(weight.ndim) if axis != scaling.axis)
    peaks = np.abs(weight).max(others, keepdims=True)
    if not np.isfinite(peaks).all():
        raise InputError(
            f"weight {name!r} holds an infinity or NaN, and so cannot be kept in {dtype}",
            hint="keep its node in fp32 with `precision_overrides`",
        )
    scales = np.maximum(peaks / limits(dtype)[1], np.finfo(F32).tiny).astype(F32)
    return saturated(weight / scales, dtype), scales
