"""Merge neighbouring loops that share work into one kernel with several results.

A chunk's mean and its variance then read the chunk once, and an LSTM's two states take one launch.
"""

from __future__ import annotations

from dataclasses import replace

from tempra.lowering.kernel_graph import KernelGraph
from tempra.lowering.kernels import Kernel, LoopKernel, Store
from tempra.scheduling.context import PassContext
from tempra.symbolic import dims, scalar
from tempra.symbolic.scalar import Load, Scalar

MOST_RESULTS = 6


def merge_siblings(graph: KernelGraph, context: PassContext) -> KernelGraph:
    if not context.constraints.merges_kernels:
        return graph
    kernels: list[Kernel] = []
    for kernel in graph.kernels:
        if kernels and (merged := _merged(kernels[-1], kernel)):
            kernels[-1] = merged
        else:
            kernels.append(kernel)
    return graph.with_kernels(kernels)


def _merged(first: Kernel, second: Kernel) -> Kernel | None:
    if not (isinstance(first, LoopKernel) and isinstance(second, LoopKernel)):
        return None
    shape = first.result.shape
    if first.runs_at_load or second.runs_at_load or len(first.results) >= MOST_RESULTS:
        return None
    if [n for n in shape if n != 1] != [n for n in second.result.shape if n != 1]:
        return None
    if not {*first.reads, *first.writes}.isdisjoint(second.writes):
        return None
    store = _forwarded(first, second.result.viewed(lambda lazy: lazy.reshaped(*shape)))
    earlier = {part for x in first.results for part in x.values.parts}
    shared = (x for x in store.values.loads if x in earlier and not x.buffer.is_constant)
    if (
        any(load.buffer in first.writes for load in store.values.loads)
        or next(shared, None) is None
        or _loops_of(store) != _loops_of(first.result)
    ):
        return None
    return first.with_results([*first.results, store])


def _forwarded(first: Kernel, store: Store) -> Store:
    """A store that takes what `first` writes at the same position from registers instead."""
    written = {(x.buffer, x.offset): x.values.value.to(x.buffer.dtype) for x in first.results}

    def forward(load: Load) -> Scalar:
        return written.get((load.buffer, load.offset), load) if load.mask is scalar.TRUE else load

    return replace(store, values=store.values.with_loads(forward))


def _loops_of(store: Store) -> tuple[object, ...]:
    """What decides a store's loops: its contiguous axis, and the axes that its reductions keep."""
    contiguous = [n for n in range(len(store.shape)) if store.stride(n) == 1]
    kept = {scalar.free_axes(reduction) for reduction in store.values.reductions}
    is_flat = dims.product(store.shape) == 1
    return contiguous * (not is_flat), kept
