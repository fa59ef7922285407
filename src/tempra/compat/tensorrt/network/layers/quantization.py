"""Layers that quantize and dequantize, by tensor, by axis or by block."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir

from tempra.compat.tensorrt.foundation.enums import (
    DataType,
    LayerType,
)
from tempra.compat.tensorrt.foundation.values import F32, Dims
from tempra.compat.tensorrt.network.layers.base import ILayer, Setting
from tempra.compat.tensorrt.network.onnx_writer import OnnxWriter
from tempra.errors import ShapeError


class _Quantizing(ILayer):
    """Its inputs are the data, the scale and, if set, the zero point.

    The scale's shape says how it applies, so `block_shape` needs only to agree with it.
    """

    MOST_INPUTS, TYPED_BY_OUTPUT = 3, True
    axis = Setting(-1)
    block_shape = Setting(lambda _: Dims(), Dims)
    to_type = Setting(convert=DataType)

    def _convert(
        self, writer: OnnxWriter, operator: str, x: Any, scale: Any, zero: Any, narrow: np.dtype
    ) -> Any:
        shape, scales = writer.type_of(x).shape, writer.type_of(scale)
        if zero is None:
            nothing = ir.tensor(np.zeros(1, narrow))
            zero = writer.op("ConstantOfShape", writer.op("Shape", scale), value=nothing)
        parameters = [scale, writer.cast(zero, narrow)]
        varying = [axis for axis, size in enumerate(scales.shape) if size != 1]
        is_per_axis = len(varying) == 1 and scales.size == shape[self.axis]
        if not self.block_shape and (len(varying) == 0 or scales.rank == 1 or is_per_axis):
            flat = [-1] if varying else []
            if scales.rank != len(flat):
                parameters = [writer.op("Reshape", p, flat) for p in parameters]
            return writer.op(operator, x, *parameters, axis=self.axis)
        *others, (axis, size) = self._blocks(shape, scales.shape)
        for other, length in others:  # ONNX has blocks along one axis, so the rest are spread.
            block = writer.op("Div", writer.op("Range", 0, writer.size(x, other), 1), length)
            parameters = [writer.op("Gather", p, block, axis=other) for p in parameters]
        return writer.op(operator, x, *parameters, axis=axis, block_size=size)

    def _blocks(self, shape: Sequence[Any], scales: Sequence[Any]) -> list[tuple[int, int]]:
        """Each axis that is cut into blocks, and their length."""
        if len(scales) != len(shape) or len(self.block_shape) not in (0, len(shape)):
            raise ShapeError(f"blocks need a scale of the same rank as the input, {len(shape)}")
        blocks = []
        for axis, (size, count) in enumerate(zip(shape, scales, strict=True)):
            if self.block_shape and self.block_shape[axis] > 0:
                blocks += [(axis, self.block_shape[axis])] * (self.block_shape[axis] > 1)
            elif size != count:
                if not isinstance(size, int) or not isinstance(count, int) or size % count:
                    raise ShapeError(
                        f"axis {axis} of {size} does not fall into {count} equal blocks",
                        hint="set `block_shape`",
                    )
                blocks.append((axis, size // count))
        return blocks or [(0, 1)]


class IQuantizeLayer(_Quantizing):
    KIND = LayerType.QUANTIZE

    def _emit(self, writer: OnnxWriter, x: ir.Value, scale: ir.Value, zero: Any = None) -> Any:
        narrow = self._output_types.get(0, self.to_type).dtype
        return self._convert(writer, "QuantizeLinear", x, writer.like(scale, x), zero, narrow)


class IDequantizeLayer(_Quantizing):
    KIND = LayerType.DEQUANTIZE

    def _emit(self, writer: OnnxWriter, x: ir.Value, scale: ir.Value, zero: Any = None) -> Any:
        scale = writer.cast(scale, self._output_types.get(0, self.to_type).dtype)
        return self._convert(writer, "DequantizeLinear", x, scale, zero, writer.type_of(x).dtype)


class IDynamicQuantizeLayer(ILayer):
    """Gives the codes, and for each block the scale that takes its peak to the largest code.

    Input 1, if set, is the scale by which the scales are quantized in their turn.
    """

    KIND, MOST_INPUTS, OUTPUTS = LayerType.DYNAMIC_QUANTIZE, 2, 2
    axis = Setting(-1)
    block_size = Setting(-1)
    block_shape = Setting(lambda _: Dims(), Dims)
    to_type = Setting(convert=DataType)
    scale_type = Setting(convert=DataType)

    def _emit(self, writer: OnnxWriter, x: ir.Value, scale_of_scales: Any = None) -> Any:
        lengths = self._block_lengths(writer.type_of(x).rank)
        sizes = []  # Each axis becomes two: the number of blocks, and the length of one.
        for axis, length in enumerate(lengths):
            size = writer.op("Shape", x, start=axis, end=axis + 1)
            sizes += [[1], size] if length == -1 else [writer.op("Div", size, length), [length]]
        shape = writer.op("Concat", *sizes, axis=0)
        blocks = writer.op("Reshape", writer.cast(x, F32), shape, allowzero=1)
        within = [*range(1, len(sizes), 2)]
        peaks = writer.op("ReduceMax", writer.op("Abs", blocks), within)
        narrow = self.to_type.dtype
        largest = (ml_dtypes.iinfo if "INT" in self.to_type.name else ml_dtypes.finfo)(narrow).max
        ideal = writer.op("Div", peaks, np.float32(largest))
        stored, scales = self._rounded(writer, ideal, scale_of_scales)
        is_zero = writer.op("Equal", scales, np.float32(0))
        scaled = writer.op("Div", blocks, writer.op("Where", is_zero, np.float32(1), scales))
        whole = writer.op("Reshape", scaled, writer.op("Shape", x), allowzero=1)
        codes = writer.op("QuantizeLinear", whole, np.float32(1), np.zeros((), narrow))
        return [codes, writer.op("Squeeze", stored, within)]

    def _block_lengths(self, rank: int) -> list[int]:
        """The length of a block along each axis, where -1 stands for the whole axis."""
        lengths = [*self.block_shape]
        if not lengths and -rank <= self.axis < rank:
            lengths = [self.block_size if n == self.axis % rank else 1 for n in range(rank)]
        if len(lengths) != rank or any(n < 1 and n != -1 for n in lengths):
            raise ShapeError(f"blocks of {lengths} do not fit an input of rank {rank}")
        return lengths

    def _rounded(self, writer: OnnxWriter, ideal: ir.Value, scale: Any) -> tuple[Any, Any]:
        """The scales in their own type, and the float32 numbers that those stand for."""
        if scale is None:  # A cast to E8M0 rounds up, so no code overflows.
            stored = writer.cast(ideal, self.scale_type.dtype)
            return stored, writer.cast(stored, F32)
        scale = writer.scalar(scale, F32)
        stored = writer.cast(writer.op("Div", ideal, scale), self.scale_type.dtype)
        return stored, writer.op("Mul", writer.cast(stored, F32), scale)
