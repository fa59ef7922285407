"""Layers that combine the elements along some axes."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from tempra.compat.tensorrt.drafts import Draft
from tempra.compat.tensorrt.enums import (
    DataType,
    LayerType,
    MatrixOperation,
    ReduceOperation,
    TopKOperation,
)
from tempra.compat.tensorrt.layers.base import ILayer, Setting, axes_in, channel_axis, only_axis_in
from tempra.compat.tensorrt.values import F32, I64

REDUCTIONS = {x: f"Reduce{x.name.title()}".replace("Avg", "Mean") for x in ReduceOperation}


class IMatrixMultiplyLayer(ILayer):
    KIND = LayerType.MATRIX_MULTIPLY
    op0 = Setting(convert=MatrixOperation)
    op1 = Setting(convert=MatrixOperation)

    def _emit(self, draft: Draft, *operands: ir.Value) -> Any:
        matrices, added = [], list[int]()
        for x, op, axis in zip(draft.alike(*operands), (self.op0, self.op1), (-2, -1), strict=True):
            if op == MatrixOperation.VECTOR:
                x, added = draft.op("Unsqueeze", x, [axis]), [*added, axis]
            elif op == MatrixOperation.TRANSPOSE:
                order = list(range(draft.type_of(x).rank))
                x = draft.op("Transpose", x, perm=order[:-2] + order[:-3:-1])
            matrices.append(x)
        product = draft.op("MatMul", *matrices)
        return draft.op("Squeeze", product, added) if added else product


class IReduceLayer(ILayer):
    KIND = LayerType.REDUCE
    op = Setting(convert=ReduceOperation)
    axes = Setting()
    keep_dims = Setting()

    def _emit(self, draft: Draft, x: ir.Value) -> Any:
        attributes = {"keepdims": int(self.keep_dims), "noop_with_empty_axes": 1}
        return draft.op(REDUCTIONS[self.op], x, axes_in(self.axes), **attributes)


class ISoftMaxLayer(ILayer):
    KIND = LayerType.SOFTMAX
    axes = Setting(lambda layer: 1 << channel_axis(layer))

    def _emit(self, draft: Draft, x: ir.Value) -> Any:
        return draft.op("Softmax", x, axis=only_axis_in(self.axes))


class INormalizationLayer(ILayer):
    """With groups, the scale and the bias have a value for each group, or for each channel."""

    KIND = LayerType.NORMALIZATION
    axes = Setting()
    epsilon = Setting(1e-5, float)
    num_groups = Setting(1)
    compute_precision = Setting(DataType.FLOAT, DataType)  # a floor, and it is always FLOAT

    def _emit(self, draft: Draft, x: ir.Value, scale: ir.Value, bias: ir.Value) -> Any:
        wide, groups = draft.cast(x, F32), self.num_groups
        factors = [draft.cast(scale, F32), draft.cast(bias, F32)]
        if groups == 1:
            result = self._standardized(draft, wide, axes_in(self.axes))
        else:
            result = self._standardized(draft, draft.op("Reshape", wide, [0, groups, -1]), [2])
            if draft.type_of(scale).size == groups:
                by_group = (draft.op("Reshape", factor, [groups, 1]) for factor in factors)
                result, factors = _scaled(draft, result, *by_group), []
            result = draft.op("Reshape", result, draft.op("Shape", x))
        return draft.like(_scaled(draft, result, *factors) if factors else result, x)

    def _standardized(self, draft: Draft, x: ir.Value, axes: list[int]) -> Any:
        centred = draft.op("Sub", x, draft.op("ReduceMean", x, axes))
        variance = draft.op("ReduceMean", draft.op("Mul", centred, centred), axes)
        deviation = draft.op("Sqrt", draft.op("Add", variance, draft.constant(self.epsilon, x)))
        return draft.op("Div", centred, deviation)


class ITopKLayer(ILayer):
    """Input 1, if set, takes the place of `k`."""

    KIND, MOST_INPUTS, OUTPUTS = LayerType.TOPK, 2, 2
    op = Setting(convert=TopKOperation)
    k = Setting()
    axes = Setting()
    indices_type = Setting(convert=DataType)

    def _emit(self, draft: Draft, x: ir.Value, k: Any = None) -> Any:
        count = draft.op("Reshape", draft.cast(k, I64), [1]) if k else [self.k]
        attributes = {"axis": only_axis_in(self.axes), "largest": int(self.op == TopKOperation.MAX)}
        values, indices = draft.op("TopK", x, count, outputs=2, **attributes)
        return [values, draft.cast(indices, self.indices_type.dtype)]


def _scaled(draft: Draft, x: ir.Value, scale: ir.Value, bias: ir.Value) -> Any:
    return draft.op("Add", draft.op("Mul", x, scale), bias)
