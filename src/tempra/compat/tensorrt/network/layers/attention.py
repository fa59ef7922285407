"""The layers of transformers: attention, rotary embedding and the update of a key-value cache."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from tempra.compat.tensorrt.foundation.enums import (
    AttentionNormalizationOp,
    DataType,
    KVCacheMode,
    LayerType,
)
from tempra.compat.tensorrt.foundation.values import BOOL, I64
from tempra.compat.tensorrt.network.layers.base import ILayer, Setting
from tempra.compat.tensorrt.network.onnx_writer import OnnxWriter
from tempra.errors import InputError


def _optional_input(index: int) -> property:
    return property(
        lambda self: self.get_input(index), lambda self, tensor: self.set_input(index, tensor)
    )


class IAttention(ILayer):
    """softmax(query @ key.T + mask) @ value. As in TensorRT, the scores are not scaled.

    TensorRT adds an input layer and an output layer for it, and here it is one layer.
    """

    KIND, MOST_INPUTS = LayerType.ATTENTION_OUTPUT, 5
    norm_op = Setting(convert=AttentionNormalizationOp)
    causal = Setting(False)
    decomposable = Setting(False)  # Tempra has a fused kernel for any shape.
    normalization_quantize_to_type = Setting(DataType.FP8, DataType)
    mask, normalization_quantize_scale = _optional_input(3), _optional_input(4)
    attention = property(lambda self: self)

    def _emit(
        self, writer: OnnxWriter, q: Any, k: Any, v: Any, mask: Any = None, scale: Any = None
    ) -> Any:
        q, k, v = writer.alike(q, k, v)
        is_choice = mask is not None and writer.type_of(mask).dtype == BOOL
        is_softmax = self.norm_op == AttentionNormalizationOp.SOFTMAX
        if not is_softmax and (is_choice or self.causal):
            raise InputError("a boolean or a causal mask needs AttentionNormalizationOp.SOFTMAX")
        if mask is not None:  # ONNX would pad a last axis of 1, where TensorRT broadcasts it.
            keys = writer.op("Shape", k, start=2, end=3)
            mask = writer.op("Expand", mask if is_choice else writer.like(mask, q), keys)
        settings: dict[str, Any] = {"scale": 1.0, "is_causal": int(self.causal)}
        if is_softmax and scale is None:
            return writer.op("Attention", q, k, v, mask, **settings)
        settings["qk_matmul_output_mode"] = 3 if is_softmax else 2  # After the softmax, or before.
        *_, weights = writer.op("Attention", q, k, v, mask, outputs=4, **settings)
        if scale is not None:
            scale = writer.scalar(scale, writer.type_of(q).dtype)
            zero = np.zeros((), self.normalization_quantize_to_type.dtype)
            codes = writer.op("QuantizeLinear", weights, scale, zero)
            weights = writer.op("DequantizeLinear", codes, scale, zero)
        heads = writer.size(q, 1)  # Consecutive heads of the query share one of the value's.
        sharers = writer.op("Div", heads, writer.size(v, 1))
        shared = writer.op("Div", writer.op("Range", 0, heads, 1), sharers)
        return writer.op("MatMul", weights, writer.op("Gather", v, shared, axis=1))


class IRotaryEmbeddingLayer(ILayer):
    """Input 3, if set, gives each token's row in the tables of cosines and sines."""

    KIND, MOST_INPUTS = LayerType.ROTARY_EMBEDDING, 4
    interleaved = Setting(convert=bool)
    rotary_embedding_dim = Setting(convert=int)

    def _emit(self, writer: OnnxWriter, x: Any, cos: Any, sin: Any, positions: Any = None) -> Any:
        return writer.op(
            "RotaryEmbedding",
            *(x, writer.like(cos, x), writer.like(sin, x)),
            positions and writer.cast(positions, I64),
            interleaved=int(self.interleaved),
            rotary_embedding_dim=self.rotary_embedding_dim,
        )


class IKVCacheUpdateLayer(ILayer):
    KIND = LayerType.KV_CACHE_UPDATE
    cache_mode = Setting(convert=KVCacheMode)

    def _emit(self, writer: OnnxWriter, cache: ir.Value, update: ir.Value, starts: ir.Value) -> Any:
        update, starts = writer.like(update, cache), writer.cast(starts, I64)
        return writer.op("TensorScatter", cache, update, starts, axis=2)
