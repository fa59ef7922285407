"""Staged kernels that one template can run together."""

from __future__ import annotations

import itertools
from dataclasses import replace
from typing import TypeGuard

from tempra.backends.cuda.kernels.back_to_back import MOST_COLUMNS, BackToBack, back_to_back_tactics
from tempra.backends.cuda.kernels.matmul import BAND, PackedMatmul
from tempra.backends.cuda.kernels.pooled_depthwise import with_pooling
from tempra.backends.cuda.kernels.row_statistics import CHUNK, ChunkSums
from tempra.backends.cuda.targets import Architecture
from tempra.lowering.formulas.bodies import reduced
from tempra.lowering.formulas.lazy import position_in, stored_in
from tempra.lowering.kernel_graph import KernelGraph
from tempra.lowering.kernels import TOTAL, ConvKernel, Kernel, LoopKernel, Store
from tempra.scheduling.normalizations import RowStatistics
from tempra.symbolic import dims, scalar
from tempra.symbolic.buffer import Buffer, Role
from tempra.symbolic.dtypes import F32
from tempra.symbolic.scalar import Scalar

SMALL_RESULTS = 8192  # of a product, for each processor
FEW_ROWS, MOST_REPEATED_BYTES = 64, 2**16  # Every block computes the whole of the first product.
# Every block reads all the weights, which for wider ends outweigh the middle. In 8 bits, a trip to
# memory costs half as much and the epilogue more, so it pays only for the narrowest.
MOST_DEPTH, MOST_ENDS = 192, {2: 384, 1: 128}
LEAST_MIDDLE_BYTES = 2**24


def chained(graph: KernelGraph, gpu: Architecture) -> list[Kernel]:
    graph = graph.with_kernels(_with_statistics_joined(graph, gpu))
    kernels = dict(enumerate(graph.kernels))
    numbers = (number for number, x in kernels.items() if not x.runs_at_load)
    for before, number in [*itertools.pairwise(numbers)]:
        joined: Kernel | None = None
        match kernels[before], kernels[number]:
            case ConvKernel(when=1, other_results=()) as conv, LoopKernel(when=1) as loop:
                joined = with_pooling(conv, loop)
            case first, second if _is_plain(first) and _is_plain(second) and _feeds(first, second):
                is_shared = graph.readers[first.result.buffer] != [number]
                joined = _back_to_back(first, second, is_shared, gpu)
        if joined:
            kernels[number] = joined
            del kernels[before]
    return [*kernels.values()]


def _with_statistics_joined(graph: KernelGraph, gpu: Architecture) -> list[Kernel]:
    """At the sizes where they are small, the products on both sides find some statistics."""
    forms = [[kernel] for kernel in graph.kernels]
    for number, loop in enumerate(graph.kernels):
        if not isinstance(loop, RowStatistics):
            continue
        (source,), rows = loop.x.loads, loop.x.shape[0]
        (before, *others), after = graph.writers[source.buffer], graph.readers[loop.writes[0]][0]
        (*_, writer), (*_, reader) = forms[before], forms[after]
        if others or not (isinstance(writer, PackedMatmul) and isinstance(reader, PackedMatmul)):
            continue
        is_small = dims.is_at_most(rows * reader.b.shape[2], SMALL_RESULTS * gpu.processors)
        if dims.typical(is_small) and _can_share_statistics(writer, loop, reader):
            sums, statistics = _in_chunks(loop)
            forms[before] = [replace(writer, chunk_sums=sums, when=is_small)]
            forms[after] = [replace(reader, statistics=statistics, when=is_small)]
            forms[number] = []
            for n in (before, number, after):
                forms[n].append(replace(graph.kernels[n], when=1 - is_small))
    return [kernel for each in forms for kernel in each if kernel.when != 0]


def _can_share_statistics(writer: PackedMatmul, loop: RowStatistics, reader: PackedMatmul) -> bool:
    """Whether one writes exactly these rows, and the other multiplies them."""
    shape = (1, *loop.x.shape)
    if writer.result.shape != shape or reader.a.shape != shape or shape[2] % CHUNK != 0:
        return False
    rows = loop.x.reshaped(*shape).access
    is_free = writer.when == reader.when == 1 and writer.gates == len(writer.writes) == 1
    written = scalar.load(writer.result.buffer, writer.result.offset)
    return is_free and rows is written and rows is reader.a.access


def _in_chunks(loop: RowStatistics) -> tuple[tuple[ChunkSums, ...], tuple[Store, ...]]:
    """The sums of chunks, and the same statistics as formulas of those."""
    (rows, width), (row,) = loop.x.shape, position_in(loop.result.shape)
    chunks, sums, totals = width // CHUNK, list[ChunkSums](), dict[Scalar, Scalar]()
    for total in dict.fromkeys(x for formula in loop.formulas for x in formula.reductions):
        name = f"{loop.result.buffer.name} chunks {len(sums)}"
        buffer = Buffer(Role.ACTIVATION, name, F32, rows * chunks)
        sums.append(
            ChunkSums(buffer, scalar.replace(total.body, {loop.x[row, total.axis.dim]: TOTAL}))
        )
        partial = stored_in(buffer, (rows, chunks))
        totals[total] = reduced("add", partial, (1,), lambda item: item)
    return tuple(sums), tuple(x.replacing(totals) for x in loop.results)


def _back_to_back(
    first: PackedMatmul, second: PackedMatmul, is_shared: bool, gpu: Architecture
) -> BackToBack | None:
    """`is_shared` says whether other kernels read the first's result."""
    buffer = first.result.buffer
    is_stored = is_shared or buffer.role is not Role.ACTIVATION
    joined = BackToBack(second.result, first, second, is_stored, other_results=first.results)
    is_safe = {*joined.reads}.isdisjoint([buffer, *second.writes])
    if is_safe and _is_worth_joining(joined) and back_to_back_tactics(joined, dims.typical, gpu):
        return joined
    return None


def _is_plain(kernel: Kernel) -> TypeGuard[PackedMatmul]:
    """Whether it is one matrix by weights of 8 or 16 bits, with one result."""
    return (
        isinstance(kernel, PackedMatmul)
        and (kernel.when, kernel.gates, len(kernel.writes), kernel.a.shape[0]) == (1, 1, 1, 1)
        and kernel.b.is_constant
        and not kernel.encoded
        and kernel.precision.itemsize <= 2
    )


def _feeds(first: PackedMatmul, second: PackedMatmul) -> bool:
    """Whether the second's operand is exactly what the first stores."""
    middle = first.result
    is_alike = first.precision == second.precision == middle.buffer.dtype
    is_whole = second.a.shape == middle.shape
    return is_alike and is_whole and second.a.access is scalar.load(middle.buffer, middle.offset)


def _is_worth_joining(kernel: BackToBack) -> bool:
    """If that saves a trip to memory that the cache cannot hold, or a launch beside little work."""
    (depth, middle, columns), item = kernel.widths, kernel.first.precision.itemsize
    rows = dims.typical(kernel.result.shape[1])
    if middle <= BAND:
        is_little = rows <= FEW_ROWS and depth * middle * item <= MOST_REPEATED_BYTES
        return is_little and not kernel.stores_middle
    is_narrow = (
        depth <= MOST_DEPTH and columns <= MOST_COLUMNS and depth + columns <= MOST_ENDS[item]
    )
    return is_narrow and rows * middle * item >= LEAST_MIDDLE_BYTES
