"""Scatters. Updates that combine are sorted by target: with no atomics, results repeat."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tempra.backends.cuda.kernels.sorting import sorted_columns
from tempra.backends.cuda.kernels.tactic import Size, Tactic
from tempra.backends.cuda.targets import Architecture
from tempra.backends.cuda.triton import spelling
from tempra.backends.cuda.triton.writer import Writer
from tempra.lowering.formulas.lazy import stored_in, strides_of
from tempra.lowering.kernel_graph import KernelBuilder
from tempra.lowering.kernels import Store
from tempra.lowering.serial import ScatterKernel, within
from tempra.symbolic import dims, scalar
from tempra.symbolic.dims import Dim
from tempra.symbolic.dtypes import I32
from tempra.symbolic.scalar import Scalar, apply

BLOCK = 512  # elements
SPAN = 128  # of sorted updates that are combined first, so that a busy target is shared out


@dataclass(frozen=True)
class SortedScatter(ScatterKernel):
    """A scatter whose equal targets are neighbours. It takes two passes.

    The first combines each stretch of equal targets within a `SPAN`, and leaves that partial
    result in the place of the stretch's first update. The second combines those into the target.
    """

    is_first_pass: bool


def add_sorted_scatter(kernel: ScatterKernel, builder: KernelBuilder) -> None:
    (count, width), slots = kernel.updates.shape, kernel.result.shape[0]
    keys = kernel.targets.reshaped(1, count)
    if not 2**31 <= dims.bounds(slots)[1] < float("inf"):  # Unbounded sizes are guarded.
        is_inside, _ = within(keys.value, slots)
        keys = replace(keys, value=scalar.select(is_inside, keys.value, -1).to(I32), dtype=I32)
    order = sorted_columns(keys, count, False, builder, kernel)

    def source(number: Dim) -> Dim:
        return within(order[0, number], count)[1]

    targets = builder.store(kernel.targets.view((count,), lambda at: [source(at[0])]), [0])
    updates = kernel.updates.view((count, width), lambda at: [source(at[0]), at[1]])
    buffer = builder.buffer(updates.value.dtype, count * width, constant=kernel.runs_at_load)
    partials = replace(stored_in(buffer, updates.shape), nodes=kernel.nodes)
    first = Store.strided(buffer, strides_of(updates.shape), partials)
    builder.add(SortedScatter(first, targets, updates, kernel.function, True))
    builder.add(SortedScatter(kernel.result, targets, partials, kernel.function, False))


@dataclass(frozen=True, kw_only=True)
class ScatterFlat(Tactic):
    """Each element of the updates has a thread."""

    def write(self, kernel: ScatterKernel, out: Writer) -> Dim:
        (count, width), result = kernel.updates.shape, kernel.result
        flat = out.tile("x", count * width, f"{out.program} * {BLOCK}", BLOCK)
        number, column = out.split(flat, (count, width))
        out.wait_for_previous_kernel()
        out.launch_dependents()
        stores, row = kernel.target(number)
        value = kernel.updates[number, column]
        if isinstance(kernel, SortedScatter):
            before = kernel.targets[(dims.maximum(number - 1, 0),)]
            place = number % SPAN if kernel.is_first_pass else number
            leads = apply(
                "or", scalar.less(place, 1), ~apply("eq", before, kernel.targets[number,])
            )
            stores, row = (leads, number) if kernel.is_first_pass else (stores & leads, row)
            value = self._combined(kernel, out, number, column, stores, flat)
            if not kernel.is_first_pass:
                old = scalar.masked(result.values[row, column], stores)
                value = apply(kernel.function or "", old, value)
        offset, _ = result.at([row, column])
        masks = " & ".join([out.value(stores), *out.live(flat)])
        address = f"{out.pointer(result.buffer)} + {out.dim(offset)} + x * 0"
        code = out.rounded(value.to(result.buffer.dtype), result.overflow, (BLOCK,), [masks])
        out.line(f"tl.store({address}, {code}, {masks})")
        return dims.ceildiv(count * width, BLOCK)

    @staticmethod
    def _combined(
        kernel: SortedScatter, out: Writer, number: Dim, column: Dim, leads: Scalar, flat: Dim
    ) -> Scalar:
        """The thread that `leads` a stretch of equal targets takes in the rest of it."""
        count, own = kernel.updates.shape[0], kernel.targets[number,]
        first = scalar.masked(kernel.updates[number, column], leads)
        total = out.let(f"tl.broadcast_to({out.value(first)}, ({BLOCK},))")
        busy = out.let(" & ".join([out.value(leads), *out.live(flat), "(x >= 0)"]))
        out.value(own)
        out.line(f"step = tl.full((), 1, tl.{'int64' if out.wide else 'int32'})")
        with out.block(f"while tl.max({busy}.to(tl.int32), 0) > 0"):
            step = out.bind("step", count + 2 * SPAN)
            here = number + step if kernel.is_first_pass else (number // SPAN + step) * SPAN
            end = number // SPAN * SPAN + SPAN if kernel.is_first_pass else count
            safe = dims.minimum(here, count - 1)
            goes_on = scalar.less(here, dims.minimum(end, count))
            goes_on &= apply("eq", kernel.targets[safe,], own)
            out.line(f"{busy} = {busy} & {out.value(goes_on)}")
            more = out.value(scalar.masked(kernel.updates[safe, column], goes_on & leads))
            new = spelling.function(kernel.function or "", first.dtype).format(total, more)
            out.line(f"{total} = tl.where({busy}, {new}, {total})\nstep += 1")
        out.define(result := out.placeholder(first.dtype), total)
        return result


def scatter_tactics(kernel: ScatterKernel, size: Size, gpu: Architecture) -> Sequence[Tactic]:
    return [ScatterFlat(warps=4)]
