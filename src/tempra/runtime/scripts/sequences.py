"""Sequences of tensors whose length is known only at run time. The host keeps the list."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tempra.errors import InputError, ShapeError
from tempra.runtime.execution.runner import Runner, TensorHandle


@dataclass(frozen=True)
class Tensors:
    """The first `length` items of a list. Longer sequences share it, so appending is cheap."""

    items: list[TensorHandle]
    length: int

    @property
    def shape(self) -> tuple[int]:
        return (self.length,)

    def listed(self) -> list[TensorHandle]:
        return self.items[: self.length]

    def position(self, index: int, room: int = 0) -> int:
        if not -self.length <= index < self.length + room:
            raise InputError(f"position {index} is out of range for {self.length} tensor(s)")
        return index + self.length * (index < 0)


def construct(runner: Runner, *items: TensorHandle) -> Tensors:
    return Tensors(list(items), len(items))


def insert(runner: Runner, sequence: Tensors, item: TensorHandle, index: int) -> Tensors:
    position = sequence.position(index, room=1)
    items = sequence.items if position == len(sequence.items) else sequence.listed()
    items.insert(position, item)
    return Tensors(items, sequence.length + 1)


def erase(runner: Runner, sequence: Tensors, index: int) -> Tensors:
    items = sequence.listed()
    del items[sequence.position(index)]
    return Tensors(items, len(items))


def at(runner: Runner, sequence: Tensors, index: int) -> TensorHandle:
    return sequence.items[sequence.position(index)]


def join(
    runner: Runner, sequence: Tensors, nothing: TensorHandle, axis: int, stacks: int
) -> TensorHandle:
    """Concatenate along an axis, or stack along a new one. An empty sequence gives `nothing`."""
    if not (items := sequence.listed()):
        return nothing
    shapes = [(*x.shape[:axis], 1, *x.shape[axis:]) if stacks else x.shape for x in items]
    before, after = shapes[0][:axis], shapes[0][axis + 1 :]
    for item, shape in zip(items, shapes, strict=True):
        if (shape[:axis], shape[axis + 1 :]) != (before, after):
            raise ShapeError(
                f"cannot join {list(items[0].shape)} and {list(item.shape)} along axis {axis}"
            )
    length = sum(shape[axis] for shape in shapes)
    joined = runner.empty(nothing.dtype, (*before, length, *after))
    address, step = joined.address, math.prod(after) * joined.dtype.itemsize
    for item, shape in zip(items, shapes, strict=True):
        size = shape[axis] * step
        runner.copy_rows((address, length * step), (item.address, size), math.prod(before), size)
        address += size
    return joined


FUNCTIONS: dict[str, Callable[..., Any]] = {
    function.__name__: function for function in (construct, insert, erase, at, join)
}
