"""Constants as formulas: a number or a progression where possible, and otherwise a table."""

from __future__ import annotations

import numpy as np

from tempra.graph.folding import elements_of
from tempra.graph.primitives import Constant
from tempra.lowering.formulas.lazy import Lazy, Position, flatten, offset_of, pointwise
from tempra.lowering.kernel_graph import KernelBuilder
from tempra.symbolic import scalar
from tempra.symbolic.dtypes import Array


def constant_formula(constant: Constant, builder: KernelBuilder) -> Lazy:
    values, dtype = elements_of(constant), constant.type.dtype

    def symbolic(at: Position) -> scalar.Scalar:
        first, *others = map(scalar.index, values.flat)
        result: scalar.Scalar = first
        for number, element in enumerate(others, 1):
            here = scalar.apply("eq", scalar.index(flatten(at, values.shape)), number)
            result = scalar.select(here, element, result)
        return result.to(dtype)

    if values.dtype == object:
        return pointwise(values.shape, symbolic)
    first = values.flat[0] if values.size else 0
    if values.tobytes() == np.full_like(values, first).tobytes():
        return pointwise(values.shape, lambda at: scalar.const(first, dtype))
    if (steps := _progression(values)) is not None:
        return pointwise(
            values.shape, lambda at: scalar.index(int(first) + offset_of(at, steps)).to(dtype)
        )
    return builder.literal(values)


def _progression(values: Array) -> tuple[int, ...] | None:
    """The step along each axis, if small integers rise evenly, as positions do."""
    if values.dtype.kind != "i" or not -(2**30) < values.min() <= values.max() < 2**30:
        return None
    steps: list[Array] = [
        np.diff(values.astype(np.int64), axis=axis) for axis in range(values.ndim)
    ]
    if any(len(np.unique(step)) > 1 for step in steps):
        return None
    return tuple(step.item(0) if step.size else 0 for step in steps)
