"""Matrix-vector products, which read each weight once and so run at the speed of memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tempra.backends.cuda.kernels.loops import LoopTactic, store_all, terms_of
from tempra.backends.cuda.kernels.tactic import Size, power_of_two_above
from tempra.backends.cuda.targets import Architecture
from tempra.backends.cuda.triton.writer import Writer
from tempra.lowering.kernels import Kernel
from tempra.lowering.matvec import MatvecKernel
from tempra.symbolic import dims, scalar
from tempra.symbolic.dims import Dim
from tempra.symbolic.scalar import Load, Reduction

USUAL_BYTES = 128  # of weights in each thread's registers
MOST_BYTES = 512
SMALL_BYTES = 2**22  # of all the weights


@dataclass(frozen=True, kw_only=True)
class WholeColumns(LoopTactic):
    """Each block computes `length` results, from whole columns of the weights.

    It lets the next kernel start at once, and loads its weights before it waits for the previous
    one. So the weights of several kernels are on their way at any time, and memory never idles.
    """

    def write(self, kernel: Kernel, out: Writer) -> Dim:
        (count,) = kernel.result.shape
        out.launch_dependents()
        result = out.tile("n", count, f"{out.program} * {self.length}", self.length, "rows")
        values = [out.specialized(formula[(result,)]) for formula in kernel.formulas]
        sums = [part for part in scalar.walk(*values) if isinstance(part, Reduction)]
        tiles = {
            extent: out.tile(f"k{number}", extent, "0", _span(extent), "columns")
            for number, extent in enumerate(dict.fromkeys(x.axis.extent for x in sums))
        }
        terms = [scalar.substitute(x.body, {x.axis: tiles[x.axis.extent]}) for x in sums]
        out.streamed = {load.buffer for load in _weights(kernel)}
        for value in (*terms, *values):
            out.preload(value, weights_only=True)
        out.wait_for_previous_kernel()
        for value in (*terms, *values):
            out.preload(value, weights_only=False)

        def items(reduction: Reduction) -> str:
            extent, rows = reduction.axis.extent, self.length if scalar.free_axes(reduction) else 1
            return terms_of(out, reduction, tiles[extent], (rows, _span(extent)))

        products = [x for x in sums if scalar.free_axes(x)]
        for x in (x for x in sums if x not in products):  # those of a normalization
            out.define(x, out.let(f"intrinsics.row_{x.function}({items(x)})"))
        if len(products) == 2 and products[0].axis is products[1].axis:  # They share barriers.
            both = out.let(f"intrinsics.two_row_sums({items(products[0])}, {items(products[1])})")
            out.define(products[0], f"{both}[0]")
            out.define(products[1], f"{both}[1]")
        else:
            for x in products:
                out.define(x, out.let(f"intrinsics.row_add({items(x)})"))
        store_all(out, kernel, [result], (self.length, 1))
        return self.blocks(kernel)


def _span(extent: Dim) -> int:
    return power_of_two_above(dims.typical(extent))


def _weights(kernel: Kernel) -> dict[Load, int]:
    """The loads that differ for each result and each term, with the padded length of their sums."""
    return {
        load: _span(reduction.axis.extent)
        for formula in kernel.formulas
        for reduction in formula.reductions
        for load in scalar.walk(reduction.body)
        if isinstance(load, Load) and load.buffer.is_constant and len(scalar.free_axes(load)) > 1
    }


def matvec_tactics(kernel: MatvecKernel, size: Size, gpu: Architecture) -> Sequence[WholeColumns]:
    count, weights = size(kernel.result.shape[0]), _weights(kernel)
    each = max(sum(span * load.dtype.itemsize for load, span in weights.items()), 1)
    widest = max((span * load.dtype.itemsize for load, span in weights.items()), default=1)

    def held(tactic: WholeColumns) -> float:
        return tactic.length * each / (32 * tactic.warps)

    def misfit(tactic: WholeColumns) -> float:
        idle = max(gpu.processors * tactic.length / max(count, 1), 1)
        ratios = held(tactic) / USUAL_BYTES, idle, (tactic.warps / min(most_warps, 8)) ** 0.7
        return sum(abs(math.log2(ratio)) for ratio in ratios)

    # Unless each thread has 16 bytes of a column, operands pass through shared memory.
    most_warps = min(max(widest // (32 * 16), 1), 16)
    tactics = [
        WholeColumns(length=length, warps=warps)
        for length in (1, 2, 4, 8, 16, 32)
        for warps in (16, 8, 4, 2, 1)
        if warps <= most_warps
    ]
    best, *others = sorted([x for x in tactics if held(x) <= MOST_BYTES] or tactics[:1], key=misfit)
    # Small weights are all latency, which falls with each thread's share of a single column.
    spread = WholeColumns(length=1, warps=min(4 * most_warps, 16))
    return [*dict.fromkeys([best, *[spread] * (count * each <= SMALL_BYTES), *others])]
