"""Staged kernels that one template can run together."""

from __future__ import annotations

import itertools
from dataclasses import replace
from typing import TypeGuard

from tempra.backends.cuda.kernels.back_to_back import MOST_HELD, BackToBack, back_to_back_tactics
from tempra.backends.cuda.kernels.matmul import BAND, PackedMatmul
from tempra.backends.cuda.targets import Architecture
from tempra.lowering.kernel_graph import KernelGraph
from tempra.lowering.kernels import Kernel
from tempra.scheduling.normalizations import RowStatistics
from tempra.symbolic import dims, scalar
from tempra.symbolic.buffer import Role

SMALL_RESULTS = 8192  # of a product, for each processor
LONGEST_UNSPLIT = 2048  # A deeper product of few rows needs split-K.
FEW_ROWS, MOST_REPEATED_BYTES = 64, 2**16  # Every block computes the whole of the first product.
MOST_ENDS = 384  # Every block reads all the weights, which for wider ends outweigh the middle.
LEAST_MIDDLE_BYTES = 2**24


def chained(graph: KernelGraph, gpu: Architecture) -> list[Kernel]:
    return _with_products_joined(graph.with_kernels(_with_statistics_joined(graph, gpu)), gpu)


def _with_statistics_joined(graph: KernelGraph, gpu: Architecture) -> list[Kernel]:
    """At the sizes where it is small, the first product to need some statistics finds them."""
    forms = [[kernel] for kernel in graph.kernels]
    for number, statistics in enumerate(graph.kernels):
        if not isinstance(statistics, RowStatistics):
            continue
        first = graph.readers[statistics.result.buffer][0]
        product, (rows, depth) = graph.kernels[first], statistics.x.shape
        if not isinstance(product, PackedMatmul) or product.a.shape != (1, rows, depth):
            continue
        is_small = dims.is_at_most(rows * product.b.shape[2], SMALL_RESULTS * gpu.processors)
        is_short = depth in range(16, LONGEST_UNSPLIT + 1, 16)
        has_same_rows = product.a.reshaped(rows, depth).value is statistics.x.value
        if dims.typical(is_small) and is_short and has_same_rows:
            joined = replace(product, statistics=statistics.results, when=is_small)
            forms[number] = [replace(statistics, when=1 - is_small)]
            forms[first] = [joined, replace(product, when=1 - is_small)]
    return [kernel for each in forms for kernel in each if kernel.when != 0]


def _with_products_joined(graph: KernelGraph, gpu: Architecture) -> list[Kernel]:
    kernels = dict(enumerate(graph.kernels))
    numbers = (number for number, x in kernels.items() if not x.runs_at_load)
    for before, number in [*itertools.pairwise(numbers)]:
        first, second = kernels[before], kernels[number]
        if not (_is_plain(first) and _is_plain(second) and _feeds(first, second)):
            continue
        buffer = first.result.buffer
        is_stored = buffer.role is not Role.ACTIVATION or graph.readers[buffer] != [number]
        joined = BackToBack(second.result, first, second, is_stored, other_results=first.results)
        is_safe = {*joined.reads}.isdisjoint([buffer, *second.writes])
        if (
            is_safe
            and _is_worth_joining(joined)
            and back_to_back_tactics(joined, dims.typical, gpu)
        ):
            kernels[number] = joined
            del kernels[before]
    return [*kernels.values()]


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
    is_narrow = max(depth, columns) <= MOST_HELD and depth + columns <= MOST_ENDS
    return is_narrow and rows * middle * item >= LEAST_MIDDLE_BYTES
