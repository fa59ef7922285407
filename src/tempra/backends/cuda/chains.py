"""Staged kernels that one template can run together."""

from __future__ import annotations

from dataclasses import replace

from tempra.backends.cuda.kernels.matmul import PackedMatmul
from tempra.backends.cuda.targets import Architecture
from tempra.lowering.kernel_graph import KernelGraph
from tempra.lowering.kernels import Kernel
from tempra.scheduling.normalizations import RowStatistics
from tempra.symbolic import dims

SMALL_RESULTS = 8192  # of a product, for each processor
LONGEST_UNSPLIT = 2048  # A deeper product of few rows needs split-K.


def with_statistics_joined(graph: KernelGraph, gpu: Architecture) -> list[Kernel]:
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
