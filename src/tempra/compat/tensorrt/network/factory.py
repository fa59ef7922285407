"""A network's `add_` methods. Clients pass arguments by name, so the names are TensorRT's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tempra.compat.tensorrt.foundation.enums import DataType
from tempra.compat.tensorrt.network.layers import arithmetic, movement, plugins, reductions, windows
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

    def __getattr__(self, name: str) -> Any:
        if name.startswith("add_"):
            raise AttributeError(
                f"Tempra's networks have no {name}: express that part in ONNX, and parse it"
            )
        return object.__getattribute__(self, name)

    add_convolution_nd = add_convolution = _filtering(windows.IConvolutionLayer)
    add_deconvolution_nd = add_deconvolution = _filtering(windows.IDeconvolutionLayer)

    def add_pooling_nd(self, input: ITensor, type: int, window_size: Sequence[int]) -> Any:
        return self._add(windows.IPoolingLayer, [input], type=type, window_size_nd=window_size)

    add_pooling = add_pooling_nd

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

    def add_quantize(self, input: ITensor, scale: ITensor, output_type: int = DataType.INT8) -> Any:
        return self._add(arithmetic.IQuantizeLayer, [input, scale], to_type=output_type)

    def add_dequantize(
        self, input: ITensor, scale: ITensor, output_type: int = DataType.FLOAT
    ) -> Any:
        return self._add(arithmetic.IDequantizeLayer, [input, scale], to_type=output_type)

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

    add_normalization_v2 = add_normalization

    def add_topk(
        self, input: ITensor, op: int, k: int, axes: int, indices_type: int = DataType.INT32
    ) -> Any:
        kind = reductions.ITopKLayer
        return self._add(kind, [input], op=op, k=k, axes=axes, indices_type=indices_type)

    def add_constant(self, shape: Sequence[int], weights: Any) -> Any:
        return self._add(movement.IConstantLayer, [], shape=shape, weights=weights)

    def add_shape(self, input: ITensor) -> Any:
        return self._add(movement.IShapeLayer, [input])

    def add_shuffle(self, input: ITensor) -> Any:
        return self._add(movement.IShuffleLayer, [input])

    def add_concatenation(self, inputs: Sequence[ITensor]) -> Any:
        return self._add(movement.IConcatenationLayer, inputs)

    def add_gather(self, input: ITensor, indices: ITensor, axis: int) -> Any:
        return self._add(movement.IGatherLayer, [input, indices], axis=axis)

    def add_gather_v2(self, input: ITensor, indices: ITensor, mode: int) -> Any:
        return self._add(movement.IGatherLayer, [input, indices], mode=mode)

    def add_slice(
        self, input: ITensor, start: Sequence[int], shape: Sequence[int], stride: Sequence[int]
    ) -> Any:
        return self._add(movement.ISliceLayer, [input], start=start, shape=shape, stride=stride)

    def add_resize(self, input: ITensor) -> Any:
        return self._add(movement.IResizeLayer, [input])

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
