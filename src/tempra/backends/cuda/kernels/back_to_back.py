"""Two products back to back, with what lies between them kept on chip.

That suits an MLP over few channels, one bottleneck's last convolution with the next one's first,
and the two small layers of a squeeze-and-excitation.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tempra.backends.cuda.kernels.matmul import (
    BAND,
    PackedMatmul,
    dot,
    finished,
    operand_tile,
    sums_in_pieces,
    zero_sums,
)
from tempra.backends.cuda.kernels.tactic import Size, Tactic, power_of_two_above
from tempra.backends.cuda.targets import Architecture
from tempra.backends.cuda.triton.writer import Writer
from tempra.lowering.formulas.lazy import Lazy
from tempra.lowering.kernels import Kernel
from tempra.symbolic import dims, scalar
from tempra.symbolic.buffer import Buffer
from tempra.symbolic.dims import Dim

MOST_COLUMNS = 256  # whose sums a block holds


@dataclass(frozen=True)
class BackToBack(Kernel):
    """Its results are the second product's and then the first's, which is the second's operand."""

    first: PackedMatmul
    second: PackedMatmul
    stores_middle: bool

    @property
    def operands(self) -> tuple[Lazy, ...]:
        return self.first.a, self.first.b, self.second.b

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return super().writes[: 1 + self.stores_middle]

    @property
    def multiplications(self) -> Dim:
        return self.first.multiplications + self.second.multiplications

    @property
    def arithmetic(self) -> str:
        return self.first.arithmetic

    @property
    def widths(self) -> list[int]:
        """Of the operand, of the middle and of the result."""
        return [dims.typical(x) for x in (*self.first.b.shape[1:], self.second.b.shape[2])]


@dataclass(frozen=True, kw_only=True)
class OnChip(Tactic):
    """Each block computes `rows` by `columns` results, from `middle` columns at a time.

    If those are all of the middle, the loop is over the first product's depth, in steps of `depth`.
    Otherwise the block holds its whole operand, and the loop is over the middle.
    """

    rows: int
    columns: int
    middle: int
    depth: int

    def write(self, kernel: BackToBack, out: Writer) -> Dim:
        first = replace(kernel.first, result=kernel.other_results[0])
        second, (depth, width, columns) = (
            replace(kernel.second, result=kernel.result),
            kernel.widths,
        )
        rows, across = kernel.result.shape[1], -(-columns // self.columns)
        m = out.tile("m", rows, f"{out.program} // {across} * {self.rows}", self.rows, "rows")
        start = f"{out.program} % {across} * {self.columns}"
        n = out.tile("n", columns, start, self.columns, "columns")
        ka = out.tile("ka", self.depth, "0", self.depth, "columns")
        kb = out.tile("kb", self.depth, "0", self.depth, "rows")
        steps = -(-depth // self.depth)

        def left(step: Dim) -> str:
            at = [0, m, step * self.depth + ka]
            return operand_tile(out, first, 0, at, (self.rows, self.depth))

        def multiply(tile: str, step: Dim, h: Dim) -> None:
            at = [0, step * self.depth + kb, h]
            weights = operand_tile(out, first, 1, at, (self.depth, self.middle))
            out.line(f"inner = {dot(out, tile, weights, 'inner', first)}")

        def second_weights(start: str) -> str:
            k = out.tile("hb", width, start, self.middle, "rows")
            return operand_tile(out, second, 1, [0, k, n], (self.middle, self.columns))

        if self.middle >= width:
            h, weights = out.tile("h", width, "0", self.middle, "columns"), second_weights("0")
            for product, at in ((first, [0, m, h]), (second, [0, m, n])):
                out.preload(product.result.values[at], weights_only=True)
            out.wait_for_previous_kernel()
            out.line(f"inner = {zero_sums(first, self.rows, self.middle)}")
            with out.block(f"for step in range({steps})"):
                step = out.bind_step(steps)
                multiply(left(step), step, h)
            middle = self._middle(out, first, [0, m, h], kernel.stores_middle)
            sums = zero_sums(second, self.rows, self.columns)
            out.line(f"total = {dot(out, middle, weights, sums, second)}")
        else:
            out.wait_for_previous_kernel()
            held = [*map(left, range(steps))]
            out.line(f"total = {zero_sums(second, self.rows, self.columns)}")
            loop = f"tl.range(0, {width}, {self.middle}, num_stages={self.stages})"
            with out.block(f"for start in {loop}"):
                h = out.tile("h", width, "start", self.middle, "columns")
                out.preload(first.result.values[0, m, h], weights_only=False)
                out.line(f"inner = {zero_sums(first, self.rows, self.middle)}")
                for step, tile in enumerate(held):
                    multiply(tile, step, h)
                middle = self._middle(out, first, [0, m, h], kernel.stores_middle)
                out.line(f"total = {dot(out, middle, second_weights('start'), 'total', second)}")
        out.launch_dependents()
        (sums,) = sums_in_pieces(out, second, "total", self.rows, self.columns, 1)
        ((store, code),) = finished(out, second, [0, m, n], sums, self.rows, self.columns)
        out.store(store, [0, m, n], code)
        return dims.ceildiv(rows, self.rows) * across

    def _middle(self, out: Writer, first: PackedMatmul, at: list[Dim], is_stored: bool) -> str:
        """A tile of the first product's result, with zeros beyond its edges."""
        (sums,) = sums_in_pieces(out, first, "inner", self.rows, self.middle, 1)
        ((store, code),) = finished(out, first, at, sums, self.rows, self.middle)
        if is_stored:
            out.store(store, at, code)
        for mask in out.live(*at):
            zero = out.value(scalar.const(0, first.precision))
            code = out.let(f"tl.where({mask}, {code}, {zero})")
        return code


def back_to_back_tactics(kernel: BackToBack, size: Size, gpu: Architecture) -> Sequence[Tactic]:
    (depth, width, columns), item = kernel.widths, kernel.first.precision.itemsize
    least = BAND if kernel.first.interleaved or kernel.second.interleaved else 32 // item
    whole_middle, whole = (max(power_of_two_above(x), least) for x in (width, columns))
    if whole_middle <= BAND:
        step = min(max(power_of_two_above(depth), least), 128)
        stages = min(-(-depth // step) + (depth > step), 4)
        return [
            OnChip(rows=16, columns=n, middle=whole_middle, depth=step, warps=warps, stages=stages)
            for n in dict.fromkeys(min(n, whole) for n in (128, 64))
            for warps in (4, 2)
        ]
    step = max(math.gcd(depth, 128), 32 // item)
    tiles = [(128, 8), (64, 4), *[(128, 4)] * (whole <= 64)]
    return [
        OnChip(rows=rows, columns=whole, middle=middle, depth=step, warps=warps, stages=stages)
        for (middle, stages), (rows, warps) in itertools.product([(64, 3), (64, 2), (32, 3)], tiles)
        if middle >= least
        if item * (rows * depth + stages * middle * (depth + whole + rows)) <= gpu.shared_bytes
    ]
