"""Moving a buffer into the place that it is copied to, so that the copy is not needed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tempra.lowering.formulas.lazy import Lazy, divisions, offset_of, unflatten
from tempra.lowering.kernels import Store
from tempra.symbolic import dims, scalar
from tempra.symbolic.buffer import Buffer, Role
from tempra.symbolic.dims import Dim, Shape

# Runs of elements must start at multiples of this, or kernels would lose their vector accesses.
ALIGNMENT_BYTES = 16


@dataclass(frozen=True)
class Relocation:
    """`source`, seen as a dense tensor of `shape`, lies in `destination` with these strides."""

    source: Buffer
    destination: Buffer
    shape: Shape
    strides: Shape
    start: Dim = 0

    def offset(self, old: Dim) -> Dim:
        return self.start + offset_of(unflatten(old, self.shape), self.strides)

    def formula(self, lazy: Lazy) -> Lazy:
        def moved(load: scalar.Load) -> scalar.Scalar:
            if load.buffer != self.source:
                return load
            return scalar.load(self.destination, self.offset(load.offset), load.mask)

        return lazy.with_loads(moved)

    def store(self, store: Store) -> Store:
        if store.buffer != self.source:
            return store
        offsets = Lazy(store.shape, scalar.index(self.offset(store.offset)), store.offsets.dtype)
        return Store(self.destination, offsets, store.values)

    def makes_redundant(self, copy: Store) -> bool:
        """Whether a store would copy each element onto itself."""
        access = copy.values.access
        return (
            access is not None
            and (access.buffer, copy.buffer) == (self.source, self.destination)
            and self.offset(access.offset) == copy.offset
        )

    def is_free_for(self, offset: Dim) -> bool:
        """Whether an access needs no more divisions afterwards."""
        return len(divisions(self.offset(offset))) <= len(divisions(offset))


def copied_buffer(store: Store) -> Buffer | None:
    """The activation that a store copies from, unchanged."""
    access = store.values.access
    if access is None or access.dtype != store.buffer.dtype or access.buffer == store.buffer:
        return None
    can_move = access.buffer.role is Role.ACTIVATION
    return (
        access.buffer if can_move and store.buffer.role in (Role.ACTIVATION, Role.OUTPUT) else None
    )


def relocation_for(copy: Store, others: Sequence[Store]) -> Relocation | None:
    """The move that makes a copy redundant, if there is one.

    A copy may take only a slice of its source. Then the `others` must copy the rest to the places
    beside it, or else the rest would overwrite what belongs there.
    """
    source = copied_buffer(copy)
    if source is None or (found := _matching_strides(copy, source)) is None:
        return None
    redundant = (x for x in dict.fromkeys([copy, *others]) if found.makes_redundant(x))
    covered = dims.total(dims.product(store.shape) for store in redundant)
    starts = (found.start, *found.strides[:-1])
    is_aligned = all(
        dims.multiple(x) * source.dtype.itemsize % ALIGNMENT_BYTES == 0 for x in starts
    )
    return found if covered == source.size and is_aligned else None


def _matching_strides(copy: Store, source: Buffer) -> Relocation | None:
    pairs: list[tuple[Dim, Dim]] = []  # each axis's stride in the source and in the destination
    for axis, extent in enumerate(copy.shape):
        old, new = copy.values.stride(axis), copy.stride(axis)
        if extent != 1:
            if old is None or new is None or not dims.at_most(0, old) or old == 0:
                return None
            pairs.append((old, new))
    pairs.sort(key=lambda pair: -dims.evaluate(pair[0], lambda symbol: max(symbol.typical, 2)))
    if not pairs or pairs[-1] != (1, 1):
        return None
    shape: list[Dim] = []
    strides: list[Dim] = []
    span = source.size
    for old, new in pairs:
        if span % old != 0:
            return None
        extent, span = span // old, old
        if strides and strides[-1] == extent * new:  # The two axes are one run in both buffers.
            extent *= shape.pop()
            strides.pop()
        shape.append(extent)
        strides.append(new)
    assert copy.values.access is not None
    unshifted = Relocation(source, copy.buffer, tuple(shape), tuple(strides))
    start = copy.offset - unshifted.offset(copy.values.access.offset)
    if not all(isinstance(variable, dims.Symbol) for variable in dims.variables(start)):
        return None
    return Relocation(source, copy.buffer, tuple(shape), tuple(strides), start)
