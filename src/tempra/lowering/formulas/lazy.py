"""A tensor as a formula for its element. A view is index arithmetic, and fusion is substitution."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from tempra.symbolic import dims, scalar
from tempra.symbolic.buffer import Buffer
from tempra.symbolic.dims import Axis, Dim, Shape
from tempra.symbolic.dtypes import DType, computed_as
from tempra.symbolic.functions import FUNCTIONS
from tempra.symbolic.scalar import Apply, Load, Reduction, Scalar

Position = tuple[Dim, ...]


@dataclass(frozen=True)
class Lazy:
    shape: Shape
    value: Scalar  # in terms of `axes`, and never in half precision
    dtype: DType  # what it would be stored as
    nodes: tuple[str, ...] = ()  # the ONNX nodes whose work `value` holds

    @cached_property
    def axes(self) -> tuple[Axis, ...]:
        return axes_of(self.shape)

    def __getitem__(self, position: Sequence[Dim]) -> Scalar:
        pairs = zip(self.axes, position, strict=True)
        return scalar.substitute(self.value, {axis: at for axis, at in pairs if at is not axis.dim})

    # Views

    def view(self, shape: Shape, source: Callable[[Position], Sequence[Dim]]) -> Lazy:
        return replace(self, shape=shape, value=self[source(position_in(shape))])

    def transposed(self, *perm: int) -> Lazy:
        shape = tuple(self.shape[axis] for axis in perm)
        return self.view(shape, lambda at: [at[axis] for axis in inverse(perm)])

    def reshaped(self, *shape: Dim) -> Lazy:
        def source(at: Position) -> list[Dim]:
            return [
                index
                for old, new in _matching_groups(self.shape, shape)
                for index in unflatten(flatten(at[new], shape[new]), self.shape[old])
            ]

        return self if shape == self.shape else self.view(shape, source)

    def broadcast_to(self, *shape: Dim) -> Lazy:
        def source(at: Position) -> list[Dim]:
            extra = len(shape) - len(self.shape)
            return [
                index if size == target else index * dims.is_at_most(2, size)
                for index, size, target in zip(at[extra:], self.shape, shape[extra:], strict=True)
            ]

        return self if shape == self.shape else self.view(shape, source)

    def padded(self, before: Shape, shape: Shape, fill: scalar.Operand = 0) -> Lazy:
        """This tensor placed at `before` in a larger one."""
        at = [index - start for index, start in zip(position_in(shape), before, strict=True)]
        return replace(self, shape=shape, value=self.at_or(at, fill))

    def at_or(self, position: Sequence[Dim], fill: scalar.Operand) -> Scalar:
        """The element at a position, or `fill` where that lies outside."""
        within = scalar.TRUE
        for index, size in zip(position, self.shape, strict=True):
            within &= scalar.inside(index, size)
        return scalar.guarded(within, self[position], fill)

    def with_loads(self, change: Callable[[Load], Scalar]) -> Lazy:
        """The same formula, with something else in the place of each load."""
        value = scalar.transform(self.value, lambda x: change(x) if isinstance(x, Load) else x)
        return replace(self, value=value)

    def with_loads_computed(self, element: Callable[[Load], Scalar | None]) -> Lazy:
        """With formulas in the place of some loads. They are not rounded, so cannot overflow."""
        unrounded: dict[Scalar, Scalar] = {}

        def forward(part: Scalar) -> Scalar:
            if isinstance(part, Load) and part.mask is scalar.TRUE and (exact := element(part)):
                unrounded[rounded := exact.to(part.dtype)] = exact
                return rounded
            is_widening = isinstance(part, Apply) and part.function == "cast"
            exact = unrounded.get(part.operands[0]) if is_widening else None
            return exact if exact and exact.dtype == part.dtype else part

        return replace(self, value=scalar.transform(self.value, forward))

    # What it takes to compute

    @cached_property
    def parts(self) -> tuple[Scalar, ...]:
        return tuple(scalar.walk(self.value))

    @property
    def loads(self) -> list[Load]:
        return [part for part in self.parts if isinstance(part, Load)]

    @property
    def reductions(self) -> list[Reduction]:
        return [part for part in self.parts if isinstance(part, Reduction)]

    @property
    def access(self) -> Load | None:
        """The load, if this is no more than a view of a buffer."""
        value = self.value
        if isinstance(value, Apply) and value.function == "cast":
            value = value.arguments[0]
        if not isinstance(value, Load) or value.mask is not scalar.TRUE or value.position.operands:
            return None
        return value if computed_as(value.dtype) == self.value.dtype else None

    def stride(self, axis: int) -> Dim | None:
        """For a view of a buffer, how far apart its elements are along an axis, if evenly."""
        return None if self.access is None else dims.stride(self.access.offset, self.axes[axis])

    @property
    def is_constant(self) -> bool:
        """Whether it can be computed at load."""
        free = self.value.variables.union(*map(dims.variables, self.shape))
        return not any(isinstance(variable, dims.Symbol) for variable in free) and all(
            load.buffer.is_constant for load in self.loads
        )

    @property
    def cost(self) -> int:
        """Roughly, the instructions for each element that cannot be shared with its neighbours."""
        everywhere = scalar.free_axes(self.value)
        return sum(_cost(part) for part in self.parts if everywhere <= part.variables)

    @property
    def repeats_reductions(self) -> bool:
        """Whether no order of loops would compute each reduction's results just once."""
        spans = {scalar.free_axes(reduction) for reduction in self.reductions}
        return len(spans) > 1 or any(
            not span <= set(self.axes)
            or not dims.at_most(dims.product(axis.extent for axis in span), reduction.results)
            for span in spans
            for reduction in self.reductions
        )


def pointwise(
    shape: Shape, element: Callable[[Position], Scalar], dtype: DType | None = None
) -> Lazy:
    value = element(position_in(shape))
    return Lazy(shape, value.to(computed_as(value.dtype)), dtype or value.dtype)


def stored_in(buffer: Buffer, shape: Shape, strides: Shape | None = None) -> Lazy:
    steps = strides_of(shape) if strides is None else strides
    return pointwise(shape, lambda at: scalar.load(buffer, offset_of(at, steps)))


def axes_of(shape: Shape) -> tuple[Axis, ...]:
    return tuple(Axis(f"i{axis}", size) for axis, size in enumerate(shape))


def position_in(shape: Shape) -> Position:
    return tuple(0 if axis.extent == 1 else axis.dim for axis in axes_of(shape))


def strides_of(shape: Shape, order: Sequence[int] | None = None) -> Shape:
    """The strides of a dense layout. `order` lists the axes from the outermost in."""
    strides: dict[int, Dim] = {}
    step: Dim = 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis], step = step, step * shape[axis]
    return tuple(strides[axis] for axis in range(len(shape)))


def offset_of(position: Sequence[Dim], strides: Shape) -> Dim:
    return dims.total(index * stride for index, stride in zip(position, strides, strict=True))


def flatten(position: Sequence[Dim], shape: Shape) -> Dim:
    return offset_of(position, strides_of(shape))


def unflatten(flat: Dim, shape: Shape) -> Position:
    if 0 in shape:
        return (0,) * len(shape)
    position: list[Dim] = []
    outermost = True
    for size, stride in zip(shape, strides_of(shape), strict=True):
        position.append(0 if size == 1 else flat // stride if outermost else flat // stride % size)
        outermost &= size == 1
    return tuple(position)


def typical_stride(offset: Dim, axis: Axis) -> int:
    """How far an axis moves an offset, for ordering axes. It is 0 if the steps are uneven."""
    stride = dims.stride(offset, axis)
    if stride is None or not all(isinstance(v, dims.Symbol) for v in dims.variables(stride)):
        return 0
    # At a size of 1, two axes would tie.
    return abs(dims.evaluate(stride, lambda symbol: max(symbol.typical, 2)))


def natural_order(lazy: Lazy) -> tuple[int, ...]:
    """The order of axes in memory of the first activation that the formula reads in full."""
    axes = range(len(lazy.shape))
    moving = [axis for axis in axes if lazy.shape[axis] != 1]
    for load in lazy.loads:
        offset = _with_gathers_as_axes(load.offset)
        strides = {axis: typical_stride(offset, lazy.axes[axis]) for axis in moving}
        if not load.buffer.is_constant and all(strides.values()):
            return tuple(sorted(axes, key=lambda axis: -strides.get(axis, 0)))
    return tuple(axes)


def _with_gathers_as_axes(offset: Dim) -> Dim:
    """An index that comes from data counts as moving along with the axes that it depends on."""
    gathered = (atom for atom in dims.atoms(offset) if isinstance(atom, scalar.Indirect))
    axes: dims.Substitution = {
        atom: dims.total(axis.dim for axis in scalar.free_axes(atom.scalar)) for atom in gathered
    }
    return dims.substitute(offset, axes)


def digits_of(lazy: Lazy, axis: int) -> Shape:
    """The sizes that an axis is made of, as the formula's divisions of its index reveal them.

    An axis that joins batch and heads gives those two. Reshaped so, a view has even strides again.
    """
    index, size = lazy.axes[axis].dim, lazy.shape[axis]
    indices = (part.dim for part in lazy.parts if isinstance(part, scalar.Index))
    divisors = {call.right for dim in indices for call in divisions(dim) if call.left is index}
    digits: list[Dim] = []
    for divisor in sorted(divisors, key=lambda dim: (-dims.typical(dim), str(dim))):
        if size % divisor == 0 and size != divisor:
            digits.append(size // divisor)
            size = divisor
    return *digits, size


@lru_cache(maxsize=2**14)
def divisions(dim: Dim) -> frozenset[dims.Call]:
    """The quotients and remainders in an index, at any depth, besides those of sizes alone."""
    found: set[dims.Call] = set()
    for atom in dims.atoms(dim):
        is_size = all(isinstance(variable, dims.Symbol) for variable in atom.variables)
        if isinstance(atom, dims.Call) and not is_size:
            found.update([atom] * (atom.function in ("//", "%")))
            found.update(divisions(atom.left), divisions(atom.right))
    return frozenset(found)


def inverse(perm: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(perm)), key=perm.__getitem__))


def _matching_groups(old: Shape, new: Shape) -> Iterator[tuple[slice, slice]]:
    """Cut both shapes wherever they have the same number of elements before the cut."""
    ends = {dims.product(new[:count]): count for count in range(len(new) + 1)}
    cuts = [(0, 0)]
    if 0 not in old:
        prefixes = ((count, dims.product(old[:count])) for count in range(len(old)))
        cuts += [(count, ends[size]) for count, size in prefixes if size in ends]
    for (a, b), (c, d) in itertools.pairwise([*cuts, (len(old), len(new))]):
        yield slice(a, c), slice(b, d)


def _cost(part: Scalar) -> int:
    if isinstance(part, Apply) and part.function in FUNCTIONS:
        return FUNCTIONS[part.function].cost
    if isinstance(part, Apply) and part.function == "saturate":
        return 4
    return 2 if isinstance(part, Load) else 0
