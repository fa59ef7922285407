"""Making gathers cheaper: a gathered vector takes a load for each lane, and often a division."""

from __future__ import annotations

from dataclasses import replace

from tempra.backends.cpu.llvm.routine import Routine
from tempra.lowering.formulas.lazy import Lazy, digits_of, flatten, stored_in, unflatten
from tempra.lowering.kernel_graph import KernelBuilder
from tempra.lowering.kernels import Kernel, Store
from tempra.symbolic import dims, scalar
from tempra.symbolic.dims import Atom, Dim
from tempra.symbolic.dtypes import I64
from tempra.symbolic.scalar import Load, Scalar

MANY_ROWS = 16  # From this many rows on, a table pays for being filled.
_MANY_PLANES = 8  # From this many on, the planes of an image fill most lanes of a vector.


def is_read_in_order(values: Lazy, axis: int) -> bool:
    """Whether no load would be a gather, with the lanes along that axis."""
    return all(dims.stride(load.offset, values.axes[axis]) in (0, 1) for load in values.loads)


def with_tables_of_indices(f: Routine, store: Store) -> Store:
    """Work out once, in scratch memory, the indices along the last axis that all rows share."""
    values, last = store.values, store.values.axes[-1]
    if values.reductions or dims.typical(dims.product(values.shape[:-1])) < MANY_ROWS:
        return store

    def is_shared(atom: Atom) -> bool:
        return atom is not last and scalar.free_axes(scalar.index(atom.dim)) == {last}

    # An index that divides by a number costs less than loading it, and may even be contiguous.
    shared = dict.fromkeys(
        atom
        for load in values.loads
        for atom in dims.atoms(load.offset)
        if is_shared(atom) and not _is_quotient_or_remainder(atom)
    )
    tables = {atom: f.scratch(last.extent, I64) for atom in shared}
    if not tables:
        return store
    with f.unless_done(0):
        for column in f.vectors(last.extent):
            for atom, table in tables.items():
                f.store(table, column, scalar.substitute(scalar.index(atom.dim), {last: column}))

    def looked_up(load: Load) -> Scalar:
        def factor(atom: Atom) -> Dim:
            if atom not in tables:
                return atom.dim
            return scalar.indirect(scalar.load(tables[atom], last.dim), load.buffer.size)

        terms = (n * dims.product(map(factor, atoms)) for atoms, n in dims.terms(load.offset))
        return scalar.load(load.buffer, dims.total(terms), load.mask)

    return replace(store, values=values.with_loads(looked_up))


def _is_quotient_or_remainder(atom: Atom) -> bool:
    if not isinstance(atom, dims.Call):
        return False
    return atom.function in ("//", "%") and isinstance(atom.right, int)


def with_planes_interleaved(builder: KernelBuilder, kernel: Kernel) -> Kernel:
    """Let a kernel that samples all the planes of an image alike read a copy with channels last."""
    if not _samples(kernel.result.values) or kernel.other_results:
        return kernel
    # A user, such as a scatter, may have flattened the result, which hides its planes.
    whole = kernel.result.values
    shape = [size for axis in range(len(whole.shape)) for size in digits_of(whole, axis)]
    result = kernel.result.viewed(lambda lazy: lazy.reshaped(*shape))
    values, samples = result.values, _samples(result.values)

    def interleaved(load: Load) -> Scalar:
        if load not in samples or not (found := _planes(values, load)):
            return load
        channel, shape = found
        image, _, pixel = unflatten(load.offset - channel.dim * shape[2], shape)
        source = replace(stored_in(load.buffer, shape), nodes=values.nodes)
        copy = builder.store(source, (0, 2, 1), load.dtype).access
        assert copy is not None
        offset = flatten((image, pixel, channel.dim), (shape[0], shape[2], shape[1]))
        return scalar.load(copy.buffer, offset, load.mask)

    return replace(kernel, result=replace(result, values=values.with_loads(interleaved)))


def _samples(values: Lazy) -> set[Load]:
    """The loads inside reductions whose places come from data."""
    parts = (part for each in values.reductions for part in scalar.walk(each.body))
    return {part for part in parts if isinstance(part, Load) and part.position.operands}


def _planes(values: Lazy, load: Load) -> tuple[dims.Axis, dims.Shape] | None:
    """The axis that picks a plane, and the buffer's shape as [images, planes, pixels]."""
    strides = {axis: dims.stride(load.offset, axis) for axis in values.axes}
    if 1 in strides.values():
        return None
    for axis, pixels in strides.items():
        if pixels is None or pixels == 0 or dims.typical(axis.extent) < _MANY_PLANES:
            continue
        if not all(isinstance(variable, dims.Symbol) for variable in dims.variables(pixels)):
            continue
        shape = (load.buffer.size // (axis.extent * pixels), axis.extent, pixels)
        in_first_plane = unflatten(load.offset - axis.dim * pixels, shape)[1] == 0
        if in_first_plane and dims.product(shape) == load.buffer.size:
            return axis, shape
    return None
