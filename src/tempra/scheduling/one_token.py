"""Kernels of their own for a decoder's run on one token, which is all weights and latency.

Its products become matrix-vector loops. A loop's sums are formulas, so the normalization before one
and the rotary embedding after it can be inlined, and a layer takes half as many launches.
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from tempra.lowering.formulas.lazy import Lazy, position_in
from tempra.lowering.kernel_graph import KernelGraph, SpecialCase
from tempra.lowering.kernels import AttentionKernel, Kernel, LoopKernel, MatmulKernel, Store
from tempra.lowering.matvec import MatvecKernel, column_sum
from tempra.scheduling.context import PassContext
from tempra.scheduling.gates import gate_place
from tempra.symbolic import dims, scalar
from tempra.symbolic.buffer import Buffer, Role
from tempra.symbolic.dims import Dim, Symbol
from tempra.symbolic.dtypes import F32
from tempra.symbolic.scalar import Scalar

LONGEST_SUM = 2**14  # A block keeps whole columns of the weights in registers.
MOST_INLINED_COST = 24  # Every block computes the whole of the row that it multiplies.


def specialize_for_one_token(graph: KernelGraph, context: PassContext) -> KernelGraph:
    if not graph.caches or not context.constraints.merges_kernels:
        return graph
    if (sizes := token_sizes(graph)) is None:
        return graph
    # Activations of its own keep this version out of the other's lifetimes.
    suffix = "'" * bool(sizes)
    kernels = [_specialized(x, sizes, suffix) for x in graph.kernels if not x.runs_at_load]
    if all(cache.past.shape != cache.present.shape for cache in graph.caches):
        # A cache that grows has no unused keys, so finding their range is not worth a launch.
        kernels = [
            replace(x, ranges=None) if isinstance(x, AttentionKernel) else x for x in kernels
        ]
    special = _with_rows_inlined(_without_unused(graph.with_kernels(kernels)))
    special = special.with_kernels(_as_matvec(x) if _is_matvec(x) else x for x in special.kernels)
    kernels = [*_with_readers_inlined(special).kernels]
    if not sizes:
        return graph.with_kernels([*(x for x in graph.kernels if x.runs_at_load), *kernels])
    return replace(graph, special_case=SpecialCase(sizes, tuple(kernels)))


def token_sizes(graph: KernelGraph) -> dict[Symbol, int] | None:
    """The sizes at which most products with weights have one row, if there are any."""
    products = (x for x in graph.kernels if isinstance(x, MatmulKernel) and x.b.is_constant)
    counts = Counter(x.a.shape[1] for x in products if not x.runs_at_load)
    rows = max(counts, key=counts.__getitem__, default=0)
    sizes = {x: 1 for x in dims.atoms(rows) if isinstance(x, Symbol) and x.low <= 1 <= x.high}
    return sizes if dims.substitute(rows, {**sizes}) == 1 else None  # type: ignore[dict-item]


def _specialized(kernel: Kernel, sizes: Mapping[Symbol, int], suffix: str) -> Kernel:
    values: dict[dims.Atom, Dim] = dict(sizes.items())

    def own(buffer: Buffer) -> Buffer:
        if buffer.role is not Role.ACTIVATION:
            return buffer
        return replace(buffer, name=buffer.name + suffix, size=dims.substitute(buffer.size, values))

    def formula(lazy: Lazy) -> Lazy:
        lazy = lazy.view(tuple(dims.substitute(n, values) for n in lazy.shape), lambda at: at)
        lazy = replace(lazy, value=scalar.substitute(lazy.value, values))
        return lazy.with_loads(lambda x: scalar.load(own(x.buffer), x.offset, x.mask))

    return kernel.mapped(formula, lambda x: Store(own(x.buffer), formula(x.offsets), x.values))


def _without_unused(graph: KernelGraph) -> KernelGraph:
    read: set[Buffer] = set()
    kept = []
    for kernel in reversed(graph.kernels):
        if any(x in read or x.role is not Role.ACTIVATION for x in kernel.writes):
            kept.append(kernel)
            read.update(kernel.reads)
    return graph.with_kernels(reversed(kept))


def _is_matvec(kernel: Kernel) -> bool:
    return (
        isinstance(kernel, MatmulKernel)
        and kernel.b.is_constant
        and kernel.precision.itemsize > 1
        and kernel.a.shape[:2] == (1, 1)
        and kernel.a.shape[2] in range(2, LONGEST_SUM + 1)
    )


def _as_matvec(product: Kernel) -> MatvecKernel:
    assert isinstance(product, MatmulKernel)
    count = product.result.shape[2]
    (column,) = position_in((count,))
    sums: dict[Scalar, Scalar] = {
        scalar.Argument(F32, gate): column_sum(product, gate_place(gate, column, product.gates))
        for gate in range(product.gates)
    }
    stores = (x.viewed(lambda lazy: lazy.reshaped(count)) for x in product.results)
    first, *others = (
        replace(x, values=Lazy((count,), value, x.values.dtype, product.nodes))
        for x in stores
        for value in [scalar.replace(x.values.value, sums)]
    )
    return MatvecKernel(first, other_results=tuple(others))


def _with_rows_inlined(graph: KernelGraph) -> KernelGraph:
    """Compute a loop, such as a normalization, within the products that take it as their row."""
    kernels = dict(enumerate(graph.kernels))
    for number, loop in enumerate(graph.kernels):
        if not isinstance(loop, LoopKernel) or not (row := _whole_result(graph, number, loop)):
            continue
        buffer, readers = loop.result.buffer, graph.readers[loop.result.buffer]
        is_simple = row.cost <= MOST_INLINED_COST and all(
            not scalar.free_axes(x) and x.dtype == F32 and x.axis.extent in range(LONGEST_SUM + 1)
            for x in row.reductions
        )
        products = {n: x for n in readers if isinstance(x := kernels[n], MatmulKernel)}
        if not is_simple or len(products) < len(readers):
            continue
        inlined = {n: replace(x, a=_reading(x.a, buffer, row)) for n, x in products.items()}
        if all(_is_matvec(x) and buffer not in x.reads for x in inlined.values()):
            kernels |= inlined
            del kernels[number]
    return graph.with_kernels(kernels.values())


def _with_readers_inlined(graph: KernelGraph) -> KernelGraph:
    """Compute a product's results in the loops that read them, if none is then computed twice."""
    kernels = dict(enumerate(graph.kernels))
    for number, product in enumerate(graph.kernels):
        if not isinstance(product, MatvecKernel):
            continue
        if not (sums := _whole_result(graph, number, kernels[number])):
            continue
        buffer = product.result.buffer
        loops = {n: _reading_once(kernels[n], buffer) for n in graph.readers[buffer]}
        if sum(_loads_in(x, buffer) for x in loops.values()) > dims.typical(buffer.size):
            continue
        for n, loop in loops.items():
            flat = loop.mapped(_flat, lambda x: replace(x, offsets=_flat(x.offsets)))
            fused = flat.mapped(functools.partial(_reading, buffer=buffer, elements=sums))
            kernels[n] = MatvecKernel(fused.result, other_results=fused.other_results)
        del kernels[number]
    return graph.with_kernels(kernels.values())


def _whole_result(graph: KernelGraph, number: int, kernel: Kernel) -> Lazy | None:
    """The formula of each element of a kernel's buffer, if its readers could compute that."""
    buffer = kernel.result.buffer
    if kernel.other_results or buffer.role is not Role.ACTIVATION or buffer not in graph.readers:
        return None
    store = kernel.result.viewed(_flat)
    is_dense = store.shape == (buffer.size,) and store.offset == position_in(store.shape)[0]
    later = (n for x in (*kernel.reads, buffer) for n in graph.writers.get(x, ()) if n != number)
    is_settled = len(graph.writers[buffer]) == 1 and all(n < number for n in later)
    return store.values if is_dense and is_settled and isinstance(buffer.size, int) else None


def _flat(lazy: Lazy) -> Lazy:
    return lazy.reshaped(dims.product(lazy.shape))


def _reading(lazy: Lazy, buffer: Buffer, elements: Lazy) -> Lazy:
    """A formula that computes a buffer's elements where it loaded them."""
    lazy = lazy.with_loads_computed(lambda x: elements[(x.offset,)] if x.buffer == buffer else None)
    return replace(lazy, nodes=tuple(dict.fromkeys(elements.nodes + lazy.nodes)))


def _reading_once(loop: Kernel, buffer: Buffer) -> Kernel:
    """A loop in the form that loads least. One that turns pairs then stores both of a pair."""
    return min([loop, *_in_pairs(loop)], key=lambda form: _loads_in(form, buffer))


def _in_pairs(loop: Kernel) -> Iterator[Kernel]:
    shape = loop.result.shape
    if not isinstance(loop, LoopKernel) or not shape or dims.multiple(shape[-1]) % 2:
        return
    half = shape[-1] // 2

    def member(step: int, first: Dim) -> Callable[[Lazy], Lazy]:
        return lambda x: x.view((*shape[:-1], half), lambda at: (*at[:-1], at[-1] * step + first))

    for members in ((member(1, 0), member(1, half)), (member(2, 0), member(2, 1))):
        yield loop.with_results([x.viewed(view) for x in loop.results for view in members])


def _loads_in(loop: Kernel, buffer: Buffer) -> float:
    """How many elements a loop loads from a buffer, or infinity if it cannot compute them."""
    count = dims.product(loop.result.shape)
    loads = {x for formula in loop.formulas for x in formula.loads if x.buffer == buffer}
    is_plain = isinstance(loop, LoopKernel) and not any(x.reductions for x in loop.formulas)
    is_direct = all(x.mask is scalar.TRUE and not x.position.operands for x in loads)
    return count * len(loads) if is_plain and is_direct and isinstance(count, int) else math.inf
