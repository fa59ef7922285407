"""Fuse a gated activation into the product that makes its inputs.

A gated MLP multiplies one product's activation by another product, and an LSTM combines four
slices of one. Either becomes a single product whose epilogue has a sum for each gate, so the gates
never reach memory.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from tempra.lowering.formulas.lazy import Lazy, position_in
from tempra.lowering.kernel_graph import KernelGraph
from tempra.lowering.kernels import TOTAL, Kernel, LoopKernel, MatmulKernel, Store
from tempra.scheduling.context import PassContext
from tempra.symbolic import dims, scalar
from tempra.symbolic.buffer import Role
from tempra.symbolic.dims import Dim
from tempra.symbolic.scalar import Argument, Scalar

GATE_COUNTS = (2, 4)
GATE_COLUMNS = 8  # A gate's width is a multiple of this, as a tensor core's result is.


def fuse_gates(graph: KernelGraph, context: PassContext) -> KernelGraph:
    if not context.constraints.merges_kernels:
        return graph
    kernels = dict(enumerate(graph.kernels))
    for number, product in enumerate(graph.kernels):
        buffer = product.result.buffer
        readers = graph.readers.get(buffer, ())
        if (
            not isinstance(product, MatmulKernel)
            or kernels[number] is not product
            or product.precision.itemsize == 1
            or not product.b.is_constant
            or buffer.role is not Role.ACTIVATION
            or len(readers) != 1
            or len(graph.writers[buffer]) != 1
        ):
            continue
        # The product moves down to its reader, so nothing in between may update what it reads.
        if any(kernel.is_update for kernel in graph.kernels[number : readers[0]]):
            continue
        if fused := _fused(product, kernels[readers[0]]):
            kernels[readers[0]] = fused
            del kernels[number]
    return graph.with_kernels(kernels.values())


def gate_column(place: Dim, kernel: MatmulKernel) -> Dim:
    """Which column of the weights is multiplied at a place, once staging has gates take turns.

    A thread has the same place in every group of 8 columns, so it gets all gates of its results.
    """
    group, size = place // GATE_COLUMNS, GATE_COLUMNS
    return (
        group % kernel.gates * kernel.result.shape[2] + group // kernel.gates * size + place % size
    )


def gate_place(gate: int, column: Dim, gates: int) -> Dim:
    """The inverse of `gate_column`, for a column of one gate."""
    group, within = column // GATE_COLUMNS, column % GATE_COLUMNS
    return (group * gates + gate) * GATE_COLUMNS + within if gates > 1 else column


def _fused(product: MatmulKernel, reader: Kernel) -> MatmulKernel | None:
    if isinstance(reader, LoopKernel) and not any(x.reductions for x in reader.formulas):
        found = (_with_sliced_gates(product, reader, gates) for gates in GATE_COUNTS)
        fused = next(filter(None, found), None)
    elif isinstance(reader, MatmulKernel) and reader.gates == 1:
        fused = _side_by_side(product, reader)
    else:
        return None
    if fused is None or product.result.buffer in fused.reads:
        return None
    return fused if dims.multiple(fused.result.shape[2]) % GATE_COLUMNS == 0 else None


def _with_sliced_gates(product: MatmulKernel, loop: Kernel, gates: int) -> MatmulKernel | None:
    """The loop's stores as the epilogue, if each position reads one column of every slice."""
    batch, rows, columns = product.result.shape
    shape = (batch, rows, columns // gates)
    if dims.product(loop.result.shape) * gates != dims.product(product.result.shape):
        return None
    b, m, n = position_in(shape)
    sums = dict(_written(product, (b, m, gate * shape[2] + n), gate) for gate in range(gates))
    stores = (store.viewed(lambda lazy: lazy.reshaped(*shape)) for store in loop.results)
    results = [_reading(product, sums, store) for store in stores]
    return replace(product.with_results(results), gates=gates)


def _side_by_side(first: MatmulKernel, second: MatmulKernel) -> MatmulKernel | None:
    """One product with both products' weights, if they multiply the same operand."""
    traits = [
        (x.a.shape, x.a.value, x.b.shape, x.b.is_constant, x.precision, x.tf32)
        for x in (first, second)
    ]
    encoded = first.encoded and second.encoded and first.encoded.beside(second.encoded)
    if traits[0] != traits[1] or (not encoded and (first.encoded or second.encoded)):
        return None
    batch, depth, columns = first.b.shape
    b, k, n = position_in((batch, depth, 2 * columns))
    later = scalar.guarded(scalar.less(columns - 1, n), second.b[b, k, n - columns], 0)
    value = scalar.guarded(scalar.less(n, columns), first.b[b, k, n], later)
    weights = Lazy(
        (batch, depth, 2 * columns), value, second.b.dtype, first.b.nodes + second.b.nodes
    )
    sums = dict([_written(first, position_in(first.result.shape), 0)])
    result = second.result.replacing({TOTAL: Argument(TOTAL.dtype, 1)})
    result = _reading(first, sums, result)
    return replace(second, result=result, b=weights, gates=2, encoded=encoded)


def _written(product: MatmulKernel, position: tuple[Dim, ...], gate: int) -> tuple[Dim, Scalar]:
    """Where the product stores an element, and that element in terms of one gate's sum."""
    offset, value = product.result.at(position)[0], product.result.values[position]
    return offset, scalar.replace(value, {TOTAL: Argument(TOTAL.dtype, gate)})


def _reading(product: MatmulKernel, sums: Mapping[Dim, Scalar], store: Store) -> Store:
    """A store that takes the product's elements from its sums, not from memory."""
    buffer = product.result.buffer
    values = store.values.with_loads_computed(
        lambda load: sums.get(load.offset) if load.buffer == buffer else None
    )
    return replace(store, values=replace(values, nodes=product.result.values.nodes + values.nodes))
