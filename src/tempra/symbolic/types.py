"""Tensor types, and the conditions on shapes that can only be checked at run time."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Protocol

from tempra.errors import ShapeError
from tempra.symbolic import dims
from tempra.symbolic.dims import Dim, Shape
from tempra.symbolic.dtypes import DType, short_name
from tempra.symbolic.interning import cached_property

_PROBE_SIZES = range(64)
_MOST_PROBED_WEIGHT = 512
_MOST_BROADCASTS = 4  # How far back a size is looked for in the broadcasts that made another.


@dataclass(frozen=True)
class TensorType:
    dtype: DType
    shape: Shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @cached_property
    def size(self) -> Dim:
        return dims.product(self.shape)

    @property
    def is_static(self) -> bool:
        return all(isinstance(dim, int) for dim in self.shape)

    def __str__(self) -> str:
        return f"{short_name(self.dtype)}{list(self.shape)}"


@dataclass(frozen=True)
class Guard:
    """A condition that must hold before native code runs. `message` has a `{}` for each shape."""

    holds: Dim
    node: str
    message: str
    shapes: tuple[Shape, ...]


class Require(Protocol):
    def __call__(self, holds: Dim, message: str, *shapes: Shape) -> None:
        """Fail now if `holds` is false, and at run time if it turns out so."""


def unify(a: Dim, b: Dim, require: Require, message: str, *shapes: Shape) -> Dim:
    """Require two dimensions to be equal, and give the simpler."""
    if a == b:
        return a
    require(dims.is_equal(a, b), message, *shapes)
    return min(a, b, key=lambda dim: (len(dims.variables(dim)), dims.weight(dim), len(str(dim))))


def broadcast(shapes: Sequence[Shape], require: Require) -> Shape:
    """NumPy's rule. A dimension that may or may not be 1 at run time gets both meanings."""
    rank = max(map(len, shapes))
    message = "cannot broadcast " + " with ".join(["{}"] * len(shapes))
    result: list[Dim] = [1] * rank
    for shape in shapes:
        for axis, b in enumerate(shape, rank - len(shape)):
            a = result[axis]
            if 1 in (a, b) or a == b:
                result[axis] = b if a == 1 else a
            elif stretches(a, b) or stretches(b, a):
                a_is_one, b_is_one = dims.is_equal(a, 1), dims.is_equal(b, 1)
                require(dims.is_equal(a, b) + a_is_one + b_is_one, message, *shapes)
                if a_is_one == 0 or (b_is_one != 0 and _covers(a, b)):
                    result[axis] = a
                else:
                    result[axis] = b if b_is_one == 0 or _covers(b, a) else _either(a, b)
            else:
                result[axis] = unify(a, b, require, message, *shapes)
    return tuple(result)


@lru_cache(maxsize=2**12)
def stretches(size: Dim, target: Dim) -> bool:
    """Whether a dimension is treated as one that may be 1 where `target` is not.

    Formulas in dimensions of the same names, such as `n` and `min(n, 512)`, are probed at small
    sizes. A wrong "no" is safe, since the two are then required to be equal.
    """
    if size == target or dims.is_equal(size, 1) == 0:
        return False
    if _names_in(size) != _names_in(target):
        return True
    if dims.weight(size) + dims.weight(target) > _MOST_PROBED_WEIGHT:
        return True
    return any(_at(size, probe) == 1 != _at(target, probe) for probe in _PROBE_SIZES)


def declared_name(name: str) -> str:
    """What the model calls a dimension. Its unrelated axes `n` are `n`, `n@2` and so on."""
    return re.sub(r"@\d+$", "", name)


def normalized_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ShapeError(f"axis {axis} is out of range for a tensor of rank {rank}")
    return axis % rank


def _names_in(dim: Dim) -> set[str]:
    return {declared_name(str(variable)) for variable in dims.variables(dim)}


def _at(dim: Dim, size: int) -> int:
    return dims.evaluate(dim, lambda symbol: int(min(max(size, symbol.low), symbol.high)))


def _either(a: Dim, b: Dim) -> Dim:
    """What a and b broadcast to, given that they do."""
    larger = dims.maximum(a, b)
    if dims.at_most(1, a) and dims.at_most(1, b):
        return larger
    return dims.minimum(larger, dims.product([a, b]))


def _covers(result: Dim, size: Dim, depth: int = _MOST_BROADCASTS) -> bool:
    """Whether `result` was made by `_either` from that size, so that the two broadcast to it."""
    if result == size:
        return True
    if not depth or not isinstance(call := dims.as_atom(result), dims.Call):
        return False
    for larger in map(dims.as_atom, (result, call.left, call.right)):
        if isinstance(larger, dims.Call) and larger.function == "max":
            sides = larger.left, larger.right
            if _either(*sides) == result:
                return any(_covers(side, size, depth - 1) for side in sides)
    return False
