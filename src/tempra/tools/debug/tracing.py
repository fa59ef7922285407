"""Follow an error back from a wrong output, through the tensors that an engine stores."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from tempra.symbolic.dtypes import Array, is_float
from tempra.tools.compare.comparison import MASK_MAGNITUDE
from tempra.tools.models import Model


@dataclass(frozen=True)
class ErrorStep:
    """The nodes that lead from some stored tensors to the next one."""

    tensor: str
    sources: tuple[str, ...]  # the stored tensors and the inputs that it is computed from
    inherited: float  # the largest relative error among the sources
    error: float

    def growth(self, rounding: float) -> float:
        """Errors below the level of `rounding` all count as that level."""
        return 1 if self.error == self.inherited else self.error / max(self.inherited, rounding)


def relative_error(actual: Array, expected: Array) -> float:
    """From 0 to 1: the relative L2 error, or for integers the share that differ.

    It is infinite if there is an infinity or NaN where the reference has a number.
    """
    if actual.shape != expected.shape:
        return 1.0 if is_finite(actual) or not is_finite(expected) else math.inf
    if not is_float(expected.dtype):
        return float((actual != expected).sum() / max(expected.size, 1))
    got, wanted = actual.astype(np.float64), expected.astype(np.float64)
    is_ordinary = np.abs(wanted) < MASK_MAGNITUDE
    if not np.isfinite(got[is_ordinary]).all():
        return math.inf
    if (np.abs(got[~is_ordinary]) < MASK_MAGNITUDE).any():
        return 1.0
    distance = float(np.linalg.norm(got[is_ordinary] - wanted[is_ordinary]))
    return distance and distance / max(float(np.linalg.norm(wanted[is_ordinary])), distance)


def is_finite(array: Array) -> bool:
    return not is_float(array.dtype) or bool(np.isfinite(array).all())


def error_path(model: Model, output: str, errors: Mapping[str, float]) -> list[ErrorStep]:
    """From the inputs to `output`, by way of the most wrong source of each step.

    `errors` has the inputs and the stored tensors, in the order that they are computed. A tensor
    that differs but feeds no wrong output is not on the path.
    """
    order = {name: place for place, name in enumerate(errors)}
    path, tensor = list[ErrorStep](), output
    while tensor in model.producers:
        found = tensors_behind(model, [tensor], errors) & errors.keys()
        sources = sorted(found, key=order.__getitem__)
        worst = max(sources, key=errors.__getitem__, default="")
        path.append(ErrorStep(tensor, tuple(sources), errors.get(worst, 0), errors[tensor]))
        tensor = worst
    return path[::-1]


def tensors_behind(model: Model, names: Iterable[str], stops: Collection[str] = ()) -> set[str]:
    """All that some tensors are computed from, up to and including the `stops`."""
    found, todo, ends = set[str](), list(names), set(stops)
    while todo:
        new = set(model.operands_of(todo.pop())) - found
        found |= new
        todo += new - ends
    return found
