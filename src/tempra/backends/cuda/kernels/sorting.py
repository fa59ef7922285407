"""Sorting by merging many runs at a time: a key's place is the number of keys that precede it.

Every pass is the same binary, and one that a row is too short to need launches nothing.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tempra.backends.cuda.kernels.tactic import Size, Tactic
from tempra.backends.cuda.targets import Architecture
from tempra.backends.cuda.triton.writer import Writer
from tempra.lowering.kernel_graph import KernelBuilder
from tempra.lowering.kernels import Kernel, LoopKernel, Store
from tempra.lowering.lazy import stored_in, strides_of
from tempra.lowering.serial import ScatterKernel, SortKernel, within
from tempra.symbolic import dims
from tempra.symbolic.dims import Dim
from tempra.symbolic.dtypes import I64

BITS = 6  # a pass merges 2^BITS runs
PASSES = 6
KEYS = 16  # in a block


@dataclass(frozen=True)
class Merging(SortKernel):
    """Pass `number` writes half `number % 2` of its result, and reads the other half."""

    number: int


def add_sorting(kernel: SortKernel, builder: KernelBuilder) -> None:
    shape = (2, *kernel.keys.shape)
    buffer = builder.buffer(I64, dims.product(shape), constant=kernel.runs_at_load)
    halves = replace(stored_in(buffer, shape), nodes=kernel.nodes)
    result = Store.strided(buffer, strides_of(shape), halves)
    needed = [_is_needed(number, shape[2]) for number in range(PASSES)]
    for number in (number for number in range(PASSES) if needed[number] != 0):
        builder.add(Merging(result, kernel.keys, kernel.descending, number))
    last = dims.total(needed[1:]) % 2
    first = halves.view(kernel.result.shape, lambda at: (last, *at))
    builder.add(LoopKernel(replace(kernel.result, values=first)))


def _is_needed(number: int, length: Dim) -> Dim:
    return dims.is_at_most(2 ** (BITS * number) + 1, length) if number else 1


@dataclass(frozen=True, kw_only=True)
class SearchRuns(Tactic):
    """Each key is looked for in each of the runs that are merged, by a binary search."""

    def write(self, kernel: Merging, out: Writer) -> Dim:
        rows, length = kernel.keys.shape
        flat = out.tile("x", rows * length, f"{out.program} * {KEYS}", KEYS, "rows")
        row, column = out.split(flat, (rows, length))
        number, size = out.parameter(kernel.number, "i64"), out.dim(length)
        live, half = " & ".join(["(x >= 0)", *out.live(flat)]), out.dim(rows * length)
        out.wait_for_previous_kernel()
        out.launch_dependents()
        out.line(f"""
            own = (x * 0 + {out.dim(column)}).to(tl.int64)
            line = {out.pointer(kernel.result.buffer)} + (x - own)
            run = tl.full((), 1, tl.int64) << {number} * {BITS}
            start = own & -(run << {BITS})
            first = start + tl.arange(0, {2**BITS})[None, :] * run
            count, step = first * 0, run
        """)
        with out.block("while step > 0"):
            out.line(f"""
                probe = first + count + step - 1
                inside = (probe < {size}) & (count + step <= run) & {live}
                found = tl.load(line + (1 - {number} % 2) * {half} + probe, inside, 0)
                found = tl.where(run > 1, found, probe)
                found = tl.minimum(tl.maximum(found, 0), {size} - 1)
            """)
            other = out.bind("other", length, "found" if out.wide else "found.to(tl.int32)")
            precedes = out.value(kernel.precedes(row, other, column))
            out.line(f"count += tl.where(inside & {precedes}, step, 0)\nstep = step >> 1")
        out.line(f"""
            place = start + tl.sum(count, 1, keep_dims=True)
            tl.store(line + {number} % 2 * {half} + place, own, (place < {size}) & {live})
        """)
        return dims.ceildiv(rows * length, KEYS) * _is_needed(kernel.number, length)


def merging_tactics(kernel: Merging, size: Size, gpu: Architecture) -> Sequence[Tactic]:
    return [SearchRuns(warps=8)]


def in_order_of_targets(kernel: ScatterKernel, builder: KernelBuilder) -> Kernel:
    """The same scatter with equal targets side by side, for one thread to combine in turn."""
    count, width = kernel.updates.shape
    buffer = builder.buffer(I64, count, constant=kernel.runs_at_load)
    order = stored_in(buffer, (1, count))
    result = Store.strided(buffer, strides_of(order.shape), replace(order, nodes=kernel.nodes))
    add_sorting(SortKernel(result, kernel.targets.reshaped(1, count), descending=False), builder)

    def source(number: Dim) -> Dim:
        return within(order[0, number], count)[1]

    targets = kernel.targets.view((count,), lambda at: [source(at[0])])
    updates = kernel.updates.view((count, width), lambda at: [source(at[0]), at[1]])
    return replace(
        kernel, targets=builder.store(targets, [0]), updates=builder.store(updates, [0, 1])
    )
