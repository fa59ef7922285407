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

    def extended(self, more: list[TensorHandle]) -> Tensors:
        items = self.items if self.length == len(self.items) else self.listed()
        items += more
        return Tensors(items, len(items))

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
    first, rest = items[0].shape, axis + (not stacks)
    before, after = first[:axis], first[rest:]
    for shape in dict.fromkeys(item.shape for item in items):
        if (shape[:axis], shape[rest:]) != (before, after):
            raise ShapeError(f"cannot join {list(first)} and {list(shape)} along axis {axis}")
    lengths = [1 if stacks else item.shape[axis] for item in items]
    joined = runner.empty(nothing.dtype, (*before, sum(lengths), *after))
    rows, step = math.prod(before), math.prod(after) * joined.dtype.itemsize
    pieces: list[list[int]] = []  # Each is an address, and the bytes of one row.
    owner = None
    for item, length in zip(items, lengths, strict=True):
        # The rounds of a native loop lie side by side, and are copied as one piece.
        if pieces and rows == 1 and item.owner is owner and item.address == sum(pieces[-1]):
            pieces[-1][1] += length * step
        else:
            pieces.append([item.address, length * step])
        owner = item.owner
    address, pitch = joined.address, joined.shape[axis] * step
    for source, size in pieces:
        runner.copy_rows((address, pitch), (source, size), rows, size)
        address += size
    return joined


FUNCTIONS: dict[str, Callable[..., Any]] = {
    function.__name__: function for function in (construct, insert, erase, at, join)
}
