"""Round weights, once, to the types that an engine stores. A build and a refit both come here."""

from __future__ import annotations

import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

import numpy as np

from tempra.errors import InputError
from tempra.program.ranges import SCALES
from tempra.program.settings import BuildSettings
from tempra.symbolic.dtypes import F32, Array, DType, is_float, limits, peak_of, saturated

if TYPE_CHECKING:
    from tempra.program.engine_file import Durable


def is_scales(name: str) -> bool:
    """Whether a stored array belongs to another one, and is no weight of the model's."""
    return name.endswith(SCALES)


def narrowed(durable: Durable, new: Mapping[str, Array]) -> dict[str, Array]:
    """The entries of `durable.weights` that stand for new values of some of the model's weights."""
    return converted_weights(
        {name: durable.weights[name].dtype for name in new}, new, durable.settings
    )


def converted_weights(
    types: Mapping[str, DType], weights: Mapping[str, Array], settings: BuildSettings
) -> dict[str, Array]:
    def entries(name: str) -> dict[str, Array]:
        if name not in settings.scalings:
            return {name: _rounded(name, weights[name], types[name])}
        quantized, scales = _quantized(name, weights[name], types[name], settings)
        return {name: quantized, name + SCALES: scales}

    with ThreadPoolExecutor(os.cpu_count()) as pool:  # NumPy works without the GIL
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
