"""Layers that move elements in a regular pattern: reshaping, joining, slicing and padding."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from tempra.compat.tensorrt.foundation.enums import (
    LayerType,
    SampleMode,
)
from tempra.compat.tensorrt.foundation.values import I64, Dims
from tempra.compat.tensorrt.network.layers.base import ILayer, Setting, channel_axis
from tempra.compat.tensorrt.network.onnx_writer import OnnxWriter
from tempra.errors import ShapeError

# The end of a backward slice that includes element 0. To ONNX, -1 would mean the last element.
_BEFORE_ALL = -(2**62)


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


class ISliceLayer(ILayer):
    """Inputs 1 to 5, if set, are the start, the shape, the stride, the filler and the axes."""

    KIND, MOST_INPUTS = LayerType.SLICE, 6
    start = Setting(convert=Dims)
    shape = Setting(convert=Dims)
    stride = Setting(convert=Dims)
    axes = Setting(convert=Dims)
    mode = Setting(SampleMode.STRICT_BOUNDS, SampleMode)

    def _emit(self, writer: OnnxWriter, x: ir.Value, *given: Any) -> Any:
        *tensors, filler, chosen = (*given, *[None] * 5)[:5]
        start, shape, stride = (
            writer.cast(tensor, I64) if tensor else writer.constant(fixed)
            for tensor, fixed in zip(tensors, (self.start, self.shape, self.stride), strict=True)
        )
        chosen = writer.inference.integers_in(chosen) if chosen else self.axes
        axes = [*(chosen or range(writer.type_of(x).rank))]
        repeats = not tensors[2] and 0 in self.stride  # ONNX's Slice cannot stand still.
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
        # ONNX cuts short a slice that leaves the tensor. This reshape refuses it, as TensorRT does.
        if chosen:
            rank = writer.type_of(x).rank
            places = {axis % rank: rank + number for number, axis in enumerate(axes)}
            both = writer.op("Concat", writer.op("Shape", x), shape, axis=0)
            shape = writer.op("Gather", both, [places.get(axis, axis) for axis in range(rank)])
        return writer.op("Reshape", result, shape, allowzero=1)

    def _sampled(self, writer: OnnxWriter, x: ir.Value, axis: int, places: Any, filler: Any) -> Any:
        size = writer.size(x, axis)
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


class IPaddingLayer(ILayer):
    """Pads the last axes with zeros. A negative padding trims."""

    KIND = LayerType.PADDING
    pre_padding_nd = pre_padding = Setting(convert=Dims)
    post_padding_nd = post_padding = Setting(convert=Dims)

    def _emit(self, writer: OnnxWriter, x: ir.Value) -> Any:
        axes = [*range(-len(self.pre_padding_nd), 0)]
        return writer.op("Pad", x, [*self.pre_padding_nd, *self.post_padding_nd], None, axes)


class ISqueezeLayer(ILayer):
    KIND = LayerType.SQUEEZE

    def _emit(self, writer: OnnxWriter, x: ir.Value, axes: ir.Value) -> Any:
        # With no axes, ONNX would remove every axis of length 1.
        chosen = writer.inference.integers_in(axes)
        return writer.op("Squeeze", x, chosen) if chosen else writer.op("Identity", x)


class IUnsqueezeLayer(ILayer):
    KIND = LayerType.UNSQUEEZE

    def _emit(self, writer: OnnxWriter, x: ir.Value, axes: ir.Value) -> Any:
        return writer.op("Unsqueeze", x, writer.inference.integers_in(axes))
