"""Layers that read or write the positions that data gives, or that find positions in data."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from tempra.compat.tensorrt.foundation.enums import (
    BoundingBoxFormat,
    DataType,
    GatherMode,
    LayerType,
    ScatterMode,
)
from tempra.compat.tensorrt.foundation.values import F32, I32, I64
from tempra.compat.tensorrt.network.layers.base import ILayer, Setting
from tempra.compat.tensorrt.network.onnx_writer import OnnxWriter
from tempra.errors import InputError

GATHERS = dict(zip(GatherMode, ("Gather", "GatherElements", "GatherND"), strict=True))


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


class IScatterLayer(ILayer):
    KIND = LayerType.SCATTER
    axis = Setting(0)
    mode = Setting(convert=ScatterMode)

    def _emit(self, writer: OnnxWriter, x: ir.Value, indices: ir.Value, updates: ir.Value) -> Any:
        operands = x, writer.cast(indices, I64), writer.like(updates, x)
        if self.mode == ScatterMode.ND:
            return writer.op("ScatterND", *operands)
        return writer.op("ScatterElements", *operands, axis=self.axis)


class IOneHotLayer(ILayer):
    KIND = LayerType.ONE_HOT
    axis = Setting()

    def _emit(self, writer: OnnxWriter, indices: Any, values: Any, depth: Any) -> Any:
        return writer.op("OneHot", indices, depth, values, axis=self.axis)


class IReverseSequenceLayer(ILayer):
    KIND = LayerType.REVERSE_SEQUENCE
    batch_axis = Setting(1)
    sequence_axis = Setting(0)

    def _emit(self, writer: OnnxWriter, x: ir.Value, lengths: ir.Value) -> Any:
        # ONNX needs the two axes in front.
        axes, front = range(writer.type_of(x).rank), [self.sequence_axis, self.batch_axis]
        order = front + [axis for axis in axes if axis not in front]
        moved = writer.op("Transpose", x, perm=order)
        result = writer.op("ReverseSequence", moved, writer.cast(lengths, I64))
        return writer.op("Transpose", result, perm=[*map(order.index, axes)])


class INonZeroLayer(ILayer):
    KIND = LayerType.NON_ZERO
    indices_type = Setting(convert=DataType)

    def _emit(self, writer: OnnxWriter, x: ir.Value) -> Any:
        return writer.cast(writer.op("NonZero", x), self.indices_type.dtype)


class INMSLayer(ILayer):
    """Gives rows of (image, class, box), by image and then by falling score, and their count.

    Inputs 3 and 4, if set, are the thresholds of the overlap and of the score.
    """

    KIND, MOST_INPUTS, OUTPUTS = LayerType.NMS, 5, 2
    bounding_box_format = Setting(BoundingBoxFormat.CORNER_PAIRS, BoundingBoxFormat)
    topk_box_limit = Setting(5000)
    indices_type = Setting(convert=DataType)

    def _emit(
        self, writer: OnnxWriter, boxes: Any, scores: Any, most: Any, *thresholds: Any
    ) -> Any:
        limits = [writer.scalar(most)] + [
            writer.scalar(x, F32) if x else np.float32(0) for x in (*thresholds, None, None)[:2]
        ]
        scores = writer.op("Transpose", self._best(writer, scores), perm=[0, 2, 1])
        rows = self._suppressed(writer, writer.cast(boxes, F32), scores, limits)
        count = writer.op("Shape", rows, end=1)
        _, order = writer.op("TopK", writer.op("GatherND", scores, rows), count, outputs=2)
        rows = writer.op("Gather", rows, order)
        images = writer.op("Gather", rows, 0, axis=1)
        _, order = writer.op("TopK", images, count, largest=0, outputs=2)  # It is a stable sort.
        rows = writer.op("Gather", rows, order)
        return [writer.cast(rows, self.indices_type.dtype), writer.scalar(count, I32)]

    def _best(self, writer: OnnxWriter, scores: ir.Value) -> Any:
        """The scores, with minus infinity for all but each image's `topk_box_limit` best."""
        scores = writer.cast(scores, F32)
        count = math.prod(writer.type_of(scores).shape[1:])
        if isinstance(count, int) and count <= self.topk_box_limit:
            return scores
        flat = writer.op("Flatten", scores)
        kept = writer.op("Min", writer.op("Shape", flat, start=1), self.topk_box_limit)
        best, _ = writer.op("TopK", flat, kept, outputs=2)
        least = writer.op("Unsqueeze", writer.op("ReduceMin", best, [1]), [2])
        return writer.op("Where", writer.op("Less", scores, least), np.float32(-np.inf), scores)

    def _suppressed(self, writer: OnnxWriter, boxes: Any, scores: Any, limits: list[Any]) -> Any:
        centred = int(self.bounding_box_format)
        if writer.type_of(boxes).rank == 3:
            return writer.op("NonMaxSuppression", boxes, scores, *limits, center_point_box=centred)
        # Each class has boxes of its own, which ONNX lacks. So each becomes an image of one class.
        boxes = writer.op("Transpose", boxes, perm=[0, 2, 1, 3])
        count, classes = writer.op("Shape", scores, start=2), writer.size(scores, 1)
        boxes = writer.op("Reshape", boxes, writer.op("Concat", [-1], count, [4], axis=0))
        scores = writer.op("Reshape", scores, writer.op("Concat", [-1, 1], count, axis=0))
        rows = self._suppressed(writer, boxes, scores, limits)
        pair, box = (writer.op("Gather", rows, [column], axis=1) for column in (0, 2))
        image, kind = writer.op("Div", pair, classes), writer.op("Mod", pair, classes)
        return writer.op("Concat", image, kind, box, axis=1)
