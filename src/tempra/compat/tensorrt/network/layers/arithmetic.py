"""Layers that compute each element from the same element of their inputs."""

from __future__ import annotations

import math
from typing import Any

import onnx_ir as ir

from tempra.compat.tensorrt.foundation.enums import (
    ActivationType,
    DataType,
    ElementWiseOperation,
    LayerType,
    ScaleMode,
    UnaryOperation,
    WeightsRole,
)
from tempra.compat.tensorrt.foundation.values import Dims, Weights
from tempra.compat.tensorrt.network.layers.base import ILayer, Setting
from tempra.compat.tensorrt.network.onnx_writer import OnnxWriter
from tempra.tools.facades.inference import is_float


def _operators(members: Any, **irregular: str) -> dict[Any, str]:
    """The ONNX operator of each member, which is mostly its name in another case."""
    return {x: irregular.get(x.name, x.name.title().replace("_", "")) for x in members}


ACTIVATIONS = _operators(ActivationType, GELU_ERF="Gelu", GELU_TANH="Gelu")
BINARIES = _operators(ElementWiseOperation, SUM="Add", PROD="Mul")
UNARIES = _operators(UnaryOperation, RECIP="Reciprocal", ISINF="IsInf", ISNAN="IsNaN")


def _usual_parameters(layer: IActivationLayer) -> tuple[float, float]:
    """The alpha and the beta of a client that sets none, as torch2trt does for a softplus."""
    return {
        "LEAKY_RELU": (0.01, 0.0),
        "SELU": (1.6732632423543772, 1.0507009873554805),
        "CLIP": (-math.inf, math.inf),
        "HARD_SIGMOID": (0.2, 0.5),
    }.get(layer.type.name, (1.0, 1.0))


class IActivationLayer(ILayer):
    KIND = LayerType.ACTIVATION
    type = Setting(convert=ActivationType)
    alpha = Setting(lambda layer: _usual_parameters(layer)[0], float)
    beta = Setting(lambda layer: _usual_parameters(layer)[1], float)

    def _emit(self, writer: OnnxWriter, x: ir.Value) -> Any:
        operator, alpha, beta = ACTIVATIONS[self.type], self.alpha, self.beta
        if operator == "Clip":
            return writer.op("Clip", x, writer.constant(alpha, x), writer.constant(beta, x))
        if inner := {"Softplus": "Softplus", "ScaledTanh": "Tanh"}.get(operator):
            result = writer.op(inner, writer.op("Mul", x, writer.constant(beta, x)))
            return writer.op("Mul", result, writer.constant(alpha, x))
        attributes: dict[str, dict[str, Any]] = {
            **dict.fromkeys(("LEAKY_RELU", "ELU", "THRESHOLDED_RELU"), {"alpha": alpha}),  # noqa: RUF024
            "SELU": {"alpha": alpha, "gamma": beta},
            "HARD_SIGMOID": {"alpha": alpha, "beta": beta},
            "GELU_TANH": {"approximate": "tanh"},
        }
        return writer.op(operator, x, **attributes.get(self.type.name, {}))


class IElementWiseLayer(ILayer):
    KIND = LayerType.ELEMENTWISE
    op = Setting(convert=ElementWiseOperation)

    def _emit(self, writer: OnnxWriter, *operands: ir.Value) -> Any:
        a, b = writer.alike(*operands)
        if self.op != ElementWiseOperation.FLOOR_DIV:
            return writer.op(BINARIES[self.op], a, b)
        if is_float(writer.type_of(a).dtype):
            return writer.op("Floor", writer.op("Div", a, b))
        return writer.op("Div", writer.op("Sub", a, writer.op("Mod", a, b)), b)


class IUnaryLayer(ILayer):
    KIND = LayerType.UNARY
    op = Setting(convert=UnaryOperation)

    def _emit(self, writer: OnnxWriter, x: ir.Value) -> Any:
        return writer.op(UNARIES[self.op], x)


class IScaleLayer(ILayer):
    """(x * scale + shift) ** power. A step whose weights are empty is left out."""

    KIND = LayerType.SCALE
    mode = Setting(convert=ScaleMode)
    channel_axis = Setting()
    scale = Setting(convert=Weights.of)
    shift = Setting(convert=Weights.of)
    power = Setting(convert=Weights.of)

    def _emit(self, writer: OnnxWriter, x: ir.Value) -> Any:
        sizes = Dims.of(writer.type_of(x).shape)[self.channel_axis :]
        shape = ((1,), (-1, *[1] * (len(sizes) - 1)), sizes)[self.mode]
        steps = [("Mul", WeightsRole.SCALE, self.scale), ("Add", WeightsRole.SHIFT, self.shift)]
        if (self.power.numpy() != 1).any():  # Clients often pass ones to mean no power.
            steps.append(("Pow", WeightsRole.ANY, self.power))
        for operator, role, weights in steps:
            if weights:
                x = writer.op(operator, x, writer.like(writer.weight(role, weights, shape), x))
        return x


class ISelectLayer(ILayer):
    KIND = LayerType.SELECT

    def _emit(self, writer: OnnxWriter, condition: ir.Value, *choices: ir.Value) -> Any:
        return writer.op("Where", condition, *writer.alike(*choices))


class ICastLayer(ILayer):
    KIND = LayerType.CAST
    to_type = Setting(convert=DataType)

    def _emit(self, writer: OnnxWriter, x: ir.Value) -> Any:
        return writer.op("Identity", writer.cast(x, self.to_type.dtype))


class IIdentityLayer(ILayer):
    """Older programs cast with this layer, by calling `set_output_type`."""

    KIND, TYPED_BY_OUTPUT = LayerType.IDENTITY, True

    def _emit(self, writer: OnnxWriter, x: ir.Value) -> Any:
        wanted = self._output_types.get(0)
        return writer.op("Identity", writer.cast(x, wanted.dtype) if wanted else x)


class IParametricReLULayer(ILayer):
    KIND = LayerType.PARAMETRIC_RELU

    def _emit(self, writer: OnnxWriter, x: ir.Value, slopes: ir.Value) -> Any:
        return writer.op("PRelu", x, writer.like(slopes, x))
