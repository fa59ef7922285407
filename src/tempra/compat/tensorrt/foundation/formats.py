"""The memory formats of inputs and outputs. Each that Tempra has is an order of the axes.

A channels-last tensor has TensorRT's shape, such as NCHW, wherever a client sees it. The ONNX model
has it in the order of memory, such as NHWC, with a transpose that fuses into its neighbour.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

from tempra.compat.tensorrt.foundation.enums import TensorFormat

Item = TypeVar("Item")

# The axis that each format stores last.
_INNERMOST = {TensorFormat.LINEAR: -1, TensorFormat.HWC: -3, TensorFormat.DHWC: -4}


def chosen_format(allowed_formats: int, rank: int) -> Any:
    """The simplest format in a bit mask that suits the rank, or None if Tempra has none."""
    suitable = (x for x, axis in _INNERMOST.items() if -axis <= max(rank, 1))
    return next((x for x in suitable if allowed_formats >> x & 1), None)


def in_memory_order(format: int, per_axis: Sequence[Item]) -> list[Item]:
    items = list(per_axis)
    if len(items) >= -_INNERMOST[format]:
        items.append(items.pop(_INNERMOST[format]))
    return items


def in_logical_order(format: int, per_axis: Sequence[Item]) -> list[Item]:
    """The inverse of `in_memory_order`."""
    order = in_memory_order(format, range(len(per_axis)))
    return [per_axis[order.index(axis)] for axis in range(len(order))]
