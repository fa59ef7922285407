"""Layers that read no data: constants, shapes and filled tensors."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from tempra.compat.tensorrt.foundation.enums import (
    DataType,
    FillOperation,
    LayerType,
    WeightsRole,
)
from tempra.compat.tensorrt.foundation.values import F32, I64, Dims, Weights
from tempra.compat.tensorrt.network.layers.base import ILayer, Setting
from tempra.compat.tensorrt.network.onnx_writer import OnnxWriter
from tempra.errors import ShapeError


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


class IFillLayer(ILayer):
    """Inputs 0 to 2, if set, take the places of `shape`, `alpha` and `beta`.

    `alpha` and `beta` are the start and the steps, the bounds, or the mean and the deviation.
    """

    KIND, MOST_INPUTS, TYPED_BY_OUTPUT = LayerType.FILL, 3, True
    shape = Setting(convert=Dims)
    operation = Setting(convert=FillOperation)
    alpha = Setting(0.0)
    beta = Setting(1.0)
    to_type = Setting()

    def is_alpha_beta_int64(self) -> bool:
        return isinstance(self.alpha, int) and isinstance(self.beta, int)

    def _emit(
        self, writer: OnnxWriter, shape: Any = None, alpha: Any = None, beta: Any = None
    ) -> Any:
        chosen = self._output_types.get(0, self.to_type)
        dtype = DataType(chosen).dtype if chosen is not None else F32
        dtype = writer.type_of(alpha).dtype if alpha and chosen is None else dtype
        wide = I64 if dtype.kind == "i" else F32
        shape = writer.cast(writer.op("Reshape", shape or self.shape, [-1]), I64)
        alpha = writer.scalar(alpha, wide) if alpha else writer.constant(wide.type(self.alpha))
        beta = writer.cast(beta, wide) if beta else writer.constant(wide.type(self.beta))
        if self.operation == FillOperation.LINSPACE:
            return writer.cast(_evenly_spaced(writer, shape, alpha, beta), dtype)
        zeros = writer.op("ConstantOfShape", shape)
        if self.operation == FillOperation.RANDOM_UNIFORM:
            drawn, spread = writer.op("RandomUniformLike", zeros), writer.op("Sub", beta, alpha)
        else:
            drawn, spread = writer.op("RandomNormalLike", zeros), beta
        return writer.cast(writer.op("Add", writer.op("Mul", drawn, spread), alpha), dtype)


def _evenly_spaced(writer: OnnxWriter, shape: ir.Value, start: ir.Value, steps: ir.Value) -> Any:
    """The start, plus each index times the step of its axis."""
    rank, result = writer.type_of(shape).size, start
    if not isinstance(rank, int) or (rank and writer.type_of(steps).size != rank):
        raise ShapeError(f"LINSPACE needs {rank} steps, one for each axis", hint="set input 2")
    for axis in range(rank):
        places = writer.like(writer.positions(writer.op("Gather", shape, axis), axis, rank), start)
        step = writer.op("Gather", writer.op("Reshape", steps, [-1]), axis)
        result = writer.op("Add", result, writer.op("Mul", places, step))
    return result
