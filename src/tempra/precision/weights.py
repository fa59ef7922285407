"""Convert weights, once, to the types that an engine stores. A build and a refit both come here."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import xxhash

from tempra.errors import InputError
from tempra.host import usable_cores
from tempra.program.engine_file import Durable
from tempra.program.ranges import SCALES, Packing
from tempra.program.settings import BuildSettings
from tempra.symbolic.dtypes import (
    F16,
    F32,
    U8,
    Array,
    DType,
    is_float,
    limits,
    named,
    peak_of,
    saturated,
)

LARGEST_FP16 = limits(F16)[1]
SMALLEST_FP16 = float(np.finfo(F16).tiny)  # Below this, FP16 numbers lose digits.
SHORTEST_LINE = 8  # A shorter row or column of a matrix may be near zero by chance.
TOLERATED_DEAD_LINES = 0.01  # Training leaves a few rows near zero, such as unused tokens'.
INT4_BLOCK, INT4_ZERO = 32, 8  # Stored engines depend on these.


def is_scales(name: str) -> bool:
    """Whether a stored array is a quantized weight's scales, and so no weight of the model."""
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


def bits_of(dtype: DType) -> int:
    """Those that an element needs. In an array, one of fewer than 8 still takes a byte."""
    few = {"int2": 2, "uint2": 2, "int4": 4, "uint4": 4, "float4_e2m1fn": 4}
    return few.get(dtype.name, 8 * dtype.itemsize)


def unpacked_codes(stored: Array, packing: Packing) -> Array:
    """With a byte for each, in the weight's own shape."""
    bits = bits_of(dtype := named(packing.type))
    codes = stored[:, None] >> np.arange(0, 8, bits, dtype=U8) & (2**bits - 1)
    return np.asarray(
        codes.reshape(-1)[: math.prod(packing.shape)].reshape(packing.shape).view(dtype)
    )


def unpacked_weight(name: str, weights: Mapping[str, Array], packing: Packing) -> Array:
    """What a packed weight stands for: the model's own codes, or else float32 values."""
    codes = unpacked_codes(weights[name], packing)
    if packing.axis is None:
        return codes
    rows = np.moveaxis(codes, packing.axis, 0).astype(F32) - INT4_ZERO
    scales = weights[name + SCALES].repeat(INT4_BLOCK, 1)[:, : rows.shape[1]]
    return np.ascontiguousarray(np.moveaxis(rows * scales, 0, packing.axis))


def narrowed(durable: Durable, new: Mapping[str, Array]) -> dict[str, Array]:
    """The entries of `durable.weights` that stand for new values of some of the model's weights."""
    types = {name: durable.weights[name].dtype for name in new}
    return converted_weights(types, new, durable.settings)


def converted_weights(
    types: Mapping[str, DType], weights: Mapping[str, Array], settings: BuildSettings
) -> dict[str, Array]:
    """The stored arrays for the weights in `types`: each in its type, and any scales."""

    def entries(name: str) -> dict[str, Array]:
        if packing := settings.packings.get(name):
            return _packed(name, weights[name], packing)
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


def _packed(name: str, weight: Array, packing: Packing) -> dict[str, Array]:
    bits, entries = bits_of(named(packing.type)), {}
    if packing.axis is not None:
        rows, entries[name + SCALES] = _in_int4(np.moveaxis(weight, packing.axis, 0))
        weight = np.moveaxis(rows, 0, packing.axis)
    else:
        weight = weight.astype(named(packing.type), copy=False)
    codes = np.pad(weight.reshape(-1).view(U8) & (2**bits - 1), (0, -weight.size % (8 // bits)))
    shifted = (codes[n :: 8 // bits] << n * bits for n in range(8 // bits))
    return {name: functools.reduce(np.bitwise_or, shifted), **entries}


def _in_int4(rows: Array) -> tuple[Array, Array]:
    """Codes and scales. A block's largest weight gets -8, so that no code is wasted."""
    channels, depth = rows.shape
    padded = np.zeros((channels, depth + -depth % INT4_BLOCK), F32)
    padded[:, :depth] = rows
    blocks = padded.reshape(channels, -1, INT4_BLOCK)
    extremes = np.take_along_axis(blocks, np.abs(blocks).argmax(2, keepdims=True), 2)
    scales = (extremes / -INT4_ZERO).astype(F16)
    blocks /= np.where(scales == 0, np.inf, scales).astype(F32)
    codes = (np.rint(padded, padded).clip(-INT4_ZERO, INT4_ZERO - 1, padded) + INT4_ZERO).astype(U8)
    return codes[:, :depth], scales.reshape(channels, -1)
