"""Layers that slide a window: convolution, deconvolution and pooling."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from tempra.compat.tensorrt.foundation.enums import LayerType, PaddingMode, PoolingType, WeightsRole
from tempra.compat.tensorrt.foundation.values import Dims, Weights
from tempra.compat.tensorrt.network.layers.base import ILayer, Setting
from tempra.compat.tensorrt.network.onnx_writer import OnnxWriter
from tempra.errors import InputError

POOLINGS = {"MaxPool": PoolingType.MAX, "AveragePool": PoolingType.AVERAGE}


def _on_each_axis(size: int) -> Setting:
    return Setting(lambda layer: Dims([size] * len(layer._window)), Dims)


class _Windowed(ILayer):
    stride_nd = stride = _on_each_axis(1)
    pre_padding = _on_each_axis(0)
    post_padding = _on_each_axis(0)
    padding_mode = Setting(PaddingMode.EXPLICIT_ROUND_DOWN, PaddingMode)
    _window: Any

    @property
    def padding_nd(self) -> Any:
        return self.pre_padding

    @padding_nd.setter
    def padding_nd(self, sizes: Any) -> None:
        self.pre_padding = self.post_padding = sizes

    padding = padding_nd

    def _geometry(self) -> dict[str, Any]:
        attributes = {"kernel_shape": [*self._window], "strides": [*self.stride_nd]}
        if self.padding_mode in (PaddingMode.SAME_UPPER, PaddingMode.SAME_LOWER):
            return attributes | {"auto_pad": self.padding_mode.name}
        return attributes | {"pads": [*self.pre_padding, *self.post_padding]}


class _Filtering(_Windowed):
    """Inputs 1 and 2, if set, take the places of `kernel` and `bias`."""

    MOST_INPUTS = 3
    OPERATOR = ""
    kernel_size_nd = kernel_size = _window = Setting(convert=Dims)
    num_output_maps = Setting()
    num_groups = Setting(1)
    dilation_nd = dilation = _on_each_axis(1)
    kernel = Setting(convert=Weights.of)
    bias = Setting(convert=Weights.of)

    def _emit(self, writer: OnnxWriter, x: ir.Value, kernel: Any = None, bias: Any = None) -> Any:
        if self.padding_mode == PaddingMode.EXPLICIT_ROUND_UP:
            raise InputError("only pooling can have EXPLICIT_ROUND_UP", hint="use `post_padding`")
        maps, groups = self.num_output_maps, self.num_groups
        if groups < 1 or maps % groups:
            raise InputError(f"its {maps} output maps do not form {groups} equal groups")
        channels = (maps, -1) if self.OPERATOR == "Conv" else (-1, maps // groups)
        kernel = kernel or writer.weight(
            WeightsRole.KERNEL, self.kernel, (*channels, *self._window)
        )
        if bias is None and self.bias:
            bias = writer.weight(WeightsRole.BIAS, self.bias, (maps,))
        operands = [writer.like(kernel, x), *([writer.like(bias, x)] if bias else [])]
        spread = {"group": groups, "dilations": [*self.dilation_nd]}
        return writer.op(self.OPERATOR, x, *operands, **spread, **self._geometry())


class IConvolutionLayer(_Filtering):
    KIND, OPERATOR = LayerType.CONVOLUTION, "Conv"


class IDeconvolutionLayer(_Filtering):
    KIND, OPERATOR = LayerType.DECONVOLUTION, "ConvTranspose"


class IPoolingLayer(_Windowed):
    KIND = LayerType.POOLING
    type = Setting(convert=PoolingType)
    window_size_nd = window_size = _window = Setting(convert=Dims)
    blend_factor = Setting(0.0)
    average_count_excludes_padding = Setting(True)

    def _emit(self, writer: OnnxWriter, x: ir.Value) -> Any:
        geometry = self._geometry()
        geometry["ceil_mode"] = int(self.padding_mode == PaddingMode.EXPLICIT_ROUND_UP)
        if self.type == PoolingType.MAX:
            return writer.op("MaxPool", x, **geometry)
        counts_padding = int(not self.average_count_excludes_padding)
        mean = writer.op("AveragePool", x, count_include_pad=counts_padding, **geometry)
        if self.type == PoolingType.AVERAGE:
            return mean
        shares = {
            mean: self.blend_factor,
            writer.op("MaxPool", x, **geometry): 1 - self.blend_factor,
        }
        parts = (
            writer.op("Mul", part, writer.constant(share, x)) for part, share in shares.items()
        )
        return writer.op("Add", *parts)
