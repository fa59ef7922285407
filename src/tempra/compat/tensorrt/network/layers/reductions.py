"""Layers that combine the elements along some axes."""

from __future__ import annotations

import math
from typing import Any

import onnx_ir as ir

from tempra.compat.tensorrt.foundation.enums import (
    CumulativeOperation,
    DataType,
    LayerType,
    MatrixOperation,
    ReduceOperation,
    TopKOperation,
)
from tempra.compat.tensorrt.foundation.values import F32, I64
from tempra.compat.tensorrt.network.layers.base import (
    ILayer,
    Setting,
    axes_in,
    channel_axis,
    only_axis_in,
)
from tempra.compat.tensorrt.network.onnx_writer import OnnxWriter
from tempra.errors import InputError

REDUCTIONS = {x: f"Reduce{x.name.title()}".replace("Avg", "Mean") for x in ReduceOperation}
del REDUCTIONS[ReduceOperation.NONE]


class IMatrixMultiplyLayer(ILayer):
    KIND = LayerType.MATRIX_MULTIPLY
    op0 = Setting(convert=MatrixOperation)
    op1 = Setting(convert=MatrixOperation)

    def _emit(self, writer: OnnxWriter, *operands: ir.Value) -> Any:
        matrices, added = [], list[int]()
        for x, op, axis in zip(
            writer.alike(*operands), (self.op0, self.op1), (-2, -1), strict=True
        ):
            if op == MatrixOperation.VECTOR:
                x, added = writer.op("Unsqueeze", x, [axis]), [*added, axis]
            elif op == MatrixOperation.TRANSPOSE:
                order = list(range(writer.type_of(x).rank))
                x = writer.op("Transpose", x, perm=order[:-2] + order[:-3:-1])
            matrices.append(x)
        product = writer.op("MatMul", *matrices)
        return writer.op("Squeeze", product, added) if added else product


class IEinsumLayer(ILayer):
    KIND = LayerType.EINSUM
    equation = Setting()

    def _emit(self, writer: OnnxWriter, *operands: ir.Value) -> Any:
        return writer.op("Einsum", *writer.alike(*operands), equation=self.equation)


class ICumulativeLayer(ILayer):
    KIND = LayerType.CUMULATIVE
    op = Setting(convert=CumulativeOperation)
    exclusive = Setting(convert=bool)
    reverse = Setting(convert=bool)

    def _emit(self, writer: OnnxWriter, x: ir.Value, axis: ir.Value) -> Any:
        way = {"exclusive": int(self.exclusive), "reverse": int(self.reverse)}
        return writer.op("CumSum", x, writer.scalar(axis), **way)


class IReduceLayer(ILayer):
    KIND = LayerType.REDUCE
    op = Setting(convert=ReduceOperation)
    axes = Setting()
    keep_dims = Setting()

    def _emit(self, writer: OnnxWriter, x: ir.Value) -> Any:
        if self.op not in REDUCTIONS:
            raise InputError(f"{self.op} is only for collectives")
        attributes = {"keepdims": int(self.keep_dims), "noop_with_empty_axes": 1}
        return writer.op(REDUCTIONS[self.op], x, axes_in(self.axes), **attributes)


class ISoftMaxLayer(ILayer):
    KIND = LayerType.SOFTMAX
    axes = Setting(lambda layer: 1 << channel_axis(layer))

    def _emit(self, writer: OnnxWriter, x: ir.Value) -> Any:
        return writer.op("Softmax", x, axis=only_axis_in(self.axes))


class IRaggedSoftMaxLayer(ILayer):
    """A softmax over the first `bounds` elements of each row. The others become 0."""

    KIND = LayerType.RAGGED_SOFTMAX

    def _emit(self, writer: OnnxWriter, x: ir.Value, bounds: ir.Value) -> Any:
        places = writer.op("Range", 0, writer.size(x, -1), 1)
        counts = writer.op("Less", places, writer.cast(bounds, I64))
        masked = writer.op("Where", counts, x, writer.constant(-math.inf, x))
        return writer.op("Where", counts, writer.op("Softmax", masked), writer.constant(0, x))


class ILRNLayer(ILayer):
    KIND = LayerType.LRN
    window_size = Setting(convert=int)
    alpha = Setting(convert=float)
    beta = Setting(convert=float)
    k = Setting(convert=float)

    def _emit(self, writer: OnnxWriter, x: ir.Value) -> Any:
        factors = {"alpha": self.alpha, "beta": self.beta, "bias": self.k}
        return writer.op("LRN", x, size=self.window_size, **factors)


class INormalizationLayer(ILayer):
    """With groups, the scale and the bias have a value for each group, or for each channel."""

    KIND = LayerType.NORMALIZATION
    axes = Setting()
    epsilon = Setting(1e-5, float)
    num_groups = Setting(1)
    is_v2 = Setting(False)
    compute_precision = Setting(DataType.FLOAT, DataType)  # A minimum: Tempra always uses FLOAT.

    def _emit(self, writer: OnnxWriter, x: ir.Value, scale: ir.Value, bias: ir.Value) -> Any:
        wide, groups = writer.cast(x, F32), self.num_groups
        factors = [writer.cast(scale, F32), writer.cast(bias, F32)]
        if groups == 1:
            result = self._standardized(writer, wide, axes_in(self.axes))
        else:
            result = self._standardized(writer, writer.op("Reshape", wide, [0, groups, -1]), [2])
            if writer.type_of(scale).size == groups:
                by_group = (writer.op("Reshape", factor, [groups, 1]) for factor in factors)
                result, factors = _scaled(writer, result, *by_group), []
            result = writer.op("Reshape", result, writer.op("Shape", x))
        return writer.like(_scaled(writer, result, *factors) if factors else result, x)

    def _standardized(self, writer: OnnxWriter, x: ir.Value, axes: list[int]) -> Any:
        centred = writer.op("Sub", x, writer.op("ReduceMean", x, axes))
        variance = writer.op("ReduceMean", writer.op("Mul", centred, centred), axes)
        deviation = writer.op("Sqrt", writer.op("Add", variance, writer.constant(self.epsilon, x)))
        return writer.op("Div", centred, deviation)


class ITopKLayer(ILayer):
    """Input 1, if set, takes the place of `k`."""

    KIND, MOST_INPUTS, OUTPUTS = LayerType.TOPK, 2, 2
    op = Setting(convert=TopKOperation)
    k = Setting()
    axes = Setting()
    indices_type = Setting(convert=DataType)

    def _emit(self, writer: OnnxWriter, x: ir.Value, k: Any = None) -> Any:
        count = writer.op("Reshape", writer.cast(k, I64), [1]) if k else [self.k]
        attributes = {"axis": only_axis_in(self.axes), "largest": int(self.op == TopKOperation.MAX)}
        values, indices = writer.op("TopK", x, count, outputs=2, **attributes)
        return [values, writer.cast(indices, self.indices_type.dtype)]


def _scaled(writer: OnnxWriter, x: ir.Value, scale: ir.Value, bias: ir.Value) -> Any:
    return writer.op("Add", writer.op("Mul", x, scale), bias)
