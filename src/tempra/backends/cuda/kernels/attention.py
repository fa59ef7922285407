"""FlashAttention: scores stay in registers, and softmax is kept up to date as keys go by."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tempra.backends.cuda.kernels.matmul import dot, operand_check, uses_3xtf32
from tempra.backends.cuda.kernels.tactic import Size, Tactic, power_of_two_above, power_of_two_below
from tempra.backends.cuda.kernels.tma_matmul import descriptor, tensor_map
from tempra.backends.cuda.targets import Architecture
from tempra.backends.cuda.triton import elements
from tempra.backends.cuda.triton.writer import Writer
from tempra.lowering.formulas.encodings import rounded_to_tf32
from tempra.lowering.formulas.lazy import Lazy, digits_of, unflatten
from tempra.lowering.kernels import TOTAL, AttentionKernel, KeyRanges
from tempra.program.records import TensorMap
from tempra.symbolic import dims, scalar
from tempra.symbolic.dims import Dim
from tempra.symbolic.dtypes import F32
from tempra.symbolic.scalar import Apply, Scalar

LOG2_E = math.log2(math.e)
AS_COLUMN = "[:, None]"
LONG = 512  # keys
MOST_CACHED_BYTES = 24 * 2**20  # of keys and values that stay in the L2 cache
_LEAST_SCALE = 1e-30  # A key that is past the end must stay at minus infinity.


@dataclass(frozen=True, kw_only=True)
class Flash(Tactic):
    """Each block takes `queries` rows of one head through its keys, `keys` at a time.

    Tiles that need no mask, for raggedness or from the model, have a loop of their own. With `tma`,
    keys and values arrive through TMA descriptors.
    """

    queries: int
    keys: int
    tma: bool = False

    def write(self, kernel: AttentionKernel, out: Writer) -> Dim:
        batch, queries, keys = kernel.scores.shape
        block = QueryBlock(self, kernel, out, *self._position(kernel, out))
        if kernel.ranges and not dims.at_most(out.size(keys), self.keys):
            self._visit_ranges(block, kernel.ranges)
        else:
            self._visit_all(block)
        out.launch_dependents()
        block.end_visits()
        block.store()
        return batch * dims.ceildiv(queries, self.queries)

    def _position(self, kernel: AttentionKernel, out: Writer) -> tuple[Dim, Dim]:
        """Under a causal mask the last queries take longest, so they start first."""
        (batch, queries, _), rows = kernel.scores.shape, self.queries
        tiles, heads = out.dim(dims.ceildiv(queries, rows)), out.dim(batch)
        number = out.let(out.program_id if kernel.ranges else out.program)
        head, tile = f"{number} // {tiles}", f"{number} % {tiles}"
        if kernel.ranges:
            sources = {load.buffer for load in (*kernel.k.loads, *kernel.v.loads)}
            if sum(dims.typical(buffer.bytes) for buffer in sources) <= MOST_CACHED_BYTES:
                head, tile = f"{number} % {heads}", f"{number} // {heads}"
            tile = f"({tiles} - 1 - {tile})"
        return out.bind("b", batch, head), out.tile("i", queries, f"{tile} * {rows}", rows, "rows")

    def _visit_all(self, block: QueryBlock) -> None:
        """The last tile may be short. It goes first, where its load overlaps with the queries'."""
        out, scores = block.out, block.kernel.scores
        keys = out.size(scores.shape[2])
        whole = dims.maximum(keys - 1, 0) // self.keys * self.keys
        scores, scale = block.unscaled(scores)
        if whole != 0 and keys % self.keys == 0:
            block.start_sums()
            whole = keys
        else:
            rest = keys - whole
            length = _tile_for(rest) if isinstance(rest, int) else self.keys
            block.visit(out.dim(whole), scores, length, scale, is_whole=False, is_first=True)
        if whole != 0:
            with out.block(f"for start in range(0, {out.dim(whole)}, {self.keys})"):
                block.visit("start", scores, self.keys, scale, is_whole=True)

    def _visit_ranges(self, block: QueryBlock, ranges: KeyRanges) -> None:
        out, size = block.out, self.keys
        keys = out.dim(block.kernel.scores.shape[2])
        out.line(f"""
            clear = tl.maximum({block.over_rows("min", ranges.clear, keys)}, 0) // {size} * {size}
            first = tl.maximum({block.over_rows("min", ranges.start, keys)}, 0) // {size} * {size}
            stop = tl.minimum({block.over_rows("max", ranges.stop, "0")}, {keys})
        """)
        block.start_sums()
        unmasked, scale = block.unscaled(ranges.unmasked)
        with out.block(
            f"for start in range(0, tl.minimum(clear, {keys} // {size} * {size}), {size})"
        ):
            block.visit("start", unmasked, size, scale, is_whole=True)
        if scale:
            out.line(f"peak = peak * {scale}")
        with out.block(f"for start in range(tl.maximum(clear, first), stop, {size})"):
            block.visit("start", block.kernel.scores, size, is_whole=False)


# The best of many tilings that were timed on Hopper, at head sizes of 40 to 128.
_FOR_LONG_SEQUENCES = (
    Flash(queries=128, keys=64, warps=8, stages=3, tma=True),
    Flash(queries=128, keys=64, warps=8, stages=3),
    Flash(queries=64, keys=64, warps=4, stages=3, tma=True),
    Flash(queries=128, keys=64, warps=4, stages=3),
    Flash(queries=128, keys=128, warps=8, stages=3, tma=True),
    Flash(queries=128, keys=128, warps=8, stages=3),
)


class QueryBlock:
    """Writes the steps of one block. A head's size is cut into pieces that are powers of two."""

    def __init__(
        self, tactic: Flash, kernel: AttentionKernel, out: Writer, head: Dim, query: Dim
    ) -> None:
        self.tactic, self.kernel, self.out = tactic, kernel, out
        self.depths, self.widths = pieces_of(kernel.q), pieces_of(kernel.v)
        self.head, self.query = head, query
        out.wait_for_previous_kernel()
        self.q = [
            self._loaded(kernel.q, self.query, f"dq{n}", piece, "columns", tactic.queries)
            for n, piece in enumerate(self.depths)
        ]

    def over_rows(self, function: str, bound: Lazy, neutral: str) -> str:
        """The least or the greatest of a bound over the block's queries."""
        out = self.out
        code = out.value(bound[self.head, self.query])
        for mask in out.live(self.query):
            code = f"tl.where({mask}, {code}, {neutral})"
        return f"tl.{function}(tl.broadcast_to({code}, ({self.tactic.queries}, 1)))"

    def start_sums(self, index: str = "") -> None:
        """`peak` and `mass` are vectors in the loops, which would carry many copies of a column."""
        rows = self.tactic.queries
        self.out.line(f"""
            peak = tl.full(({rows},), -float("inf"), tl.float32){index}
            mass = tl.zeros(({rows},), tl.float32){index}
        """)
        for n, (_, width) in enumerate(self.widths):
            self.out.line(f"total{n} = tl.zeros(({rows}, {width}), tl.float32)")

    def end_visits(self) -> None:
        self.out.line(f"peak, mass = peak{AS_COLUMN}, mass{AS_COLUMN}")

    def unscaled(self, scores: Lazy) -> tuple[Lazy, str | None]:
        """The products alone and their scale, if scores of 16 bits are no more than that."""
        scale = _positive_scale(scores.value) if self.kernel.precision != F32 else None
        if scale is None:
            return scores, None
        scale = scalar.apply("max", scale, _LEAST_SCALE)
        return replace(scores, value=TOTAL), self.out.value(scale)

    def visit(
        self,
        start: str,
        scores: Lazy,
        length: int,
        scale: str | None = None,
        *,
        is_whole: bool,
        is_first: bool = False,
    ) -> None:
        """Take in a tile of that many keys, which begins at `start`.

        With a `scale`, the scores and their `peak` have yet to be multiplied by it.
        """
        out, kernel = self.out, self.kernel
        j, row = (self._keys(side, start, length, is_whole) for side in ("columns", "rows"))
        keys = [self._tile(kernel.k, start, length, j, x, "rows") for x in self.depths]
        values = [self._tile(kernel.v, start, length, row, x, "columns") for x in self.widths]
        product = out.placeholder(F32)
        formula = scalar.replace(scores[self.head, self.query, j], {TOTAL: product})
        out.preload(formula, weights_only=False)
        dots = "None"
        for q, k in zip(self.q, keys, strict=True):
            dots = out.let(dot(out, q, k, dots, kernel))
        out.define(product, dots)
        masked = out.value(formula)
        for mask in out.live(j):
            masked = out.let(f'tl.where({mask}, {masked}, -float("inf"))')
        self._accumulate(masked, scale, values, is_first)

    def _accumulate(
        self, scores: str, scale: str | None, values: list[str], is_first: bool
    ) -> None:
        out, kernel, highest = self.out, self.kernel, f"tl.max({scores}, 1)"
        out.line(
            f"peak = {highest}"
            if is_first
            else f"before = peak\npeak = tl.maximum(peak, {highest})"
        )
        shift = out.let('tl.where(peak == -float("inf"), 0, peak)')
        if scale:  # Scaling, shifting and the change of base are then one instruction.
            rate = out.let(f"intrinsics.exact_rate({shift}, {scale} * {LOG2_E})")
            exponent = f"{scores} * {rate}{AS_COLUMN} - ({shift} * {rate}){AS_COLUMN}"
        else:  # A mask may be as low as -3.4e38, which would overflow before the shift.
            rate, exponent = str(LOG2_E), f"({scores} - {shift}{AS_COLUMN}) * {LOG2_E}"
        weights = out.let(f"tl.exp2({exponent})")
        added = f"tl.sum({weights}, 1)"
        fade = "" if is_first else out.let(f"tl.exp2((before - {shift}) * {rate})")
        out.line(f"mass = {added}" if is_first else f"mass = mass * {fade} + {added}")
        narrow = out.let(f"{weights}.to({elements.names(kernel.precision, out.gpu)[0]})")
        for n, tile in enumerate(values):
            earlier = "None" if is_first else f"total{n} * {fade}{AS_COLUMN}"
            out.line(f"total{n} = {dot(out, narrow, tile, earlier, kernel)}")

    def store(self) -> None:
        out, kernel = self.out, self.kernel
        for n, (first, width) in enumerate(self.widths):
            mean = f"total{n} * (1 / mass)"
            if kernel.zero_if_undefined or kernel.zero_if_masked:
                is_defined = "mass > 0" if kernel.zero_if_undefined else "~(mass == 0)"
                mean = f"tl.where({is_defined}, {mean}, 0)"
            out.define(total := out.placeholder(F32), out.let(mean))
            position = [self.head, self.query, self._columns(f"e{n}", kernel.v, (first, width))]
            value = scalar.replace(kernel.result.at(position)[1], {TOTAL: total})
            code = out.result(kernel.result, position, value, (self.tactic.queries, width))
            out.store(kernel.result, position, code)

    # Tiles

    def _keys(self, side: str, start: str, length: int, is_whole: bool) -> Dim:
        out, keys = self.out, self.kernel.scores.shape[2]
        ragged = False if is_whole else (out.size(keys) == 0 or None)
        if not is_whole and not isinstance(out.size(keys), int):
            ragged = True
        return out.tile(out.name(), keys, start, length, side, ragged=ragged)

    def _columns(self, name: str, x: Lazy, piece: tuple[int, int], side: str = "columns") -> Dim:
        first, length = piece
        ragged = first + length > dims.typical(x.shape[2])
        return self.out.tile(name, x.shape[2], str(first), length, side, ragged=ragged)

    def _loaded(
        self, x: Lazy, row: Dim, name: str, piece: tuple[int, int], side: str, rows: int
    ) -> str:
        """A tile of x[head, row, piece], which has zeros beyond the tensor."""
        out, column = self.out, self._columns(name, x, piece, side)
        element = x[self.head, row, column]
        value = rounded_to_tf32(element) if self.kernel.tf32 else element.to(self.kernel.precision)
        shape = (rows, piece[1]) if side == "columns" else (piece[1], rows)
        code = out.rounded(value, operand_check(self.kernel, x, value.dtype), shape)
        for index in (row, column):
            if dims.variables(index).isdisjoint(value.variables):  # Its load has no such mask.
                for mask in out.live(index):
                    code = f"tl.where({mask}, {code}, 0)"
        return out.let(f"tl.broadcast_to({code}, {shape})")

    def _tile(
        self, x: Lazy, start: str, keys: int, j: Dim, piece: tuple[int, int], side: str
    ) -> str:
        """Of keys or of values, with a piece of the head along that side."""
        if self.tactic.tma:
            return self._through_tma(x, start, keys, piece) + ".T" * (side == "rows")
        return self._loaded(x, j, self.out.name(), piece, side, keys)

    def _through_tma(self, x: Lazy, start: str, keys: int, piece: tuple[int, int]) -> str:
        out, (first, length) = self.out, piece
        described, digits = _head_map(x, (keys, length))
        head = unflatten(self.head, digits_of(x, 0))
        place = [*(f"tl.cast({out.dim(head[n])}, tl.int32)" for n in digits), start, str(first)]
        box = descriptor(out, described)
        return out.let(f"{box}.load([{', '.join(place)}]).reshape({keys}, {length})")


def _head_map(x: Lazy, box: tuple[int, ...]) -> tuple[TensorMap | None, list[int]]:
    """A descriptor of x[head, key, d], and which digits of the head are its leading axes.

    Query heads that share their keys differ only in a digit that is left out.
    """
    sizes = digits_of(x, 0)
    fine = x.reshaped(*sizes, *x.shape[1:])
    digits = [n for n in range(len(sizes)) if fine.axes[n] in fine.value.variables]

    def source(at: tuple[Dim, ...]) -> list[Dim]:
        return [*(at[digits.index(n)] if n in digits else 0 for n in range(len(sizes))), *at[-2:]]

    view = fine.view((*(sizes[n] for n in digits), *x.shape[1:]), source)
    return tensor_map(view, (*[1] * len(digits), *box)) if len(digits) <= 3 else None, digits


def _positive_scale(score: Scalar) -> Scalar | None:
    """The number that a score is its product times, if it is no more than that."""
    if score is TOTAL:
        return scalar.const(1, F32)
    if isinstance(score, Apply) and score.function in ("mul", "div"):
        inner, factor = score.arguments
        if _is_positive(factor) and (scale := _positive_scale(inner)):
            return scalar.apply(score.function, scale, factor)
    return None


def _is_positive(factor: Scalar) -> bool:
    """PyTorch's exports multiply both queries and keys by one weight, which gives a square."""
    match factor:
        case Apply(function="mul", arguments=(first, second)) if first is second:
            return not first.variables and TOTAL not in scalar.walk(first)
    return 0 < float(scalar.known(factor) or 0) < math.inf


def _tile_for(length: int) -> int:
    return max(power_of_two_above(length), 16)


def pieces_of(x: Lazy) -> list[tuple[int, int]]:
    """The start and the length of one or two tiles that cover a head, such as 32 + 16 for 40."""
    size = dims.typical(x.shape[2])
    first = max(power_of_two_below(size), 16)
    second = _tile_for(size - first)
    if size <= first:
        return [(0, first)]
    return [(0, 2 * first)] if second == first else [(0, first), (first, second)]


def attention_tactics(kernel: AttentionKernel, size: Size, gpu: Architecture) -> Sequence[Tactic]:
    batch, queries, keys = map(size, kernel.scores.shape)
    depth, width = (sum(length for _, length in pieces_of(x)) for x in (kernel.q, kernel.v))
    item = kernel.precision.itemsize
    longest = (
        256 if kernel.precision != F32 else 64 if kernel.tf32 or uses_3xtf32(kernel, gpu) else 32
    )
    lengths = [n for n in (16, 32, 64, 128, 256) if n <= longest]
    has_maps = all(_head_map(x, (16, 16))[0] for x in (kernel.k, kernel.v))
    can_use_tma = gpu.is_hopper_or_later and has_maps and dims.at_most(1, kernel.k.shape[1])
    tactics = [
        Flash(queries=rows, keys=columns, warps=warps, stages=stages)
        for rows, columns in itertools.product(lengths[:4], lengths)
        for warps in {16: (2, 4), 32: (2, 4), 64: (4,), 128: (8, 4)}[rows]
        for stages in ((1,) if columns >= keys else (3, 2))
        if rows <= _tile_for(queries) and columns <= _tile_for(keys)
        if rows * (columns + width) <= 32 * warps * 200 or rows == columns == 16
        if (rows * depth + stages * columns * (depth + width)) * item <= gpu.shared_bytes * 0.9
    ]

    def cycles(tactic: Flash) -> float:
        blocks, steps = batch * -(-queries // tactic.queries), -(-keys // tactic.keys)
        turns, rest = max(-(-blocks // gpu.processors), 1), keys % tactic.keys
        share = (keys // tactic.keys + _tile_for(rest) / tactic.keys * (rest > 0)) / max(steps, 1)
        softmax = max(tactic.queries, 16 * min(tactic.warps, 4)) * (tactic.keys * 12 + width) / 128
        loads = tactic.keys * (depth + width) * item / 40
        return turns * (
            steps * ((softmax + loads) * share + 400 / min(turns, 3)) + 1500 / min(turns, 3)
        )

    ranked = sorted(dict.fromkeys(tactics), key=cycles)
    if item > 2 or keys < LONG or batch * queries < 64 * gpu.processors:
        return ranked
    fitting = (x for x in _FOR_LONG_SEQUENCES if replace(x, tma=False) in ranked)
    return [*dict.fromkeys([*(replace(x, tma=x.tma and can_use_tma) for x in fitting), *ranked])]
