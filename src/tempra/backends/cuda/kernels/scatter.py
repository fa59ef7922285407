"""Scatters. Updates that combine are sorted by target: with no atomics, results repeat."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tempra.backends.cuda.kernels.sorting import sorted_columns
from tempra.backends.cuda.kernels.tactic import Size, Tactic, power_of_two_above
from tempra.backends.cuda.targets import Architecture
from tempra.backends.cuda.triton.writer import Writer
from tempra.lowering.formulas.lazy import stored_in, unflatten
from tempra.lowering.kernel_graph import KernelBuilder
from tempra.lowering.serial import ScatterKernel, within
from tempra.symbolic import dims, scalar
from tempra.symbolic.buffer import Buffer
from tempra.symbolic.dims import Dim
from tempra.symbolic.dtypes import I32, I64, DType, is_float
from tempra.symbolic.scalar import Scalar, apply

BLOCK = 512  # elements
SPAN_ELEMENTS, MOST_COLUMNS = 2048, 16  # of a block that combines updates
_MOST_UPDATES = 2**32  # which the sort takes


@dataclass(frozen=True)
class SortedScatter(ScatterKernel):
    """A scatter whose equal targets are neighbours. It takes a span of updates at a time.

    A span's first and last targets may go on in other spans. So its totals for those two are the
    updates of another, much shorter scatter, which it leaves in `end_targets` and `end_updates`.
    """

    end_targets: Buffer
    end_updates: Buffer

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return *super().writes, self.end_targets, self.end_updates


def add_sorted_scatter(kernel: ScatterKernel, builder: KernelBuilder) -> None:
    (count, width), slots = kernel.updates.shape, kernel.result.shape[0]
    keys = kernel.targets.reshaped(1, count)
    if not 2**31 <= dims.bounds(slots)[1] < float("inf"):  # Unbounded sizes are guarded.
        is_inside, _ = within(keys.value, slots)
        keys = replace(keys, value=scalar.select(is_inside, keys.value, -1).to(I32), dtype=I32)
    order = sorted_columns(keys, count, False, builder, kernel)

    def source(number: Dim) -> Dim:
        return within(order[0, number], count)[1]

    targets = builder.store(keys.view((count,), lambda at: [0, source(at[0])]), [0])
    targets = replace(targets, value=targets.value.to(I64))
    updates = kernel.updates.view((count, width), lambda at: [source(at[0]), at[1]])
    (span, _), most = _span_shape(width), min(dims.bounds(count)[1], _MOST_UPDATES)
    while most:
        ends = 2 * dims.ceildiv(count, span)
        end_targets, end_updates = (
            builder.buffer(dtype, size, constant=kernel.runs_at_load)
            for dtype, size in ((I64, ends), (updates.value.dtype, ends * width))
        )
        ends_of = end_targets, end_updates
        builder.add(SortedScatter(kernel.result, targets, updates, kernel.function, *ends_of))
        count = dims.sealed(ends * dims.is_at_most(span + 1, count))
        targets, updates = stored_in(end_targets, (count,)), stored_in(end_updates, (count, width))
        most = 2 * -(-most // span) * (most > span)


def _span_shape(width: Dim) -> tuple[int, int]:
    """The updates of one block, and the columns of them that it takes."""
    columns = min(power_of_two_above(dims.typical(width)), MOST_COLUMNS)
    return SPAN_ELEMENTS // columns, columns


@dataclass(frozen=True, kw_only=True)
class ScatterFlat(Tactic):
    """Each element of the updates has a thread."""

    def write(self, kernel: ScatterKernel, out: Writer) -> Dim:
        count, width = kernel.updates.shape
        flat = out.tile("x", count * width, f"{out.program} * {BLOCK}", BLOCK)
        number, column = out.split(flat, (count, width))
        out.wait_for_previous_kernel()
        out.launch_dependents()
        stores, row = kernel.target(number)
        masks = [out.value(stores), *out.live(flat)]
        _store(out, kernel, [row, column], kernel.updates[number, column], masks, (BLOCK,))
        return dims.ceildiv(count * width, BLOCK)


@dataclass(frozen=True, kw_only=True)
class SegmentedScan(Tactic):
    """Each block scans a span of some columns. The last of a target's updates gets their total."""

    def write(self, kernel: SortedScatter, out: Writer) -> Dim:
        (count, width), function = kernel.updates.shape, kernel.function or ""
        span, columns = shape = _span_shape(width)
        grid = dims.ceildiv(count, span), dims.ceildiv(width, columns)
        down, across = unflatten(out.bind("tile", dims.product(grid), out.program), grid)
        first, last = down * span, dims.minimum(down * span + span, count) - 1
        number = out.tile("x", count, out.dim(first), span, "rows")
        column = out.tile("y", width, f"{out.dim(across)} * {columns}", columns, "columns")
        out.wait_for_previous_kernel()
        out.launch_dependents()

        def has_target_of(other: Dim) -> Scalar:
            return apply("eq", kernel.targets[number,], kernel.targets[other,])

        update, is_last = kernel.updates[number, column], ~scalar.less(number, last)
        starts = out.value(~has_target_of(dims.maximum(number - 1, 0)))
        tiles = ", ".join(f"tl.broadcast_to({x}, {shape})" for x in (out.value(update), starts))
        code = out.let(f"intrinsics.segmented_scan({tiles}, {function!r})")
        out.define(total := out.placeholder(update.dtype), code)
        ends = apply("or", is_last, ~has_target_of(dims.minimum(number + 1, count - 1)))
        has_neighbours = scalar.less(span, count)
        is_head = has_target_of(first) & has_neighbours
        is_tail = is_last & has_neighbours

        stores, row = kernel.target(number)
        stores &= ends & ~is_head & ~is_tail
        old = scalar.masked(kernel.result.values[row, column], stores)
        masks = [out.value(stores), *out.live(number, column)]
        _store(out, kernel, [row, column], apply(function, old, total), masks, shape)

        # If a span has only one target, the second of its totals is to change nothing.
        tail = scalar.select(is_head, _neutral(function, update.dtype), total)
        for end, (value, stores) in enumerate([(total, is_head & ends), (tail, is_tail)]):
            live, place = " & ".join([out.value(stores), *out.live(number)]), 2 * down + end
            target = f"{out.pointer(kernel.end_targets)} + {out.dim(place)} + x * 0"
            out.line(f"tl.store({target}, {out.value(kernel.targets[number,])}, {live})")
            address = f"{out.pointer(kernel.end_updates)} + {out.dim(place * width + column)}"
            live = " & ".join([live, *out.live(column)])
            out.line(f"tl.store({address} + x * 0, {out.value(value)}, {live})")
        return dims.product(grid)


def _neutral(function: str, dtype: DType) -> Scalar:
    """Adding 0 would change a total of -0."""
    is_float_sum = function == "add" and is_float(dtype)
    return scalar.const(-0.0, dtype) if is_float_sum else scalar.identity(function, dtype)


def _store(
    out: Writer,
    kernel: ScatterKernel,
    at: list[Dim],
    value: Scalar,
    masks: list[str],
    shape: tuple[int, ...],
) -> None:
    result, mask = kernel.result, " & ".join(masks)
    address = f"{out.pointer(result.buffer)} + {out.dim(result.at(at)[0])}"
    code = out.rounded(value.to(result.buffer.dtype), result.overflow, shape, [mask])
    out.line(f"tl.store({address} + tl.zeros({shape}, tl.int32), {code}, {mask})")


def scatter_tactics(kernel: ScatterKernel, size: Size, gpu: Architecture) -> Sequence[Tactic]:
    if isinstance(kernel, SortedScatter):
        return [SegmentedScan(warps=warps) for warps in (2, 4, 1)]
    return [ScatterFlat(warps=4)]
