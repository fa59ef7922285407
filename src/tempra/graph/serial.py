"""Scans, sorts, scatters and suppression, whose elements cannot be computed independently.

Each works on matrices, and has its NumPy meaning beside it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from tempra.graph.primitives import Op, require_defined
from tempra.symbolic.dims import Dim
from tempra.symbolic.dtypes import I64, Array, computed_as
from tempra.symbolic.functions import FUNCTIONS
from tempra.symbolic.types import Require, TensorType


@dataclass(frozen=True)
class Serial(Op):
    def meaning(self, size: Callable[[Dim], int], *inputs: Array) -> Array:
        raise NotImplementedError


@dataclass(frozen=True)
class Accumulate(Serial):
    """Each element combined with those before it in its row."""

    function: Literal["add", "mul"]

    def infer(self, require: Require, *inputs: TensorType) -> TensorType:
        require_defined(self.function, inputs[0].dtype)
        return inputs[0]

    def meaning(self, size: Callable[[Dim], int], *inputs: Array) -> Array:
        ufunc: Any = FUNCTIONS[self.function].meaning
        (x,) = inputs
        return np.asarray(ufunc.accumulate(x.astype(computed_as(x.dtype)), 1), x.dtype)


@dataclass(frozen=True)
class Order(Serial):
    """Where each row's first `count` elements lie, when it is sorted.

    Equal elements keep their order, and NaN is above all numbers. No row is shorter than `count`.
    """

    count: Dim
    descending: bool = False

    def infer(self, require: Require, *inputs: TensorType) -> TensorType:
        return TensorType(I64, (inputs[0].shape[0], self.count))

    def meaning(self, size: Callable[[Dim], int], *inputs: Array) -> Array:
        (x,) = inputs
        order = x.argsort(1, "stable")
        if self.descending:  # sorted from the far end, so that equal elements keep their order
            order = x.shape[1] - 1 - x[:, ::-1].argsort(1, "stable")[:, ::-1]
        return order[:, : size(self.count)]


@dataclass(frozen=True)
class Scatter(Serial):
    """Input 0, with the rows that input 1 names replaced by those of input 2, or combined in turn.

    A target that is out of range is skipped. Rows that are replaced are named only once.
    """

    function: Literal["add", "mul", "max", "min"] | None = None

    def meaning(self, size: Callable[[Dim], int], *inputs: Array) -> Array:
        x, targets, updates = inputs
        result, inside = x.copy(), (targets >= 0) & (targets < len(x))
        if self.function is None:
            result[targets[inside]] = updates[inside]
        else:
            ufunc: Any = FUNCTIONS[self.function].meaning
            ufunc.at(result, targets[inside], updates[inside])
        return result


@dataclass(frozen=True)
class Suppress(Serial):
    """For each row of candidates, the first `limit` that overlap no earlier choice, then -1s.

    The inputs are boxes [images, boxes, 4] as low and high corners, the boxes' numbers
    [images, classes, candidates] with -1 after the last, and the share of overlap that is allowed.
    """

    limit: Dim
    margin: int = 0  # added to the sides of each box, but not to those of an overlap

    def infer(self, require: Require, *inputs: TensorType) -> TensorType:
        return TensorType(I64, (*inputs[1].shape[:2], self.limit))

    def meaning(self, size: Callable[[Dim], int], *inputs: Array) -> Array:
        boxes, candidates, allowed = inputs
        result = np.full((*candidates.shape[:2], size(self.limit)), -1)
        for image, kind in np.ndindex(*candidates.shape[:2]):
            low, high = boxes[image, :, :2], boxes[image, :, 2:]
            areas, chosen = (high - low + self.margin).prod(1), list[int]()
            for box in candidates[image, kind][candidates[image, kind] >= 0]:
                sides = np.minimum(high[chosen], high[box]) - np.maximum(low[chosen], low[box])
                shared = sides.clip(0).prod(1)
                if not (shared / (areas[chosen] + areas[box] - shared) > allowed).any():
                    chosen.append(box)
            result[image, kind, : len(chosen)] = chosen[: result.shape[2]]
        return result
