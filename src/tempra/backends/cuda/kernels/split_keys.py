"""Attention of few queries to many keys, as in decoding: blocks share the keys among them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tempra.backends.cuda.kernels.attention import AS_COLUMN, LOG2_E, Flash, QueryBlock, pieces_of
from tempra.backends.cuda.kernels.split_k import SPLIT_K_COUNTERS
from tempra.backends.cuda.kernels.tactic import Size, Tactic
from tempra.backends.cuda.targets import Architecture
from tempra.backends.cuda.triton.writer import Writer
from tempra.lowering.formulas.lazy import Lazy
from tempra.lowering.kernels import AttentionKernel, KeyRanges
from tempra.symbolic import dims
from tempra.symbolic.buffer import Buffer, Role
from tempra.symbolic.dims import Dim
from tempra.symbolic.dtypes import F32

ROWS = 16  # the fewest that tensor cores take
MOST_SPLITS = 32
AT_ONCE = 8  # partial results that the last block loads together
_LINE_BYTES = 128
# Tilings are keys, warps and stages. The last ones are for wide heads.
_BRIEF = 64, 8, 1
_TILINGS = ((128, 4, 2), _BRIEF, (128, 8, 1), (64, 4, 1), (256, 8, 1), (128, 4, 1), (32, 4, 2))


@dataclass(frozen=True, kw_only=True)
class SplitKeys(Flash):
    """Flash-Decoding. The heads that share their keys are rows of one tile, so keys are read once.

    Each block takes a share of the keys, stores its partial sums and counts itself in. The last
    adds them up in a fixed order. With few keys there is one block, and none of that happens.
    """

    def write(self, kernel: AttentionKernel, out: Writer) -> Dim:
        kernel = _with_shared_heads_as_rows(kernel)
        heads, rows, keys = kernel.scores.shape
        down, most = dims.ceildiv(rows, self.queries), 2 * out.gpu.processors
        wanted = dims.minimum(dims.ceildiv(keys, self.keys), MOST_SPLITS)
        splits = out.size(dims.maximum(dims.minimum(wanted, most // out.size(heads * down)), 1))
        out.launch_dependents()
        out.line(f"splits = {splits if isinstance(splits, int) else out.parameter(splits, 'i32')}")
        out.line(f"tile = {out.program_id} // splits\npart = {out.program_id} % splits")
        head = out.bind("b", heads, f"tile // {out.dim(down)}")
        first_row = f"tile % {out.dim(down)} * {self.queries}"
        query = out.tile("i", rows, first_row, self.queries, "rows")
        if not kernel.ranges:
            self._share(out, "0", out.dim(keys))
            for x in (kernel.k, kernel.v):
                self._prefetch(out, x, head)
        block = QueryBlock(self, kernel, out, head, query)
        if ranges := kernel.ranges:
            first = f"tl.maximum({block.over_rows('min', ranges.start, out.dim(keys))}, 0)"
            stop = f"tl.minimum({block.over_rows('max', ranges.stop, '0')}, {out.dim(keys)})"
            self._share(out, f"{first} // {self.keys} * {self.keys}", stop)
        block.start_sums()
        with out.block(f"for start in range(begin, end, {self.keys})"):
            block.visit("start", kernel.scores, self.keys, is_whole=False)
        block.end_visits()
        out.line("arrived = part")
        if splits != 1:
            with out.block("if splits > 1"):
                _PartialSums(block, most).exchange()
        with out.block("if arrived == splits - 1"):
            block.store()
        return heads * down * splits

    def _share(self, out: Writer, first: str, stop: str) -> None:
        """Define `begin` and `end`, for this block's whole tiles of the keys in a range."""
        first, stop, size = out.let(first), out.let(stop), self.keys
        out.line(f"""
            share = ({stop} - {first} + {size} * splits - 1) // ({size} * splits) * {size}
            begin = {first} + part * share
            end = tl.minimum(begin + share, {stop})
        """)

    def _prefetch(self, out: Writer, x: Lazy, head: Dim) -> None:
        """Bring the first tile to the L2 cache, while the previous kernel is still running."""
        if not (access := x.access) or x.stride(2) != 1 or not out.gpu.is_hopper_or_later:
            return
        key = out.tile(out.name(), x.shape[1], "begin", self.keys, ragged=False)
        key = dims.minimum(key + 1, dims.sealed(x.shape[1])) - 1
        for column in range(0, dims.typical(x.shape[2]), _LINE_BYTES // access.dtype.itemsize):
            offset = dims.substitute(
                access.offset, dict(zip(x.axes, (head, key, column), strict=True))
            )
            out.line(f"intrinsics.prefetch_lines({out.pointer(access.buffer)} + {out.dim(offset)})")


class _PartialSums:
    """Each block has a slot in memory, with a row for each query: its sums, peak and mass."""

    def __init__(self, block: QueryBlock, slots: int) -> None:
        self.block, self.out, rows = block, block.out, block.tactic.queries
        self.width = sum(length for _, length in block.widths)
        row_size = self.width + 4  # Rows start on 16-byte boundaries.
        self.size, result = rows * row_size, block.kernel.result.buffer
        buffer = Buffer(Role.ACTIVATION, f"partial {result.name}", F32, slots * self.size)
        start = f"{self.out.pointer(buffer)} + tile * splits * {self.size}"
        self.rows = self.out.let(f"{start} + tl.arange(0, {rows})[:, None] * {row_size}")
        self.is_query = " & ".join([*self.out.live(block.query), "(splits > 0)"])

    def _places(self, slot: str) -> dict[str, str]:
        rows = f"{self.rows} + {slot} * {self.size}"
        totals = {
            f"total{n}": f"{rows} + {first} + tl.arange(0, {length})[None, :]"
            for n, (first, length) in enumerate(self.block.widths)
        }
        return {"peak": f"{rows} + {self.width}", "mass": f"{rows} + {self.width + 1}", **totals}

    def exchange(self) -> None:
        """Store this block's sums. If it is the last to do so, replace them with the whole."""
        out, counter = self.out, f"{self.out.pointer(SPLIT_K_COUNTERS)} + tile"
        for name, place in self._places("part").items():
            out.line(f"tl.store({place}, {name}, {self.is_query})")
        out.line(f"""
            tl.debug_barrier()
            arrived = tl.atomic_add({counter}, 1, sem="acq_rel").to(part.dtype)
        """)
        with out.block("if arrived == splits - 1"):
            out.line(f"tl.store({counter}, 0)")
            self.block.start_sums(AS_COLUMN)
            with out.block(f"for slot in range(0, splits, {AT_ONCE})"):
                self._add([self._loaded(f"(slot + {n})") for n in range(AT_ONCE)])

    def _loaded(self, slot: str) -> dict[str, str]:
        mask = self.out.let(f"{self.is_query} & ({slot} < splits)")
        return {
            name: self.out.let(f'tl.load({place}, {mask}, {nothing}, cache_modifier=".cg")')
            for name, place in self._places(slot).items()
            for nothing in ['-float("inf")' if name == "peak" else "0.0"]
        }

    def _add(self, others: list[dict[str, str]]) -> None:
        out, parts = self.out, [{name: name for name in others[0]}, *others]
        highest = "peak"
        for part in others:
            highest = out.let(f"tl.maximum({highest}, {part['peak']})")
        shift = out.let(f'tl.where({highest} == -float("inf"), 0, {highest})')
        weights = [out.let(f"tl.exp2(({x['peak']} - {shift}) * {LOG2_E})") for x in parts]
        for name in (name for name in others[0] if name != "peak"):
            terms = (f"{x[name]} * {weight}" for x, weight in zip(parts, weights, strict=True))
            out.line(f"{name} = {' + '.join(terms)}")
        out.line(f"peak = {highest}")


def sharing_heads(kernel: AttentionKernel) -> int:
    """How many consecutive heads have the same keys and values."""
    heads = kernel.k.shape[0]

    def is_shared(x: Lazy, count: int) -> bool:
        groups = x.reshaped(heads // count, count, *x.shape[1:])
        return groups.axes[1] not in groups.value.variables

    counts = (n for n in range(min(dims.multiple(heads), 128), 1, -1) if heads % n == 0)
    return next((n for n in counts if is_shared(kernel.k, n) and is_shared(kernel.v, n)), 1)


def _with_shared_heads_as_rows(kernel: AttentionKernel) -> AttentionKernel:
    count = sharing_heads(kernel)
    groups, queries = kernel.q.shape[0] // count, kernel.q.shape[1]

    def as_rows(x: Lazy) -> Lazy:
        return x.reshaped(groups, count * queries, *x.shape[2:])

    def once(x: Lazy) -> Lazy:
        return x.view((groups, *x.shape[1:]), lambda at: (at[0] * count, *at[1:]))

    ranges = kernel.ranges
    return replace(
        kernel,
        result=kernel.result.viewed(as_rows),
        q=as_rows(kernel.q),
        k=once(kernel.k),
        v=once(kernel.v),
        scores=as_rows(kernel.scores),
        ranges=ranges and KeyRanges(*map(as_rows, (*ranges.bounds, ranges.unmasked))),
    )


def has_few_queries(kernel: AttentionKernel) -> Dim:
    """Whether one tile holds the queries of all the heads that share their keys."""
    return dims.is_at_most(kernel.q.shape[1], max(ROWS // sharing_heads(kernel), 1))


def split_key_tactics(kernel: AttentionKernel, size: Size, gpu: Architecture) -> Sequence[Tactic]:
    columns = sum(length for x in (kernel.k, kernel.v) for _, length in pieces_of(x))
    key_bytes = columns * kernel.precision.itemsize
    heads, _, length = _with_shared_heads_as_rows(kernel).scores.shape
    # While each short tile can have a processor, all is latency, and no block has a loop.
    is_brief = isinstance(heads, int) and heads * size(length) <= _BRIEF[0] * gpu.processors
    tactics = [
        SplitKeys(queries=ROWS, keys=keys, warps=warps, stages=stages)
        for keys, warps, stages in dict.fromkeys([_BRIEF] * is_brief + [*_TILINGS])
        if keys * key_bytes <= warps * 2**13 and keys * key_bytes * stages < gpu.shared_bytes
    ]
    return tactics or [SplitKeys(queries=ROWS, keys=16, warps=4)]
