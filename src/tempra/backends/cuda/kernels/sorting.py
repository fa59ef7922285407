"""A stable merge sort by ranks: a key's place is the number of keys that precede it.

Each key is packed with its column into one 64-bit word, so no two are equal. Short runs are ranked
by comparing all pairs, and then merged several at a time by binary searches. When only the first k
are wanted, every run keeps just its first k, and a few are found by taking the least k times.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tempra.backends.cuda.kernels.tactic import Size, Tactic, power_of_two_above
from tempra.backends.cuda.targets import Architecture
from tempra.backends.cuda.triton.writer import Writer
from tempra.lowering.formulas.lazy import Lazy, Position, pointwise, stored_in, strides_of
from tempra.lowering.kernel_graph import KernelBuilder
from tempra.lowering.kernels import Kernel, LoopKernel, Store
from tempra.lowering.serial import SortKernel, within
from tempra.symbolic import dims, scalar
from tempra.symbolic.dims import Dim
from tempra.symbolic.dtypes import I32, I64, is_float
from tempra.symbolic.scalar import Scalar, apply, select

FIRST_RUN = 256
MOST_SELECTED, SELECTION_RUN = 32, 1024
# The runs that one pass merges: many to save launches, or few to save searches among many keys.
FAN_IN, NARROW_FAN_IN, MANY_KEYS = 16, 4, 2**18
_LOW, _LAST = 2**32 - 1, 2**63 - 1


@dataclass(frozen=True)
class SortPass(Kernel):
    """Reads sorted runs of `run` words from one half of its result, and writes the other half.

    The first pass, with runs of 1, reads `words` instead.
    """

    words: Lazy
    number: int
    wanted: Dim

    @property
    def selects(self) -> bool:
        return dims.at_most(self.wanted, MOST_SELECTED)

    @property
    def first_run(self) -> int:
        length = power_of_two_above(max(dims.typical(self.words.shape[1]), MOST_SELECTED))
        return min(length, SELECTION_RUN) if self.selects else FIRST_RUN

    @property
    def fan_in(self) -> int:
        rows, length = map(dims.typical, self.words.shape)
        kept = rows * length * min(dims.typical(self.wanted), self.first_run) // self.first_run
        return NARROW_FAN_IN if kept > MANY_KEYS else FAN_IN

    @property
    def operands(self) -> tuple[Lazy, ...]:
        return (self.words,) * (self.number == 0)

    @property
    def run(self) -> int:
        return self.first_run * self.fan_in ** (self.number - 1) if self.number else 1

    @property
    def is_needed(self) -> Dim:
        return dims.is_at_most(self.run + 1, self.words.shape[1]) if self.number else 1


def add_sorting(kernel: SortKernel, builder: KernelBuilder) -> None:
    columns = sorted_columns(
        kernel.keys, kernel.result.shape[1], kernel.descending, builder, kernel
    )
    builder.add(LoopKernel(replace(kernel.result, values=columns)))


def sorted_columns(
    keys: Lazy, wanted: Dim, descending: bool, builder: KernelBuilder, owner: Kernel
) -> Lazy:
    """For each row of keys, the columns of the first `wanted` in order."""
    length = keys.shape[1]

    def key(row: Dim, column: Dim) -> Scalar:
        ordered = _as_ordered_integer(keys[row, column])
        return apply("xor", ordered, -1) if descending else ordered

    def by(digit: Callable[[Position], Scalar], count: Dim) -> Lazy:
        words = pointwise(keys.shape, lambda at: apply("shl", digit(at), 32) + scalar.index(at[1]))
        return _sorted_words(replace(words, nodes=owner.nodes), count, builder)

    if keys.value.dtype.itemsize <= 4:
        return by(lambda at: key(*at), wanted)
    # Keys of 64 bits are sorted by their low halves, and then, stably, by their high ones.
    first = by(lambda at: apply("and", key(*at), _LOW) - 2**31, length)

    def earlier(row: Dim, place: Scalar) -> Scalar:
        return first[row, within(place, length)[1]]

    def high(at: Position) -> Scalar:
        return apply("shr", key(at[0], within(first[at], length)[1]), 32)

    second = by(high, wanted)
    return replace(
        second, value=pointwise(second.shape, lambda at: earlier(at[0], second[at])).value
    )


def _as_ordered_integer(x: Scalar) -> Scalar:
    """An int64 with the same order, within int32 if `x` has 32 bits. NaN is above all numbers."""
    bits = 64 if x.dtype.itemsize == 8 else 32
    highest = 2 ** (bits - 1) - 1
    if not is_float(x.dtype):
        is_unsigned = x.dtype.kind == "u" and x.dtype.itemsize >= 4
        return x.to(I64) + (-highest - 1) if is_unsigned else x.to(I64)
    word = scalar.bitcast(x, I64 if bits == 64 else I32).to(I64)
    magnitude = apply("and", word, highest)
    signed = select(apply("lt", word, 0), apply("neg", magnitude), magnitude)  # so -0 equals 0
    return select(apply("eq", x, x), signed, highest)


def _sorted_words(words: Lazy, wanted: Dim, builder: KernelBuilder) -> Lazy:
    """The low halves of each row's first words, in order."""
    shape = (2, *words.shape)
    buffer = builder.buffer(I64, dims.product(shape), constant=words.is_constant)
    halves = replace(stored_in(buffer, shape), nodes=words.nodes)
    result = Store.strided(buffer, strides_of(shape), halves)
    first = SortPass(result, words, 0, wanted)
    first = first if first.selects else replace(first, words=builder.store(words, range(2)))
    later = (replace(first, number=number) for number in itertools.count(1))
    passes = [first, *itertools.takewhile(lambda each: each.run <= _LOW, later)]
    for each in passes:
        if each.is_needed != 0:
            builder.add(each)
    last = dims.total(each.is_needed for each in passes[1:]) % 2
    ranked = halves.view((words.shape[0], wanted), lambda at: (last, *at))
    return replace(ranked, value=apply("and", ranked.value, _LOW))


@dataclass(frozen=True, kw_only=True)
class RankPairs(Tactic):
    """Each of a block's `keys` words is compared with all the others of its first run."""

    keys: int
    others: int

    def write(self, kernel: SortPass, out: Writer) -> Dim:
        rows, length = kernel.words.shape
        flat = out.tile("x", rows * length, f"{out.program} * {self.keys}", self.keys, "rows")
        row, column = out.split(flat, (rows, length))
        out.wait_for_previous_kernel()
        out.launch_dependents()
        start = column // FIRST_RUN * FIRST_RUN
        own = out.value(kernel.words[row, column])
        count = out.let(f"tl.zeros(({self.keys}, {self.others}), tl.int32)")
        reach = out.dim(dims.minimum(length, FIRST_RUN))
        with out.block(f"for start in range(0, {reach}, {self.others})"):
            other = start + out.tile("y", FIRST_RUN, "start", self.others, "columns")
            word = scalar.guarded(scalar.less(other, length), kernel.words[row, other], _LAST)
            out.line(f"{count} += ({out.value(word)} < {own}).to(tl.int32)")
        place = f"{out.dim(row * length + start)} + tl.sum({count}, 1, keep_dims=True)"
        live = " & ".join(["(x >= 0)", *out.live(flat)])
        out.line(f"tl.store({out.pointer(kernel.result.buffer)} + {place}, {own}, {live})")
        return dims.ceildiv(rows * length, self.keys)


@dataclass(frozen=True, kw_only=True)
class SelectLeast(Tactic):
    """Each block holds that many `runs` in registers, and takes their least words one by one."""

    runs: int

    def write(self, kernel: SortPass, out: Writer) -> Dim:
        (rows, length), size = kernel.words.shape, kernel.first_run
        count = dims.ceildiv(length, size)
        flat = out.tile("x", rows * count, f"{out.program} * {self.runs}", self.runs, "rows")
        row, run = out.split(flat, (rows, count))
        out.wait_for_previous_kernel()
        out.launch_dependents()
        column = run * size + out.tile("y", size, "0", size, "columns")
        word = scalar.guarded(scalar.less(column, length), kernel.words[row, column], _LAST)
        first = (
            f"{out.pointer(kernel.result.buffer)} + {out.dim(row * length + run * size)} + x * 0"
        )
        out.line(f"words = tl.broadcast_to({out.value(word)}, ({self.runs}, {size}))")
        live = " & ".join([f"(least < {_LAST})", *out.live(flat)])
        with out.block(f"for place in range({out.dim(kernel.wanted)})"):
            out.line(f"""
                least = intrinsics.row_min(words)
                tl.store({first} + place, least, {live})
                words = tl.where(words == least, {_LAST}, words)
            """)
        return dims.ceildiv(rows * count, self.runs)


@dataclass(frozen=True, kw_only=True)
class SearchRuns(Tactic):
    """Each of a block's `keys` words is looked for in each of the runs that are merged.

    A pass's sizes are arguments, so that all passes are one binary.
    """

    keys: int

    def write(self, kernel: SortPass, out: Writer) -> Dim:
        (rows, length), half = kernel.words.shape, dims.product(kernel.words.shape)
        kept, runs = dims.minimum(kernel.wanted, kernel.run), dims.ceildiv(length, kernel.run)
        sizes = {"run": kernel.run, "kept": kept, "runs": runs, "length": length, "rows": rows}
        sizes |= {"read": half * (1 - kernel.number % 2), "written": half * (kernel.number % 2)}
        for name, size in sizes.items():
            out.line(f"{name} = {out.argument(size)}")
        words = out.pointer(kernel.result.buffer)
        out.wait_for_previous_kernel()
        out.launch_dependents()
        out.line(f"""
            x = {out.program} * {self.keys} + tl.arange(0, {self.keys})[:, None]
            number = x // kept.to(x.dtype)
            row = number // runs.to(x.dtype)
            own_run = number - row * runs
            column = own_run * run + (x - number * kept)
            live = (row < rows) & (column < length)
            line = {words} + row * length
            own = tl.load(line + read + column, live, 0)
            start = own_run // {kernel.fan_in} * {kernel.fan_in} * run
            first = start + tl.arange(0, {kernel.fan_in})[None, :] * run
            size = tl.where(live, tl.minimum(length - first, kept), 0).to(tl.int32)
            count, step = size * 0, run.to(tl.int32)
        """)
        with out.block("while step > kept"):
            out.line("step = step >> 1")
        with out.block("while step > 0"):
            out.line("""
                inside = count + step <= size
                found = tl.load(line + read + first + (count + step - 1), inside, 0)
                count += tl.where(inside & (found < own), step, 0)
                step = step >> 1
            """)
        out.line("""
            place = start + tl.sum(count, 1, keep_dims=True)
            tl.store(line + written + place, own, live & (place < length))
        """)
        return dims.ceildiv(rows * runs * kept, self.keys) * kernel.is_needed


def sorting_tactics(kernel: SortPass, size: Size, gpu: Architecture) -> Sequence[Tactic]:
    if kernel.number:
        return [SearchRuns(keys=512 // kernel.fan_in, warps=4)]
    if kernel.selects:
        is_busy = size(dims.product(kernel.words.shape)) >= 4 * SELECTION_RUN * gpu.processors
        return [SelectLeast(runs=max(SELECTION_RUN * 4**is_busy // kernel.first_run, 1), warps=4)]
    others = min(power_of_two_above(max(size(kernel.words.shape[1]), 8)), 32)
    return [RankPairs(keys=64, others=others, warps=4)]
