"""Keep a decoder's lengths in device memory, so that one CUDA graph serves every position.

Only the first kernel takes them as arguments, and so it alone is patched from token to token.
"""

from __future__ import annotations

from dataclasses import replace

from tempra.graph.primitives import replaced
from tempra.lowering.formulas.lazy import Position, pointwise
from tempra.lowering.kernel_graph import DeviceLengths, KernelGraph
from tempra.lowering.kernels import Kernel, LoopKernel, Store
from tempra.program.records import CAPACITY
from tempra.scheduling.context import PassContext
from tempra.scheduling.one_token import token_sizes
from tempra.symbolic import dims, scalar
from tempra.symbolic.buffer import Buffer, Role
from tempra.symbolic.dims import Symbol
from tempra.symbolic.dtypes import I64


def store_lengths(graph: KernelGraph, context: PassContext) -> KernelGraph:
    if not graph.caches or not context.constraints.patches_inputs:
        return graph
    if not (symbols := _lengths(graph)):
        return graph

    def length(at: Position) -> scalar.Scalar:
        value: scalar.Scalar = scalar.index(symbols[0].dim)
        for number, symbol in enumerate(symbols[1:]):
            value = scalar.select(scalar.less(number, at[0]), scalar.index(symbol.dim), value)
        return value

    buffer = Buffer(Role.STATE, "lengths", I64, len(symbols))
    first = LoopKernel(Store.strided(buffer, (1,), pointwise((len(symbols),), length)))
    graph = replace(graph, lengths=DeviceLengths(buffer, symbols))
    return graph.in_each_case(lambda kernels: [first, *kernels])


def _lengths(graph: KernelGraph) -> tuple[Symbol, ...]:
    """The dimensions that may change from one token to the next, such as a mask's width."""
    others = [size for cache in graph.caches for size in replaced(cache.past.shape, cache.axis)]
    steady = {CAPACITY, *(token_sizes(graph) or ())}.union(*map(dims.variables, others))
    return tuple(sorted(set().union(*map(symbols_of, graph.kernels)) - steady, key=str))


def symbols_of(kernel: Kernel) -> set[Symbol]:
    formulas = (*kernel.formulas, *(store.offsets for store in kernel.results))
    used = (x.value.variables.union(*map(dims.variables, x.shape)) for x in formulas)
    return {x for variables in used for x in variables if isinstance(x, Symbol)}
