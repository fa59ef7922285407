"""A network's `add_` methods. Clients pass arguments by name, so the names are TensorRT's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tempra.compat.tensorrt.foundation.enums import DataType
from tempra.compat.tensorrt.foundation.unsupported import NO_EXPERTS, ONE_DEVICE, Unsupported
from tempra.compat.tensorrt.network.layers import (
    arithmetic,
    attention,
    conditionals,
    constants,
    indexing,
    loops,
    movement,
    plugins,
    quantization,
    reductions,
    sampling,
    windows,
)
from tempra.compat.tensorrt.network.tensors import ITensor


def _filtering(kind: type) -> Callable[..., Any]:
    def add(
        self: LayerFactory,
        input: ITensor,
        num_output_maps: int,
        kernel_shape: Sequence[int],
        kernel: Any,
        bias: Any = None,
    ) -> Any:
        sizes = {"num_output_maps": num_output_maps, "kernel_size_nd": kernel_shape}
        return self._add(kind, [input], kernel=kernel, bias=bias, **sizes)

    return add


class LayerFactory:
    _add: Callable[..., Any]

    add_moe, add_dist_collective = Unsupported(NO_EXPERTS), Unsupported(ONE_DEVICE)

    # Windows

    add_convolution_nd = add_convolution = _filtering(windows.IConvolutionLayer)
    add_deconvolution_nd = add_deconvolution = _filtering(windows.IDeconvolutionLayer)

    def add_pooling_nd(self, input: ITensor, type: int, window_size: Sequence[int]) -> Any:
        return self._add(windows.IPoolingLayer, [input], type=type, window_size_nd=window_size)

    add_pooling = add_pooling_nd

    # Arithmetic

    def add_activation(self, input: ITensor, type: int) -> Any:
        return self._add(arithmetic.IActivationLayer, [input], type=type)

    def add_scale_nd(
        self,
        input: ITensor,
        mode: int,
        shift: Any = None,
        scale: Any = None,
        power: Any = None,
        channel_axis: int = 1,
    ) -> Any:
        weights = {"shift": shift, "scale": scale, "power": power}
        kind = arithmetic.IScaleLayer
        return self._add(kind, [input], mode=mode, channel_axis=channel_axis, **weights)

    add_scale = add_scale_nd

    def add_elementwise(self, input1: ITensor, input2: ITensor, op: int) -> Any:
        return self._add(arithmetic.IElementWiseLayer, [input1, input2], op=op)

    def add_unary(self, input: ITensor, op: int) -> Any:
        return self._add(arithmetic.IUnaryLayer, [input], op=op)

    def add_select(self, condition: ITensor, then_input: ITensor, else_input: ITensor) -> Any:
        return self._add(arithmetic.ISelectLayer, [condition, then_input, else_input])

    def add_cast(self, input: ITensor, to_type: int) -> Any:
        return self._add(arithmetic.ICastLayer, [input], to_type=to_type)

    def add_identity(self, input: ITensor) -> Any:
        return self._add(arithmetic.IIdentityLayer, [input])

    def add_parametric_relu(self, input: ITensor, slopes: ITensor) -> Any:
        return self._add(arithmetic.IParametricReLULayer, [input, slopes])

    # Quantization

    def add_quantize(self, input: ITensor, scale: ITensor, output_type: int = DataType.INT8) -> Any:
        return self._add(quantization.IQuantizeLayer, [input, scale], to_type=output_type)

    def add_dequantize(
        self, input: ITensor, scale: ITensor, output_type: int = DataType.FLOAT
    ) -> Any:
        return self._add(quantization.IDequantizeLayer, [input, scale], to_type=output_type)

    def add_dynamic_quantize(
        self, input: ITensor, axis: int, block_size: int, output_type: int, scale_type: int
    ) -> Any:
        layer = self.add_dynamic_quantize_v2(input, (), output_type, scale_type)
        layer.axis, layer.block_size = axis, block_size
        return layer

    def add_dynamic_quantize_v2(
        self, input: ITensor, block_shape: Sequence[int], output_type: int, scale_type: int
    ) -> Any:
        settings = {"block_shape": block_shape, "to_type": output_type, "scale_type": scale_type}
        return self._add(quantization.IDynamicQuantizeLayer, [input], **settings)

    # Reductions

    def add_einsum(self, inputs: Sequence[ITensor], equation: str) -> Any:
        return self._add(reductions.IEinsumLayer, inputs, equation=equation)

    def add_cumulative(
        self, input: ITensor, axis: ITensor, op: int, exclusive: bool, reverse: bool
    ) -> Any:
        settings = {"op": op, "exclusive": exclusive, "reverse": reverse}
        return self._add(reductions.ICumulativeLayer, [input, axis], **settings)

    def add_ragged_softmax(self, input: ITensor, bounds: ITensor) -> Any:
        return self._add(reductions.IRaggedSoftMaxLayer, [input, bounds])

    def add_lrn(self, input: ITensor, window: int, alpha: float, beta: float, k: float) -> Any:
        settings = {"window_size": window, "alpha": alpha, "beta": beta, "k": k}
        return self._add(reductions.ILRNLayer, [input], **settings)

    def add_matrix_multiply(self, input0: ITensor, op0: int, input1: ITensor, op1: int) -> Any:
        return self._add(reductions.IMatrixMultiplyLayer, [input0, input1], op0=op0, op1=op1)

    def add_reduce(self, input: ITensor, op: int, axes: int, keep_dims: bool) -> Any:
        return self._add(reductions.IReduceLayer, [input], op=op, axes=axes, keep_dims=keep_dims)

    def add_softmax(self, input: ITensor) -> Any:
        return self._add(reductions.ISoftMaxLayer, [input])

    def add_normalization(
        self,
        input: ITensor,
        scale: ITensor,
        bias: ITensor,
        axesMask: int,  # noqa: N803
    ) -> Any:
        return self._add(reductions.INormalizationLayer, [input, scale, bias], axes=axesMask)

    def add_normalization_v2(self, *arguments: Any, **keywords: Any) -> Any:
        (layer := self.add_normalization(*arguments, **keywords)).is_v2 = True
        return layer

    def add_topk(
        self, input: ITensor, op: int, k: int, axes: int, indices_type: int = DataType.INT32
    ) -> Any:
        kind = reductions.ITopKLayer
        return self._add(kind, [input], op=op, k=k, axes=axes, indices_type=indices_type)

    # Attention

    def add_attention(
        self, query: ITensor, key: ITensor, value: ITensor, norm_op: int, causal: bool
    ) -> Any:
        return self._add(attention.IAttention, [query, key, value], norm_op=norm_op, causal=causal)

    def add_rotary_embedding(
        self,
        input: ITensor,
        cos_cache: ITensor,
        sin_cache: ITensor,
        interleaved: bool,
        rotary_embedding_dim: int,
    ) -> Any:
        settings = {"interleaved": interleaved, "rotary_embedding_dim": rotary_embedding_dim}
        return self._add(attention.IRotaryEmbeddingLayer, [input, cos_cache, sin_cache], **settings)

    def add_kv_cache_update(
        self, cache: ITensor, update: ITensor, write_indices: ITensor, cache_mode: int
    ) -> Any:
        inputs = [cache, update, write_indices]
        return self._add(attention.IKVCacheUpdateLayer, inputs, cache_mode=cache_mode)

    # Constants

    def add_constant(self, shape: Sequence[int], weights: Any) -> Any:
        return self._add(constants.IConstantLayer, [], shape=shape, weights=weights)

    def add_shape(self, input: ITensor) -> Any:
        return self._add(constants.IShapeLayer, [input])

    def add_fill(self, shape: Sequence[int], op: int, output_type: int | None = None) -> Any:
        return self._add(constants.IFillLayer, [], shape=shape, operation=op, to_type=output_type)

    # Movement

    def add_shuffle(self, input: ITensor) -> Any:
        return self._add(movement.IShuffleLayer, [input])

    def add_concatenation(self, inputs: Sequence[ITensor]) -> Any:
        return self._add(movement.IConcatenationLayer, inputs)

    def add_slice(
        self, input: ITensor, start: Sequence[int], shape: Sequence[int], stride: Sequence[int]
    ) -> Any:
        return self._add(movement.ISliceLayer, [input], start=start, shape=shape, stride=stride)

    def add_padding_nd(
        self, input: ITensor, pre_padding: Sequence[int], post_padding: Sequence[int]
    ) -> Any:
        paddings = {"pre_padding_nd": pre_padding, "post_padding_nd": post_padding}
        return self._add(movement.IPaddingLayer, [input], **paddings)

    add_padding = add_padding_nd

    def add_squeeze(self, input: ITensor, axes: ITensor) -> Any:
        return self._add(movement.ISqueezeLayer, [input, axes])

    def add_unsqueeze(self, input: ITensor, axes: ITensor) -> Any:
        return self._add(movement.IUnsqueezeLayer, [input, axes])

    # Indexing

    def add_gather(self, input: ITensor, indices: ITensor, axis: int) -> Any:
        return self._add(indexing.IGatherLayer, [input, indices], axis=axis)

    def add_gather_v2(self, input: ITensor, indices: ITensor, mode: int) -> Any:
        return self._add(indexing.IGatherLayer, [input, indices], mode=mode)

    def add_scatter(self, data: ITensor, indices: ITensor, updates: ITensor, mode: int) -> Any:
        return self._add(indexing.IScatterLayer, [data, indices, updates], mode=mode)

    def add_one_hot(self, indices: ITensor, values: ITensor, depth: ITensor, axis: int) -> Any:
        return self._add(indexing.IOneHotLayer, [indices, values, depth], axis=axis)

    def add_reverse_sequence(self, input: ITensor, sequence_lens: ITensor) -> Any:
        return self._add(indexing.IReverseSequenceLayer, [input, sequence_lens])

    def add_non_zero(self, input: ITensor, indices_type: int = DataType.INT32) -> Any:
        return self._add(indexing.INonZeroLayer, [input], indices_type=indices_type)

    def add_nms(
        self,
        boxes: ITensor,
        scores: ITensor,
        max_output_boxes_per_class: ITensor,
        indices_type: int = DataType.INT32,
    ) -> Any:
        inputs = [boxes, scores, max_output_boxes_per_class]
        return self._add(indexing.INMSLayer, inputs, indices_type=indices_type)

    # Sampling

    def add_resize(self, input: ITensor) -> Any:
        return self._add(sampling.IResizeLayer, [input])

    def add_grid_sample(self, input: ITensor, grid: ITensor) -> Any:
        return self._add(sampling.IGridSampleLayer, [input, grid])

    # Control flow

    def add_loop(self: Any) -> loops.ILoop:
        return loops.ILoop(self)

    def add_if_conditional(self: Any) -> conditionals.IIfConditional:
        return conditionals.IIfConditional(self)

    def add_assertion(self, condition: ITensor, message: str) -> Any:
        return self._add(conditionals.IAssertionLayer, [condition], message=message)

    # Plugins

    def add_plugin_v2(self, inputs: Sequence[ITensor], plugin: Any) -> Any:
        return self._add(plugins.IPluginV2Layer, inputs, plugin=plugin)

    def add_plugin_v3(
        self, inputs: Sequence[ITensor], shape_inputs: Sequence[ITensor], plugin: Any
    ) -> Any:
        kind, count = plugins.IPluginV3Layer, len(shape_inputs)
        return self._add(kind, [*inputs, *shape_inputs], plugin=plugin, _shape_inputs=count)

    def add_plugin(self, tuple: Any, aot: bool | None = None) -> Any:
        """Takes what an operator of `tensorrt.plugin.op` gives."""
        return self.add_plugin_v3(*tuple)
