"""TensorRT's standard plugins that normalize or sample, as Tempra's own operations."""

from __future__ import annotations

import numpy as np

from tempra.errors import ModelError
from tempra.graph.value import Value
from tempra.importer.plugins.lookup import standard_plugin
from tempra.importer.registry import Ints, one_of
from tempra.importer.standard.image.sampling import deformable_conv, roi_align
from tempra.importer.standard.math.pointwise import leaky_relu
from tempra.importer.standard.nn.normalizations import group_norm, instance_norm
from tempra.symbolic import dims
from tempra.symbolic.dtypes import I64, computed_as


@standard_plugin("InstanceNormalization_TRT", versions="123")
def instance_norm_plugin(
    x: Value,
    *,
    scales: object,
    bias: object,
    epsilon: float = 1e-5,
    relu: int = 0,
    alpha: float = 0.0,
) -> Value:
    """The scales and the bias may be lists or tensors."""
    if any(np.asarray(given).dtype.kind not in "fiV" for given in (scales, bias)):
        raise ModelError("scales and bias must be numbers")
    factors, shifts = (x.graph.constant(np.ravel(given), x.dtype) for given in (scales, bias))  # type: ignore[call-overload]
    channels = x.shape[x.axis(1)]
    y = instance_norm(x, factors.reshape(channels), shifts.reshape(channels), epsilon=epsilon)
    return leaky_relu(y, alpha=alpha) if relu > 0 else y


@standard_plugin("GroupNormalizationPlugin")
def group_norm_plugin(
    x: Value, scale: Value, bias: Value, *, num_groups: int, eps: float = 1e-5
) -> Value:
    return group_norm(
        x, scale.cast(x.dtype), bias.cast(x.dtype), num_groups=num_groups, epsilon=eps
    )


@standard_plugin("ROIAlign_TRT", versions="12")
def roi_align_plugin(
    x: Value,
    rois: Value,
    images: Value,
    *,
    coordinate_transformation_mode: int = 1,
    mode: int = 1,
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Value:
    shifts = {0: "output_half_pixel", 1: "half_pixel"}
    shift = one_of("coordinate_transformation_mode", coordinate_transformation_mode, shifts)
    return roi_align(
        x,
        rois,
        images,
        coordinate_transformation_mode=shift,
        mode=one_of("mode", mode, {0: "max", 1: "avg"}),
        output_height=output_height,
        output_width=output_width,
        sampling_ratio=sampling_ratio,
        spatial_scale=spatial_scale,
    )


@standard_plugin("ModulatedDeformConv2d", versions="12")
def modulated_deformable_conv(
    x: Value,
    offset: Value,
    mask: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    stride: Ints = (1, 1),
    padding: Ints = (0, 0),
    dilation: Ints = (1, 1),
    group: int = 1,
    deformable_group: int = 1,
) -> Value:
    return deformable_conv(
        *(x, weights, offset, bias, mask),
        dilations=dilation,
        group=group,
        offset_group=deformable_group,
        pads=padding * 2,
        strides=stride,
    )


@standard_plugin("MultiscaleDeformableAttnPlugin_TRT", versions="12")
def multiscale_deformable_attention(
    values: Value, shapes: Value, starts: Value, locations: Value, weights: Value
) -> Value:
    """The terms are [2 rows, 2 columns, levels, points, images, queries, heads, channels]."""
    for x, rank in ((values, 4), (shapes, 2), (starts, 1), (locations, 6), (weights, 5)):
        x.require_rank(rank)
    graph, wide = values.graph, computed_as(values.dtype)
    (images, _, heads, _), (_, queries, _, levels, points) = values.shape, weights.shape
    wanted = (images, queries, heads, levels, points)
    for x, shape in (
        (weights, wanted),
        (locations, wanted),
        (shapes, [levels]),
        (starts, [levels]),
    ):
        fits = dims.product(map(dims.is_equal, x.shape, shape))
        graph.require(fits, "an input of {} does not start with {}", x.shape, tuple(shape))

    def by_level(x: Value) -> Value:
        return x.cast(wide).transpose(3, 4, 0, 1, 2)

    share, place = by_level(weights), starts.cast(I64).along(0, 5)
    heights, widths = (x.along(0, 5) for x in shapes.cast(I64).unstacked(1, 2))
    across, down = map(by_level, locations.unstacked(5, 2))
    is_inside = graph.constant(True)
    for axis, (unit, size) in enumerate([(down, heights), (across, widths)]):
        point = unit * size.cast(wide) - 0.5
        position = point.map("floor") + graph.constant([0, 1], wide).along(axis, 7)
        is_inside &= (position >= 0) & (position < size.cast(wide))
        share *= 1 - (position - point).map("abs")
        place += position.cast(I64).clip(0, size - 1) * (1 if axis else widths)
    image, head = graph.iota(images).along(0, 3), graph.iota(heads)
    found = values.gather(0, image, place, head).cast(wide)
    share, is_inside = (x.reshape(*x.shape, 1) for x in (share, is_inside))
    terms = is_inside.select(found * share, 0)
    return terms.reduce("add", range(4)).without(range(4)).cast(values.dtype)
