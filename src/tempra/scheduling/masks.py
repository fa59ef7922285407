"""Attention masks: skip the keys that they hide, and read them no more often than needed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from tempra.lowering.formulas.lazy import Lazy, Position, digits_of, pointwise, stored_in
from tempra.lowering.kernel_graph import KernelBuilder, KernelGraph
from tempra.lowering.kernels import TOTAL, AttentionKernel, Kernel, KeyRanges
from tempra.scheduling.context import PassContext
from tempra.symbolic import dims, scalar
from tempra.symbolic.buffer import Role
from tempra.symbolic.dims import Dim
from tempra.symbolic.dtypes import BOOL, I32
from tempra.symbolic.scalar import Apply, Scalar, apply, select

# Beside a score that is not hidden, a score this low has a weight of exactly zero.
HIDDEN = -1e30
LEAST_KEYS = 384  # With fewer, finding the ranges takes longer than they save.
LEAST_QUERIES = 16
MOST_COPIED_BYTES = 2**20


def bound_keys(graph: KernelGraph, context: PassContext) -> KernelGraph:
    """Give each query the range of keys that its mask leaves, however the model spells the mask.

    The ranges are found once for all the heads and layers that share a mask, and at load if the
    mask is constant.
    """

    def rewrite(kernel: Kernel, builder: KernelBuilder) -> None:
        if isinstance(kernel, AttentionKernel):
            kernel = replace(kernel, ranges=_key_ranges(kernel, builder))
        builder.add(kernel)

    return graph.rewritten(context.buffers, rewrite)


def _key_ranges(kernel: AttentionKernel, builder: KernelBuilder) -> KeyRanges | None:
    heads, queries, keys = (scores := kernel.scores).shape
    unmasked, hides, changes = _taken_apart(scores.value)
    reads_cache = any(load.buffer.role is Role.OUTPUT for load in kernel.k.loads)
    is_long = dims.typical(keys) >= LEAST_KEYS
    is_long &= reads_cache or dims.typical(queries) >= LEAST_QUERIES
    if not is_long or scores.axes[2] not in hides.variables:
        return None
    shape = (*digits_of(replace(scores, value=changes), 0), queries, keys)
    hidden, changed = (Lazy(scores.shape, x, BOOL).reshaped(*shape) for x in (hides, changes))
    distinct = dims.product(axis.extent for axis in scalar.free_axes(changed.value))
    if not changed.is_constant and 2 * dims.typical(distinct) > dims.typical(dims.product(shape)):
        return None  # Each head has a mask of its own, which this would read a second time.
    everything = scalar.index(keys).to(I32)

    def over_keys(function: str, element: Callable[[Dim, Scalar], Scalar]) -> Scalar:
        return scalar.reduce(function, keys, lambda j: element(j, scalar.index(j).to(I32)))

    def end(at: Position) -> Scalar:
        return over_keys("max", lambda j, number: select(hidden[*at, j], 0, number + 1))

    # A query whose keys are all hidden weighs them equally, so it visits every one.
    def stop(at: Position) -> Scalar:
        return select(apply("le", end(at), 0), everything, end(at))

    def start(at: Position) -> Scalar:
        first = over_keys("min", lambda j, number: select(hidden[*at, j], everything, number))
        return select(apply("le", end(at), 0), 0, first)

    def clear(at: Position) -> Scalar:
        return over_keys("min", lambda j, number: select(changed[*at, j], number, everything))

    def stored(bound: Callable[[Position], Scalar]) -> Lazy:
        return builder.store(pointwise(shape[:-1], bound)).reshaped(heads, queries)

    def stored_from_the_end(bound: Callable[[Position], Scalar]) -> Lazy:
        """So the small numbers that a tuner fills buffers with mean that nearly all keys count."""
        margin = stored(lambda at: everything - bound(at))
        return replace(margin, value=everything - margin.value)

    bounds = stored(start), stored_from_the_end(stop), stored_from_the_end(clear)
    return KeyRanges(*bounds, replace(scores, value=unmasked))


def _taken_apart(score: Scalar) -> tuple[Scalar, Scalar, Scalar]:
    """A score without its masks, whether they hide the key, and whether they change it at all."""
    hides = changes = scalar.FALSE
    while isinstance(score, Apply):
        inner = [x for x in score.arguments if TOTAL in scalar.walk(x)]
        others = [x for x in score.arguments if x not in inner]
        if len(inner) != 1:
            break
        if score.function == "add":
            here, differs = apply("le", others[0], HIDDEN), ~apply("eq", others[0], 0)
        elif score.function == "select" and inner[0] is not score.arguments[0]:
            differs = ~others[0] if inner[0] is score.arguments[1] else others[0]
            here = differs & apply("le", others[1], HIDDEN)
        else:
            break
        score, hides, changes = inner[0], apply("or", hides, here), apply("or", changes, differs)
    return score, hides, changes


def copy_shared_masks(graph: KernelGraph, context: PassContext) -> KernelGraph:
    """Copy a small input that many layers' scores read, where reading an input has a price.

    In a CUDA graph, each kernel that reads an input must be patched when the caller's address
    changes. That costs the host more than one copy costs the GPU.
    """
    if not context.constraints.patches_inputs:
        return graph
    scores = [kernel.scores for kernel in graph.kernels if isinstance(kernel, AttentionKernel)]
    readers = Counter(x for lazy in scores for x in dict.fromkeys(y.buffer for y in lazy.loads))
    builder = KernelBuilder(context.buffers)
    copies = {
        buffer: builder.store(stored_in(buffer, (buffer.size,)), [0]).loads[0].buffer
        for buffer, count in readers.items()
        if buffer.role is Role.INPUT and count > 2
        if dims.typical(buffer.bytes) <= MOST_COPIED_BYTES
    }

    def from_copy(load: scalar.Load) -> Scalar:
        return scalar.load(copies.get(load.buffer, load.buffer), load.offset, load.mask)

    for kernel in graph.kernels:
        if copies and isinstance(kernel, AttentionKernel):
            kernel = kernel.mapped(lambda lazy: lazy.with_loads(from_copy))
        builder.add(kernel)
    return graph.with_kernels(builder.kernels)
