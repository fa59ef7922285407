"""Layers that interpolate: resizing, and sampling at the points of a grid."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from tempra.compat.tensorrt.foundation.enums import (
    InterpolationMode,
    LayerType,
    ResizeCoordinateTransformation,
    ResizeRoundMode,
    ResizeSelector,
    SampleMode,
)
from tempra.compat.tensorrt.foundation.values import F32, I64, Dims
from tempra.compat.tensorrt.network.layers.base import ILayer, Setting
from tempra.compat.tensorrt.network.onnx_writer import OnnxWriter
from tempra.errors import InputError

_ROUNDINGS = ("round_prefer_ceil", "round_prefer_floor", "floor", "ceil")
_PADDINGS = {SampleMode.FILL: "zeros", SampleMode.CLAMP: "border", SampleMode.REFLECT: "reflection"}


class IResizeLayer(ILayer):
    """Input 1, if set, takes the place of `shape`, which comes before `scales`."""

    KIND, MOST_INPUTS = LayerType.RESIZE, 2
    shape = Setting(convert=Dims)
    scales = Setting(convert=list)
    resize_mode = Setting(InterpolationMode.NEAREST, InterpolationMode)
    coordinate_transformation = Setting(
        ResizeCoordinateTransformation.ASYMMETRIC, ResizeCoordinateTransformation
    )
    selector_for_single_pixel = Setting(ResizeSelector.FORMULA, ResizeSelector)
    nearest_rounding = Setting(ResizeRoundMode.FLOOR, ResizeRoundMode)
    cubic_coeff = Setting(-0.75, float)
    exclude_outside = Setting(0, int)

    def _emit(self, writer: OnnxWriter, x: ir.Value, shape: Any = None) -> Any:
        if shape or self.shape:
            target = (None, writer.cast(shape, I64) if shape else self.shape)
        elif self.scales:
            target = (np.array(self.scales, F32), None)  # type: ignore[assignment]
        else:
            raise InputError("it has no `shape`, `scales` or second input")
        transformation = self.coordinate_transformation.name.lower()
        if (
            transformation == "half_pixel"
            and self.selector_for_single_pixel == ResizeSelector.UPPER
        ):
            transformation = "pytorch_half_pixel"
        return writer.op(
            "Resize",
            *(x, None, *target),
            mode=self.resize_mode.name.lower(),
            coordinate_transformation_mode=transformation,
            nearest_mode=_ROUNDINGS[self.nearest_rounding],
            cubic_coeff_a=self.cubic_coeff,
            exclude_outside=self.exclude_outside,
        )


class IGridSampleLayer(ILayer):
    KIND = LayerType.GRID_SAMPLE
    interpolation_mode = Setting(InterpolationMode.LINEAR, InterpolationMode)
    align_corners = Setting(False)
    sample_mode = Setting(SampleMode.FILL, SampleMode)

    def _emit(self, writer: OnnxWriter, x: ir.Value, grid: ir.Value) -> Any:
        if self.sample_mode not in _PADDINGS:
            raise InputError(
                f"it cannot have {self.sample_mode}", hint="use FILL, CLAMP or REFLECT"
            )
        return writer.op(
            "GridSample",
            *(x, grid),
            mode=self.interpolation_mode.name.lower(),
            align_corners=int(self.align_corners),
            padding_mode=_PADDINGS[self.sample_mode],
        )
