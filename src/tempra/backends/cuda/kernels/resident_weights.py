"""Products of many rows by few weights, in Gluon, for Hopper."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from tempra.backends.cuda.kernels.matmul import (
    PackedMatmul,
    column_pieces,
    finished,
    operand_tile,
    sums_in_pieces,
)
from tempra.backends.cuda.kernels.tactic import Tactic
from tempra.backends.cuda.targets import REGISTERS
from tempra.backends.cuda.triton import elements
from tempra.backends.cuda.triton.spelling import type_name
from tempra.backends.cuda.triton.writer import Writer
from tempra.symbolic import dims
from tempra.symbolic.dims import Dim
from tempra.symbolic.dtypes import U8

# Of one matrix. With more bytes, many blocks would load each row. Its whole depth is written out.
MOST_BYTES, MOST_DEPTH = 2**17, 1280


def can_stay_resident(kernel: PackedMatmul) -> bool:
    _, depth, columns = map(dims.typical, kernel.b.shape)
    item = kernel.precision.itemsize
    is_small = 0 < depth <= MOST_DEPTH and depth * columns * item <= MOST_BYTES
    is_plain = not (kernel.encoded or kernel.statistics or kernel.chunk_sums or kernel.runs_at_load)
    is_fixed = kernel.b.is_constant and all(isinstance(x, int) for x in kernel.b.shape)
    return is_small and is_plain and is_fixed and item <= 2


@dataclass(frozen=True, kw_only=True)
class ResidentWeights(Tactic):
    """A block keeps `columns` of the weights in shared memory, and takes tile after tile of rows.

    Those go from memory straight to the registers that the tensor cores read, `stages` steps ahead,
    and results go straight back. So no warp waits for another, and the L1 cache serves the pixels
    that a convolution's patches have in common.
    """

    rows: int
    columns: int
    depth: int
    blocks_per_sm: int
    is_gluon = True

    @property
    def registers(self) -> int:
        return min(REGISTERS // (self.blocks_per_sm * self.warps * 32) // 8 * 8, 248)

    def write(self, kernel: PackedMatmul, out: Writer) -> Dim:
        (batch, rows, _), (_, depth, columns) = kernel.result.shape, kernel.b.shape
        steps, across = -(-dims.typical(depth) // self.depth), dims.ceildiv(columns, self.columns)
        down, kinds = dims.ceildiv(rows, self.rows), batch * across
        b = out.bind("b", batch, f"tl.program_id(0) % {kinds} // {across}") if batch != 1 else 0
        out.line(f"start = tl.program_id(0) % {across} * {self.columns}")
        widens = kernel.result.buffer.dtype.itemsize <= 2 and not kernel.interleaved
        widens &= kernel.gates == 1
        self._keep_weights(out, kernel, b, steps, widens)
        (n,) = column_pieces(out, kernel, "start", self.columns, 1)
        k = out.tile("ka", self.depth, "0", self.depth, "columns")
        for result in kernel.results:
            out.preload(result.values[b, dims.Axis("m", rows).dim, n], weights_only=True)
        out.wait_for_previous_kernel()
        turns = f"{out.program_id} // {kinds}, {out.dim(down)}, tl.num_programs(0) // {kinds}"
        with out.block(f"for turn in range({turns})"):
            first = out.let(f"{out.in_turn('turn', out.dim(down))} * {self.rows}")
            # Gluon gives each axis one layout, so the operand and the result have one each.
            row, m = (out.tile(name, rows, first, self.rows, "rows") for name in ("row", "m"))
            lefts = (
                operand_tile(out, kernel, 0, [b, row, x * self.depth + k], (self.rows, self.depth))
                for x in range(steps)
            )
            ahead = [*itertools.islice(lefts, self.stages)]
            sums = f"{self.rows}, {self.columns}, {type_name(kernel.total.dtype)}, weights"
            out.line(f"total = hopper.zeros({sums})")
            dot = "dot_unsigned" if kernel.precision == U8 else "dot"
            for step in range(steps):
                if step + self.stages >= steps:
                    for result in kernel.results:
                        out.preload(result.values[b, m, n], weights_only=False)
                out.line(f"total = hopper.{dot}({ahead[step]}, weights, {step}, total)")
                ahead += itertools.islice(lefts, 1)
            total = out.let("hopper.widened(total)") if widens else "total"
            (total,) = sums_in_pieces(out, kernel, total, self.rows, self.columns, 1)
            for store, code in finished(out, kernel, [b, m, n], total, self.rows, self.columns):
                out.store(store, [b, m, n], code)
        out.launch_dependents()
        each = dims.maximum(out.gpu.processors * self.blocks_per_sm // kinds, 1)
        return dims.minimum(down, each) * kinds

    def _keep_weights(
        self, out: Writer, kernel: PackedMatmul, b: Dim, steps: int, widens: bool
    ) -> None:
        element, shape = elements.names(kernel.right_type, out.gpu)[0], (self.depth, self.columns)
        out.line(f"weights = hopper.weights({element}, {steps}, {self.depth}, {self.columns})")
        k = out.tile("kb", self.depth, "0", self.depth, "rows")
        n = out.tile("n", kernel.b.shape[2], "start", self.columns, "columns")
        tiles = [
            operand_tile(out, kernel, 1, [b, step * self.depth + k, n], shape)
            for step in range(steps)
        ]
        for step, tile in enumerate(tiles):
            out.line(f"hopper.keep(weights, {step}, {tile}, {widens})")
        out.line("tl.debug_barrier()")
