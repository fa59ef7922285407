"""Layers that hold, move or pick elements."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from tempra.compat.tensorrt.foundation.enums import (
    GatherMode,
    InterpolationMode,
    LayerType,
    ResizeCoordinateTransformation,
    ResizeRoundMode,
    ResizeSelector,
    SampleMode,
    WeightsRole,
)
from tempra.compat.tensorrt.foundation.values import F32, I64, Dims, Weights
from tempra.compat.tensorrt.network.layers.base import ILayer, Setting, channel_axis
from tempra.compat.tensorrt.network.onnx_writer import OnnxWriter
from tempra.errors import InputError, ShapeError

GATHERS = dict(zip(GatherMode, ("Gather", "GatherElements", "GatherND"), strict=True))
_ROUNDINGS = ("round_prefer_ceil", "round_prefer_floor", "floor", "ceil")
_BEFORE_ALL = -(2**62)  # as the end of a backward slice, where -1 would mean the last


class IConstantLayer(ILayer):
    KIND = LayerType.CONSTANT
    shape = Setting(convert=Dims)
    weights = Setting(convert=Weights.of)

    def _emit(self, writer: OnnxWriter) -> Any:
        return writer.weight(WeightsRole.CONSTANT, self.weights, self.shape)


class IShapeLayer(ILayer):
    KIND = LayerType.SHAPE

    def _emit(self, writer: OnnxWriter, x: ir.Value) -> Any:
        return writer.op("Shape", x)


class IShuffleLayer(ILayer):
    """Input 1, if set, takes the place of `reshape_dims`."""

    KIND, MOST_INPUTS = LayerType.SHUFFLE, 2
    first_transpose = Setting(lambda _: Dims(range(Dims.MAX_DIMS)), Dims)
    second_transpose = Setting(lambda _: Dims(range(Dims.MAX_DIMS)), Dims)
    reshape_dims = Setting(convert=Dims)
    zero_is_placeholder = Setting(True)

    def _emit(self, writer: OnnxWriter, x: ir.Value, shape: Any = None) -> Any:
        def transposed(x: ir.Value, order: Dims) -> Any:
            order = order[: writer.type_of(x).rank]
            return x if [*order] == sorted(order) else writer.op("Transpose", x, perm=[*order])

        x = transposed(x, self.first_transpose)
        if shape or self.reshape_dims is not None:
            sizes = writer.cast(shape, I64) if shape else self.reshape_dims
            x = writer.op("Reshape", x, sizes, allowzero=int(not self.zero_is_placeholder))
        return transposed(x, self.second_transpose)


class IConcatenationLayer(ILayer):
    KIND = LayerType.CONCATENATION
    axis = Setting(channel_axis)

    def _emit(self, writer: OnnxWriter, *parts: ir.Value) -> Any:
        return writer.op("Concat", *writer.alike(*parts), axis=self.axis)


class IGatherLayer(ILayer):
    KIND = LayerType.GATHER
    axis = Setting(0)
    mode = Setting(GatherMode.DEFAULT, GatherMode)
    num_elementwise_dims = Setting(0)

    def _emit(self, writer: OnnxWriter, x: ir.Value, indices: ir.Value) -> Any:
        indices = writer.cast(indices, I64)
        if self.mode == GatherMode.ND:
            return writer.op("GatherND", x, indices, batch_dims=self.num_elementwise_dims)
        if self.num_elementwise_dims:
            raise InputError("`num_elementwise_dims` is supported only with GatherMode.ND")
        return writer.op(GATHERS[self.mode], x, indices, axis=self.axis)


class ISliceLayer(ILayer):
    """Inputs 1 to 4, if set, are the start, the shape, the stride and the value for FILL."""

    KIND, MOST_INPUTS = LayerType.SLICE, 5
    start = Setting(convert=Dims)
    shape = Setting(convert=Dims)
    stride = Setting(convert=Dims)
    axes = Setting(convert=Dims)
    mode = Setting(SampleMode.STRICT_BOUNDS, SampleMode)

    def _emit(self, writer: OnnxWriter, x: ir.Value, *given: Any) -> Any:
        *tensors, filler = (*given, *[None] * 4)[:4]
        start, shape, stride = (
            writer.cast(tensor, I64) if tensor else writer.constant(fixed)
            for tensor, fixed in zip(tensors, (self.start, self.shape, self.stride), strict=True)
        )
        axes = [*(self.axes or range(writer.type_of(x).rank))]
        repeats = not tensors[2] and 0 in self.stride  # which ONNX's Slice cannot
        if repeats or self.mode != SampleMode.STRICT_BOUNDS:
            filler = writer.like(filler, x) if filler else writer.constant(0, x)
            for number, axis in enumerate(axes):
                first, count, step = (
                    writer.op("Gather", v, number) for v in (start, shape, stride)
                )
                places = writer.op("Mul", writer.op("Range", 0, count, 1), step)
                x = self._sampled(writer, x, axis, writer.op("Add", places, first), filler)
            return x
        end = writer.op("Add", start, writer.op("Mul", shape, stride))
        if tensors[2] or min(self.stride, default=0) < 0:
            end = writer.op("Where", writer.op("Less", end, 0), _BEFORE_ALL, end)
        result = writer.op("Slice", x, start, end, axes, stride)
        sizes = Dims.of(writer.type_of(result).shape)
        if not tensors[1] and any(sizes[a] not in (-1, n) for a, n in zip(axes, self.shape)):  # noqa: B905
            raise ShapeError(f"a slice of {self.shape} does not lie within {writer.type_of(x)}")
        # ONNX cuts a slice short where TensorRT refuses it, and so does this reshape.
        return result if self.axes else writer.op("Reshape", result, shape, allowzero=1)

    def _sampled(self, writer: OnnxWriter, x: ir.Value, axis: int, places: Any, filler: Any) -> Any:
        size = writer.op("Gather", writer.op("Shape", x), axis)
        last = writer.op("Sub", size, 1)
        if self.mode == SampleMode.STRICT_BOUNDS:
            within = places
        elif self.mode == SampleMode.WRAP:
            within = writer.op("Mod", places, size)
        elif self.mode == SampleMode.REFLECT:
            period = writer.op("Max", writer.op("Mul", last, 2), 1)
            phase = writer.op("Mod", places, period)
            within = writer.op("Min", phase, writer.op("Sub", period, phase))
        else:
            within = writer.op("Clip", places, 0, last)
        picked = writer.op("Gather", x, within, axis=axis)
        if self.mode != SampleMode.FILL:
            return picked
        along = [-1, *[1] * len(writer.type_of(x).shape[axis:][1:])]
        is_inside = writer.op("Reshape", writer.op("Equal", places, within), along)
        return writer.op("Where", is_inside, picked, filler)


class IResizeLayer(ILayer):
    """Input 1, if set, takes the place of `shape`, which comes before `scales`."""

    KIND, MOST_INPUTS = LayerType.RESIZE, 2
    shape = Setting(convert=Dims)
    scales = Setting(convert=list)
    resize_mode = Setting(InterpolationMode.NEAREST, InterpolationMode)
    coordinate_transformation = Setting(
        ResizeCoordinateTransformation.ASYMMETRIC, ResizeCoordinateTransformation
    )
    selector_for_single_pixel = Setting(ResizeSelector.FORMULA, ResizeSelector)
    nearest_rounding = Setting(ResizeRoundMode.FLOOR, ResizeRoundMode)
    cubic_coeff = Setting(-0.75, float)
    exclude_outside = Setting(0, int)

    def _emit(self, writer: OnnxWriter, x: ir.Value, shape: Any = None) -> Any:
        if shape or self.shape:
            target = (None, writer.cast(shape, I64) if shape else self.shape)
        elif self.scales:
            target = (np.array(self.scales, F32), None)  # type: ignore[assignment]
        else:
            raise InputError("it has no `shape`, `scales` or second input")
        transformation = self.coordinate_transformation.name.lower()
        if (
            transformation == "half_pixel"
            and self.selector_for_single_pixel == ResizeSelector.UPPER
        ):
            transformation = "pytorch_half_pixel"
        return writer.op(
            "Resize",
            *(x, None, *target),
            mode=self.resize_mode.name.lower(),
            coordinate_transformation_mode=transformation,
            nearest_mode=_ROUNDINGS[self.nearest_rounding],
            cubic_coeff_a=self.cubic_coeff,
            exclude_outside=self.exclude_outside,
        )
