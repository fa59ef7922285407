"""A tensor in a graph, with the methods that importers and rewrite rules build graphs from."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from tempra.errors import ModelError, ShapeError
from tempra.graph import primitives as p
from tempra.graph.folding import elements_of
from tempra.program.control import symbols_in
from tempra.symbolic import dims
from tempra.symbolic.dims import Dim, Shape, Symbol
from tempra.symbolic.dtypes import F16, F32, DType, is_float
from tempra.symbolic.interning import cached_property
from tempra.symbolic.types import TensorType, normalized_axis

if TYPE_CHECKING:
    from tempra.graph.graph import Graph

Operand: TypeAlias = "Value | float | Dim"


class Value:
    """The result of one primitive."""

    def __init__(self, graph: Graph, op: p.Op, inputs: Sequence[Value], kind: TensorType) -> None:
        self.graph, self.op, self.inputs, self.type = graph, op, tuple(inputs), kind
        self.users: list[Value] = []  # One entry for each use by a value that an output needs.
        self.nodes = graph.nodes  # the ONNX nodes that it came from
        self.depth: int = graph.scope.depth  # How many branches and loops enclose it.
        self.name = ""  # That of the ONNX tensor that it equals, if there is one.
        # Whether it depends on weights and constants alone, and so can be computed at load.
        self.is_constant: bool = not _varies(op, kind) and all(x.is_constant for x in inputs)

    def __repr__(self) -> str:
        return f"<{self.name or type(self.op).__name__} {self.type}>"

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def rank(self) -> int:
        return self.type.rank

    @property
    def size(self) -> Dim:
        return self.type.size

    @cached_property
    def symbols(self) -> set[Symbol]:
        """Those in its shape and in its primitive."""
        return symbols_in(self.op, self.type)

    @property
    def is_output(self) -> bool:
        return self in self.graph.outputs.values()

    @property
    def only_user(self) -> Value | None:
        return self.users[0] if len(set(self.users)) == 1 and not self.is_output else None

    @property
    def number(self) -> Any:
        """The value of every element, if this is a numeric constant of one element."""
        match self.op:
            case p.Constant(elements=bytes()) if self.size == 1:
                return elements_of(self.op).item()
        return None

    def axis(self, axis: int) -> int:
        return normalized_axis(axis, self.rank)

    def require_rank(self, *ranks: int) -> None:
        if self.rank not in ranks:
            expected = " or ".join(map(str, ranks))
            raise ShapeError(f"expected a tensor of rank {expected}, not {self.type}")

    def no_larger_than(self, x: Value) -> Value:
        """This result of `x` and some parameters, checked to have kept the shape of `x`."""
        message = "its parameters do not fit {}, which they would broadcast to {}"
        self.graph.require_equal(self.shape, x.shape, message, x.shape, self.shape)
        return self

    def is_map(self, function: str) -> bool:
        return self.op == p.Map(function)

    def apply(self, op: p.Op, *others: Value) -> Value:
        return self.graph.apply(op, self, *others)

    def like(self, operand: Operand) -> Value:
        """A number or a dimension as a scalar of this type."""
        if isinstance(operand, dims.Expr):
            return self.graph.dimensions(operand).cast(self.dtype)
        if isinstance(operand, Value):
            return operand
        if isinstance(operand, float) and not operand.is_integer() and not is_float(self.dtype):
            raise ModelError(f"expected floating-point numbers, not {self.dtype}")
        return self.graph.constant(operand, self.dtype)

    # Pointwise

    def map(self, function: str, *others: Operand) -> Value:
        return self.apply(p.Map(function), *map(self.like, others))

    def cast(self, dtype: DType) -> Value:
        return self if dtype == self.dtype else self.apply(p.Cast(dtype))

    def as_result(self, dtype: DType) -> Value:
        """The end of an operator that computed in a wider type. Later ones may keep its range."""
        is_half = (self.dtype, dtype) == (F32, F16)
        return self.apply(p.Cast(dtype, rounds=False)) if is_half else self.cast(dtype)

    def select(self, if_true: Operand, if_false: Operand) -> Value:
        typed = next(x for x in (if_true, if_false) if isinstance(x, Value))
        return self.apply(p.Map("select"), typed.like(if_true), typed.like(if_false))

    def clip(self, low: Operand, high: Operand) -> Value:
        return self.map("max", low).map("min", high)

    def checked(self, holds: Value, message: str) -> Value:
        """These integers. A run fails where `holds` is false, and `message` may show `{value}`."""
        return self.apply(p.Assert(message), holds.stretched(*self.shape))

    def __add__(self, other: Operand) -> Value:
        return self.map("add", other)

    def __sub__(self, other: Operand) -> Value:
        return self.map("sub", other)

    def __rsub__(self, other: Operand) -> Value:
        return self.like(other) - self

    def __mul__(self, other: Operand) -> Value:
        return self.map("mul", other)

    def __truediv__(self, other: Operand) -> Value:
        return self.map("div", other)

    def __rtruediv__(self, other: Operand) -> Value:
        return self.like(other) / self

    def __neg__(self) -> Value:
        return self.map("neg")

    def __lt__(self, other: Operand) -> Value:
        return self.map("lt", other)

    def __gt__(self, other: Operand) -> Value:
        return self.like(other).map("lt", self)

    def __le__(self, other: Operand) -> Value:
        return self.map("le", other)

    def __ge__(self, other: Operand) -> Value:
        return self.like(other).map("le", self)

    def __or__(self, other: Operand) -> Value:
        return self.map("or", other)

    def __and__(self, other: Operand) -> Value:
        return self.map("and", other)

    def __invert__(self) -> Value:
        return self.map("not")

    # Data movement

    def reshape(self, *shape: Dim) -> Value:
        return (
            self
            if shape == self.shape
            else self.apply(p.Reshape(tuple(map(dims.short_size, shape))))
        )

    def transpose(self, *perm: int) -> Value:
        return self if perm == tuple(range(self.rank)) else self.apply(p.Transpose(perm))

    def swap_last(self) -> Value:
        return self.transpose(*range(self.rank - 2), self.rank - 1, self.rank - 2)

    def moved(self, source: int, target: int) -> Value:
        """Move one axis to another position, as `numpy.moveaxis` does."""
        others = [axis for axis in range(self.rank) if axis != self.axis(source)]
        others.insert(self.axis(target), self.axis(source))
        return self.transpose(*others)

    def broadcast_to(self, *shape: Dim) -> Value:
        return self if shape == self.shape else self.apply(p.Broadcast(shape))

    def stretched(self, *shape: Dim) -> Value:
        return self if shape == self.shape else self.apply(p.Stretch(shape))

    def gather(self, axis: int, *indices: Value) -> Value:
        return self.apply(p.Gather(self.axis(axis)), *indices)

    def padded(self, axis: int, before: Dim, after: Dim, fill: Operand = 0) -> Value:
        if before == after == 0:
            return self
        sides = (p.replaced((0,) * self.rank, self.axis(axis), pad) for pad in (before, after))
        return self.apply(p.Pad(next(sides), next(sides), "constant"), self.like(fill))

    def unflattened(self, axis: int, *sizes: Dim) -> Value:
        """Split one axis into several."""
        return self.reshape(*p.replaced(self.shape, self.axis(axis), *sizes))

    def stacked(self, axis: int, *others: Value) -> Value:
        """These tensors side by side, along a new axis."""
        cut = normalized_axis(axis, self.rank + 1)
        first, *rest = (x.reshape(*x.shape[:cut], 1, *x.shape[cut:]) for x in (self, *others))
        return first.concat(cut, *rest)

    def unstacked(self, axis: int, count: int) -> list[Value]:
        message = f"axis {axis} of {{}} must have size {count}"
        self.graph.require(dims.is_equal(self.shape[self.axis(axis)], count), message, self.shape)
        return [self.slice(axis, n, 1).without([axis]) for n in range(count)]

    def slice(self, axis: int, start: Dim, count: Dim, step: int = 1) -> Value:
        axis = self.axis(axis)
        whole = (start, count, step) == (0, self.shape[axis], 1)
        return self if whole else self.apply(p.Slice(axis, start, dims.short_size(count), step))

    def flipped(self, axis: int) -> Value:
        size = self.shape[self.axis(axis)]
        return self.slice(axis, size - 1, size, -1)

    def concat(self, axis: int, *others: Value) -> Value:
        op = p.Concat(self.axis(axis))
        return self.apply(op, *others) if others else self

    def along(self, axis: int, rank: int) -> Value:
        """A vector shaped to broadcast along one axis of a tensor of that rank."""
        return self.reshape(self.size, *[1] * (rank - axis - 1))

    def without(self, axes: Iterable[int]) -> Value:
        dropped = self.axes(axes)
        return self.reshape(*(dim for axis, dim in enumerate(self.shape) if axis not in dropped))

    def axes(self, axes: Iterable[int]) -> tuple[int, ...]:
        chosen = sorted(map(self.axis, axes))
        if len(set(chosen)) < len(chosen):
            raise ShapeError(f"an axis is repeated in {chosen}")
        return tuple(chosen)

    # Reductions and products

    def reduce(self, function: Any, axes: Iterable[int]) -> Value:
        chosen = tuple(axis for axis in self.axes(axes) if self.shape[axis] != 1)
        return self.apply(p.Reduce(function, chosen)) if chosen else self

    def mean(self, axes: Iterable[int]) -> Value:
        chosen = self.axes(axes)
        return self.reduce("add", chosen) / dims.product(self.shape[axis] for axis in chosen)

    def __matmul__(self, other: Value) -> Value:
        return self.apply(p.MatMul(), other)


def _varies(op: p.Op, kind: TensorType) -> bool:
    """Whether an operation can give different results for the same inputs from run to run."""
    match op:
        case p.Input() | p.Constant(elements=tuple()):
            return True
        case p.Slice(start=start):
            sizes: Shape = (start,)
        case p.Pad(before=before):
            sizes = before
        case _:
            sizes = ()
    return not all(isinstance(dim, int) for dim in (*kind.shape, *sizes))
