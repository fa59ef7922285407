"""Fused attention: scores stay in registers, and softmax is kept up to date as keys go by."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from tempra.backends.cuda.kernels.matmul import dot
from tempra.backends.cuda.kernels.tactic import Size, Tactic, power_of_two_above
from tempra.backends.cuda.targets import Architecture
from tempra.backends.cuda.triton import elements
from tempra.backends.cuda.triton.writer import Writer
from tempra.lowering.encodings import rounded_to_tf32
from tempra.lowering.kernels import TOTAL, AttentionKernel
from tempra.lowering.lazy import Lazy
from tempra.symbolic import dims, scalar
from tempra.symbolic.dims import Dim
from tempra.symbolic.dtypes import F32

_PRODUCT = scalar.Argument(TOTAL.dtype, 1)


@dataclass(frozen=True, kw_only=True)
class Flash(Tactic):
    """Each block takes `queries` rows of one head through all the keys, `keys` at a time.

    The peak is taken away before the change of base: masks may be as low as -3.4e38, and those
    would overflow if they were multiplied by log2(e) first.
    """

    queries: int
    keys: int

    def write(self, kernel: AttentionKernel, out: Writer) -> Dim:
        batch, queries, keys = kernel.scores.shape
        depth, width = (_padded(x) for x in (kernel.q, kernel.v))
        down = dims.ceildiv(queries, self.queries)
        b = out.bind("b", batch, f"{out.program} // {out.dim(down)}")
        i = out.tile(
            "i", queries, f"{out.program} % {out.dim(down)} * {self.queries}", self.queries, "rows"
        )
        dq, dk = (
            out.tile("dq", depth, "0", depth, "columns"),
            out.tile("dk", depth, "0", depth, "rows"),
        )
        e = out.tile("e", kernel.v.shape[2], "0", width, "columns")

        def tile(x: Lazy, row: Dim, column: Dim, shape: tuple[int, int]) -> str:
            value = scalar.guarded(scalar.less(column, x.shape[2]), x[b, row, column], 0)
            value = rounded_to_tf32(value) if kernel.tf32 else value.to(kernel.precision)
            return out.let(f"tl.broadcast_to({out.value(value)}, {shape})")

        def weigh(start: str) -> None:
            """Load a tile of keys and values, and leave their `scores` and `values`."""
            ragged = not isinstance(out.size(keys), int) or out.size(keys) == 0
            j = out.tile("j", keys, start, self.keys, "columns", ragged=ragged)
            jv = out.tile("jv", keys, start, self.keys, "rows", ragged=ragged)
            k = tile(kernel.k, j, dk, (depth, self.keys))
            v = tile(kernel.v, jv, e, (self.keys, width))
            for mask in out.live(jv) * (kernel.v.shape[1] == 1):  # its formula ignores the key
                v = f"tl.where({mask}, {v}, 0)"
            scores = scalar.replace(kernel.scores[b, i, j], {TOTAL: _PRODUCT})
            out.preload(scores, weights_only=False)
            out.define(_PRODUCT, out.let(dot(q, k, "None", kernel)))
            out.line(f"values = {v}\nscores = {out.value(scores)}")
            for mask in out.live(j):
                out.line(f'scores = tl.where({mask}, scores, -float("inf"))')

        out.wait_for_previous_kernel()
        q = tile(kernel.q, i, dq, (self.queries, depth))
        weights = f"weights.to({elements.names(kernel.precision, out.gpu)[0]})"
        exponentials = f"""
            shift = tl.where(peak == -float("inf"), 0, peak)
            weights = tl.exp2((scores - shift) * {math.log2(math.e)})
        """
        if dims.at_most(out.size(keys), self.keys):
            weigh("0")
            out.line("peak = tl.max(scores, 1, keep_dims=True)" + exponentials)
            out.line("mass = tl.sum(weights, 1, keep_dims=True)")
            out.line(f"total = {dot(weights, 'values', 'None', kernel)}")
        else:
            out.line(f"""
                peak = tl.full(({self.queries}, 1), -float("inf"), tl.float32)
                mass = tl.zeros(({self.queries}, 1), tl.float32)
                total = tl.zeros(({self.queries}, {width}), tl.float32)
            """)
            with out.block(f"for start in range(0, {out.dim(keys)}, {self.keys})"):
                weigh("start")
                out.line(
                    "before = peak\npeak = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))"
                    + exponentials
                )
                out.line(f"""
                    fade = tl.exp2((before - shift) * {math.log2(math.e)})
                    mass = mass * fade + tl.sum(weights, 1, keep_dims=True)
                    total = {dot(weights, "values", "total * fade", kernel)}
                """)
        out.launch_dependents()
        mean = "total * (1 / mass)"
        out.define(
            TOTAL, out.let(f"tl.where(mass > 0, {mean}, 0)" if kernel.zero_if_undefined else mean)
        )
        out.store(kernel.result, [b, i, e], out.result(kernel.result.at([b, i, e])[1]))
        return batch * down


def attention_tactics(kernel: AttentionKernel, size: Size, gpu: Architecture) -> Sequence[Tactic]:
    batch, queries, keys = map(size, kernel.scores.shape)
    depth, width, item = _padded(kernel.q), _padded(kernel.v), kernel.precision.itemsize
    lengths = (
        (16, 32, 64, 128, 256)
        if kernel.precision != F32
        else (16, 32, 64)
        if kernel.tf32
        else (16, 32)
    )
    tactics = [
        Flash(queries=rows, keys=columns, warps=warps, stages=1 if columns >= keys else stages)
        for rows, columns in itertools.product(lengths[:4], lengths)
        for warps in {16: (2, 4), 32: (2, 4), 64: (4,), 128: (8, 4)}[rows]
        for stages in (3, 2)
        if rows <= max(power_of_two_above(queries), 16)
        and columns <= max(power_of_two_above(keys), 16)
        if rows * (columns + width) <= 32 * warps * 200 or rows == columns == 16
        if (rows * depth + stages * columns * (depth + width)) * item <= gpu.shared_bytes * 0.9
    ]

    def cycles(tactic: Flash) -> float:
        blocks, steps = batch * -(-queries // tactic.queries), -(-keys // tactic.keys)
        turns = max(-(-blocks // gpu.processors), 1)
        softmax = max(tactic.queries, 16 * min(tactic.warps, 4)) * (tactic.keys * 12 + width) / 128
        loads = tactic.keys * (depth + width) * item / 40
        return turns * (steps * (softmax + loads + 400 / min(turns, 3)) + 1500 / min(turns, 3))

    return sorted(dict.fromkeys(tactics), key=cycles)


def _padded(x: Lazy) -> int:
    return max(power_of_two_above(dims.typical(x.shape[2])), 16)
