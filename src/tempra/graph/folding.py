"""Compute small constants as a graph is built, so that chains of shape arithmetic vanish.

Integer and boolean constants may hold symbolic dimensions, in NumPy arrays of objects.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

import numpy as np

from tempra.graph import primitives as p
from tempra.graph.meaning import meaning
from tempra.symbolic import dims
from tempra.symbolic.dims import Dim
from tempra.symbolic.dtypes import BOOL, I32, I64, Array
from tempra.symbolic.types import TensorType

MOST_ELEMENTS = 1024  # anything larger is computed at load, like a weight

_SYMBOLIC: dict[str, Callable[..., Dim]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "abs": lambda a: dims.maximum(a, -a),
    "min": dims.minimum,
    "max": dims.maximum,
    "eq": dims.is_equal,
    "le": dims.is_at_most,
    "lt": lambda a, b: dims.is_at_most(a + 1, b),
    "select": dims.choose,
}
_ON_CONDITIONS: dict[str, Callable[..., Dim]] = {
    "and": operator.mul,
    "or": dims.maximum,
    "not": lambda a: 1 - a,
}
_DIVISIONS: dict[str, Callable[..., Dim]] = {  # both round towards zero
    "div": lambda a, b: dims.maximum(a, 0) // b - dims.maximum(-a, 0) // b,
    "rem": lambda a, b: dims.maximum(a, 0) % b - dims.maximum(-a, 0) % b,
}


def constant_of(values: Array, kind: TensorType) -> p.Constant:
    if values.dtype == object and not all(isinstance(x, int) for x in values.flat):
        return p.Constant(kind, tuple(map(dims.short_integer, values.flat)))
    return p.Constant(kind, values.astype(kind.dtype).tobytes())


def elements_of(constant: p.Constant) -> Array:
    shape = [dims.typical(dim) for dim in constant.type.shape]
    if isinstance(constant.elements, bytes):
        return np.frombuffer(constant.elements, constant.type.dtype).reshape(shape)
    return np.array(constant.elements, object).reshape(shape)


def fold(op: p.Op, inputs: Sequence[p.Constant], result: TensorType) -> p.Constant | None:
    """The result of `op`, if it is small and can be known at build time."""
    if not result.is_static or dims.typical(result.size) > MOST_ELEMENTS or _has_free_sizes(op):
        return None
    if isinstance(op, p.Broadcast):  # Its own shape may have a free size, which a guard checks.
        op = p.Stretch(result.shape)
    arrays = [elements_of(constant) for constant in inputs]
    symbolic = [array.dtype == object for array in arrays]
    moves_data = isinstance(op, (*p.VIEWS, p.Concat, p.Gather))
    if not any(symbolic) or (moves_data and not (isinstance(op, p.Gather) and any(symbolic[1:]))):
        return constant_of(meaning(op, arrays, dims.typical), result)
    arrays = [a if a.dtype == object else a.astype(np.int64).astype(object) for a in arrays]
    values = (
        _fold_symbolic(op, arrays, inputs[-1].type) if result.dtype in (I64, I32, BOOL) else None
    )
    return None if values is None else constant_of(np.asarray(values, object), result)


def _has_free_sizes(op: p.Op) -> bool:
    match op:
        case p.Slice(start=start):
            return not isinstance(start, int)
        case p.Pad(before=before):
            return not all(isinstance(dim, int) for dim in before)
    return isinstance(op, (p.Pool, p.Conv))


def _may_divide(divisor: Dim) -> bool:
    return divisor != 0 and dims.at_most(0, divisor)


def _fold_symbolic(op: p.Op, arrays: list[Array], operand: TensorType) -> Array | None:
    match op:
        case p.Cast(dtype) if dtype != BOOL:
            return arrays[0]
        case p.Reduce(function, axes):
            ufunc = np.frompyfunc(_SYMBOLIC[function], 2, 1, identity=None)
            return np.asarray(ufunc.reduce(arrays[0], axes, keepdims=True))
        case p.Map(function):
            table = _SYMBOLIC | (_ON_CONDITIONS if operand.dtype == BOOL else {})
            if function in _DIVISIONS and all(map(_may_divide, arrays[1].flat)):
                table = _DIVISIONS
            if function in table:
                return np.asarray(np.frompyfunc(table[function], len(arrays), 1)(*arrays), object)
    return None
