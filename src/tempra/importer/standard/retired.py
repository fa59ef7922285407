"""Operators that were experimental in the first opsets, and that old converters still write."""

from __future__ import annotations

from tempra.errors import ModelError
from tempra.graph.value import Value
from tempra.importer.registry import Dims, Floats, Ints, importer
from tempra.importer.standard.math.pointwise import softplus
from tempra.importer.standard.nn.layers import with_bias
from tempra.importer.standard.nn.normalizations import mean_variance_norm
from tempra.importer.standard.tensor.movement import strided_slice
from tempra.symbolic import dims


@importer("Affine")
def affine(x: Value, *, alpha: float = 1.0, beta: float = 0.0) -> Value:
    return x * alpha + beta


@importer("Scale")
def scaled(x: Value, *, scale: float = 1.0) -> Value:
    return x * scale


@importer("ScaledTanh")
def scaled_tanh(x: Value, *, alpha: float = 1.0, beta: float = 1.0) -> Value:
    return (x * beta).map("tanh") * alpha


@importer("ParametricSoftplus")
def parametric_softplus(x: Value, *, alpha: float = 1.0, beta: float = 1.0) -> Value:
    return softplus(x * beta) * alpha


@importer("ImageScaler")
def image_scaler(x: Value, *, scale: float = 1.0, bias: Floats = ()) -> Value:
    x.require_rank(4)
    return with_bias(x * scale, x.graph.constant(bias, x.dtype) if bias else None)


@importer("MeanVarianceNormalization")
def mean_variance_norm_1(
    x: Value, *, across_channels: int = 0, normalize_variance: int = 1
) -> Value:
    x.require_rank(4)
    axes = (0, 1, 2, 3) if across_channels else (0, 2, 3)
    return mean_variance_norm(x, axes=axes) if normalize_variance else x - x.mean(axes)


@importer("Crop")
def crop(x: Value, *, border: Ints, scale: Ints = ()) -> Value:
    """`border` is left, top, right and bottom. `scale` is the height and width of the result."""
    x.require_rank(4)
    if len(border) != 4 or len(scale) not in (0, 2) or min(border + scale) < 0:
        raise ModelError(f"border = {list(border)} needs 4 sizes, and scale = {list(scale)} 2")
    (left, top, right, bottom), (_, _, height, width) = border, x.shape
    sizes = scale or (height - top - bottom, width - left - right)
    for axis, start, size in zip((2, 3), (top, left), sizes, strict=True):
        fits = dims.is_at_most(0, size) * dims.is_at_most(start + size, x.shape[axis])
        x.graph.require(fits, f"cannot crop axis {axis} of {{}} from {start}", x.shape)
        x = x.slice(axis, start, dims.maximum(size, 0))
    return x


@importer("DynamicSlice")
def dynamic_slice(x: Value, starts: Dims, ends: Dims, axes: Dims | None = None) -> Value:
    return strided_slice(x, starts, ends, axes)
