"""The tactics of a sort's passes. Few keys are ranked, which takes the fewest launches.

A key's place is then the number of keys that precede it. Many keys go through bitonic networks,
which take less work for each.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tempra.backends.cuda.kernels.sorting import BITONIC_RUN, LAST_WORD, SELECTION_RUN, SortPass
from tempra.backends.cuda.kernels.tactic import Size, Tactic, power_of_two_above
from tempra.backends.cuda.targets import Architecture
from tempra.backends.cuda.triton.writer import Writer
from tempra.symbolic import dims, scalar
from tempra.symbolic.dims import Dim

PROBES = 32  # in one round of a search


@dataclass(frozen=True, kw_only=True)
class RankPairs(Tactic):
    """Each of a block's `keys` words is compared with all the others of its first run."""

    keys: int
    others: int

    def write(self, kernel: SortPass, out: Writer) -> Dim:
        (rows, length), run = kernel.words.shape, kernel.first_run
        flat = out.tile("x", rows * length, f"{out.program} * {self.keys}", self.keys, "rows")
        row, column = out.split(flat, (rows, length))
        out.wait_for_previous_kernel()
        out.launch_dependents()
        start = column // run * run
        own = out.value(kernel.words[row, column])
        count = out.let(f"tl.zeros(({self.keys}, {self.others}), tl.int32)")
        reach = out.dim(dims.minimum(length, run))
        with out.block(f"for start in range(0, {reach}, {self.others})"):
            other = start + out.tile("y", run, "start", self.others, "columns")
            word = scalar.guarded(scalar.less(other, length), kernel.words[row, other], LAST_WORD)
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
        first, masks, blocks = _load_runs(out, kernel, self.runs)
        live = " & ".join([f"(least < {LAST_WORD})", *masks])
        with out.block(f"for place in range({out.dim(kernel.wanted)})"):
            out.line(f"""
                least = intrinsics.row_min(words)
                tl.store({first} + place, least, {live})
                words = tl.where(words == least, {LAST_WORD}, words)
            """)
        return blocks


@dataclass(frozen=True, kw_only=True)
class BitonicRuns(Tactic):
    """Each block sorts that many `runs` in registers."""

    runs: int

    def write(self, kernel: SortPass, out: Writer) -> Dim:
        first, masks, blocks = _load_runs(out, kernel, self.runs)
        live = " & ".join([f"(words < {LAST_WORD})", *masks])
        out.line(f"words = tl.sort(words, 1)\ntl.store({first} + y, words, {live})")
        return blocks


def _load_runs(out: Writer, kernel: SortPass, runs: int) -> tuple[str, list[str], Dim]:
    """Into the rows of `words`. Gives their places in the result, their masks and the blocks."""
    (rows, length), size = kernel.words.shape, kernel.first_run
    count = dims.ceildiv(length, size)
    flat = out.tile("x", rows * count, f"{out.program} * {runs}", runs, "rows")
    row, run = out.split(flat, (rows, count))
    out.wait_for_previous_kernel()
    out.launch_dependents()
    column = run * size + out.tile("y", size, "0", size, "columns")
    word = scalar.guarded(scalar.less(column, length), kernel.words[row, column], LAST_WORD)
    out.line(f"words = tl.broadcast_to({out.value(word)}, ({runs}, {size}))")
    first = f"{out.pointer(kernel.result.buffer)} + {out.dim(row * length + run * size)} + x * 0"
    return first, out.live(flat), dims.ceildiv(rows * count, runs)


@dataclass(frozen=True, kw_only=True)
class SearchRuns(Tactic):
    """Each of a block's `keys` words is looked for in each of the runs that are merged."""

    keys: int

    def write(self, kernel: SortPass, out: Writer) -> Dim:
        rows, length = kernel.words.shape
        kept, runs = dims.minimum(kernel.wanted, kernel.run), dims.ceildiv(length, kernel.run)
        words = _start_merging(out, kernel, runs=runs, rows=rows)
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


@dataclass(frozen=True, kw_only=True)
class MergePath(Tactic):
    """Each block gives that many neighbouring `keys` of the merger of two runs.

    A search finds how many of the keys before them come from each run. The lesser of each of one
    run's next keys and the other's, in reverse, are then the block's own, as a bitonic sequence.
    """

    keys: int

    def write(self, kernel: SortPass, out: Writer) -> Dim:
        rows, length = kernel.words.shape
        pairs = dims.ceildiv(length, 2 * kernel.run)
        tiles = dims.ceildiv(dims.minimum(kernel.wanted, 2 * kernel.run), self.keys)
        words = _start_merging(out, kernel, pairs=pairs, tiles=tiles)
        out.line(f"""
            block = {out.program}
            pair = block // tiles.to(block.dtype)
            row = pair // pairs.to(block.dtype)
            start = (pair - row * pairs) * 2 * run
            line = {words} + row * length + start
            a, b = line + read, line + read + run
            a_size = tl.minimum(length - start, kept).to(block.dtype)
            b_size = tl.maximum(tl.minimum(length - start - run, kept), 0).to(block.dtype)
            before = (block - pair * tiles.to(block.dtype)) * {self.keys}
            low, high = tl.maximum(before - b_size, 0), tl.minimum(before, a_size)
        """)
        with out.block("while low < high"):
            out.line(f"""
                step = tl.cdiv(high - low, {PROBES})
                at = low + tl.arange(0, {PROBES}) * step
                rival = tl.load(b + (before - 1 - at), at < high, 0)
                is_before = tl.load(a + at, at < high, 0) < rival
                reach = low + tl.sum(is_before.to(tl.int32)) * step
                low, high = tl.maximum(low, reach - step + 1), tl.minimum(reach, high)
            """)
        out.line(f"""
            x = tl.arange(0, {self.keys})
            i, j = low + x, before - low + {self.keys - 1} - x
            from_a = tl.load(a + i, i < a_size, {LAST_WORD})
            merged = tl.bitonic_merge(tl.minimum(from_a, tl.load(b + j, j < b_size, {LAST_WORD})))
            tl.store(line + written + before + x, merged, before + x < a_size + b_size)
        """)
        return rows * pairs * tiles * kernel.is_needed


def _start_merging(out: Writer, kernel: SortPass, **sizes: Dim) -> str:
    """A pass's sizes are arguments, so that all passes are one binary. Gives the words' address."""
    half, is_odd = dims.product(kernel.words.shape), kernel.number % 2
    sizes |= {"run": kernel.run, "kept": dims.minimum(kernel.wanted, kernel.run)}
    sizes |= {
        "length": kernel.words.shape[1],
        "read": half * (1 - is_odd),
        "written": half * is_odd,
    }
    for name, size in sizes.items():
        out.line(f"{name} = {out.argument(size)}")
    out.wait_for_previous_kernel()
    out.launch_dependents()
    return out.pointer(kernel.result.buffer)


def sorting_tactics(kernel: SortPass, size: Size, gpu: Architecture) -> Sequence[Tactic]:
    if kernel.is_bitonic and kernel.number:
        return [MergePath(keys=BITONIC_RUN // 2, warps=1)]
    if kernel.is_bitonic:
        is_busy = size(dims.product(kernel.words.shape)) >= 4 * BITONIC_RUN * gpu.processors
        return [BitonicRuns(runs=BITONIC_RUN // kernel.first_run, warps=1 if is_busy else 4)]
    if kernel.number:
        return [SearchRuns(keys=512 // kernel.fan_in, warps=4)]
    if kernel.selects:
        is_busy = size(dims.product(kernel.words.shape)) >= 4 * SELECTION_RUN * gpu.processors
        return [SelectLeast(runs=max(SELECTION_RUN * 4**is_busy // kernel.first_run, 1), warps=4)]
    others = min(power_of_two_above(max(size(kernel.words.shape[1]), 8)), 32)
    return [RankPairs(keys=64, others=others, warps=4)]
