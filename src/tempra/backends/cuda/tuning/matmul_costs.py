"""The ways to compute a matrix product, ranked by a rough model of their cycles.

The model only has to put the best tactic among the few that are timed. Its constants are a
least-squares fit to about 2,000 timings on Hopper GPUs, where its first choice was on average 7%
slower than the best of twelve. Without a GPU, that first choice is taken.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tempra.backends.cuda.kernels.matmul import (
    BAND,
    MOST_SPLIT_TILES,
    PackedMatmul,
    Tiled,
    uses_3xtf32,
)
from tempra.backends.cuda.kernels.tactic import Size, Tactic, power_of_two_above
from tempra.backends.cuda.kernels.tma_convolution import (
    TmaConvolution,
    best_box,
    can_gather_with_tma,
)
from tempra.backends.cuda.kernels.tma_matmul import TmaMatmul, can_use_tma, tma_addends
from tempra.backends.cuda.targets import Architecture
from tempra.scheduling.gates import GATE_COLUMNS
from tempra.symbolic import dims
from tempra.symbolic.dtypes import F32
from tempra.symbolic.scalar import Apply

# What one processor does in a cycle: bytes from the L2 cache, and products.
BYTES, WARPGROUP_PRODUCTS, WARP_PRODUCTS, FP32_PRODUCTS = 42, 5800, 770, 80
# Cycles: for a block, a step, a step whose loads are not ahead of it, and one that computes its
# operand; to set up TMA descriptors; to add up the parts of a split-K tile.
BLOCK, STEP, STALL, PROLOGUE, DESCRIPTORS, SPLIT_K = 220, 35, 150, 300, 1250, 1200

MOST_UNROLLED = 4  # steps

# Rows, columns, warps, and the most blocks that share a processor.
_TMA_TILES = (
    *((128, 256, 8, 1), (256, 128, 8, 1), (128, 128, 8, 1), (128, 128, 4, 2), (128, 128, 8, 2)),
    *((64, 256, 4, 2), (256, 64, 8, 2), (128, 64, 4, 3), (128, 64, 4, 2), (64, 128, 4, 3)),
    (64, 64, 4, 4),
)


class _Problem(NamedTuple):
    batch: int
    rows: int
    columns: int
    depth: int
    item: int  # bytes of an operand's element
    computes_operand: bool
    passes: int  # through the tensor cores for each product, or 0 if it does not use them
    pixels: list[int]  # of a convolution: its images, and their rows and columns

    def tiles(self, rows: int, columns: int) -> int:
        return self.batch * -(-self.rows // rows) * -(-self.columns // columns)


def matmul_tactics(kernel: PackedMatmul, size: Size, gpu: Architecture) -> Sequence[Tactic]:
    batch, rows, columns = map(size, (*kernel.result.shape[:2], kernel.b.shape[2]))
    computes = any(isinstance(x, Apply) and x.function in ("add", "mul") for x in kernel.a.parts)
    depth, item = size(kernel.a.shape[2]), kernel.precision.itemsize
    pixels = [*map(size, kernel.image.result.shape[:-1])] if kernel.image else []
    passes = 3 if uses_3xtf32(kernel, gpu) else int(item < 4 or kernel.tf32)
    problem = _Problem(batch, rows, columns, depth, item, computes, passes, pixels)
    found: list[Tiled | TmaMatmul] = list(_tiled(kernel, problem, gpu))
    if gpu.is_hopper_or_later and can_use_tma(kernel):
        found += _with_tma(kernel, problem, [], gpu)
    elif gpu.is_hopper_or_later and can_gather_with_tma(kernel):
        found += _with_tma(kernel, problem, pixels, gpu)
    cycles = {tactic: _cycles(tactic, problem, gpu) for tactic in found}
    # Tactics of one tile tend to be good or bad together, so other tiles get their turn first.
    seen: Counter[object] = Counter()
    for tactic in sorted(cycles, key=cycles.__getitem__):
        tile = type(tactic), tactic.rows, tactic.columns, getattr(tactic, "unrolled", False)
        cycles[tactic] *= 1.1 ** seen[tile]
        seen[tile] += 1
    return sorted(cycles, key=cycles.__getitem__)


def _tiled(kernel: PackedMatmul, problem: _Problem, gpu: Architecture) -> Iterator[Tiled]:
    lengths, largest = (
        (16, 32, 64, 128, 256),
        128 * 256 if kernel.precision != F32 else 64 * 128 * (1 + bool(problem.passes)),
    )
    least = BAND if kernel.interleaved else 16
    narrowest = max(least, GATE_COLUMNS * kernel.gates)
    sides = (
        [n for n in lengths if low <= n <= max(power_of_two_above(side), low)]
        for side, low in ((problem.rows, least), (problem.columns, narrowest))
    )
    for rows, columns, depth in itertools.product(*sides, _depths(kernel, problem.depth)):
        area, tiles, steps = (
            rows * columns,
            problem.tiles(rows, columns),
            -(-problem.depth // depth),
        )
        if area > largest:
            continue
        warps = 8 if area == largest else 4 if area > 512 else 2
        # Half the shared memory lets the next kernel's blocks, or a second block, move in.
        room = gpu.shared_bytes_each(1 if warps == 8 else 2) // (
            (rows + columns) * depth * problem.item
        )
        can_split = tiles < min(gpu.processors, MOST_SPLIT_TILES) and area <= 8192
        for split in (1, 2, 3, 4, 6, 8) if can_split and not kernel.runs_at_load else (1,):
            if split > 1 and (steps % split or tiles * split > 2 * gpu.processors):
                continue
            is_crowded = tiles >= 2 * gpu.processors
            deepest = min(room, steps // split + 1, 4 if is_crowded else 6)
            # Unpipelined loads go through L1, which pays when other blocks hide their latency.
            plain = room > 0 and (steps <= split or (is_crowded and problem.depth <= 256))
            for stages in [deepest] * (deepest >= 3) + [1] * plain:
                yield Tiled(
                    rows=rows, columns=columns, depth=depth, split=split, warps=warps, stages=stages
                )


def _depths(kernel: PackedMatmul, depth: int) -> list[int]:
    """The step sizes that waste little, and that keep a convolution's steps within one tap."""
    lengths = {1: (32, 64, 128, 256), 2: (16, 32, 64, 128, 256), 4: (16, 32)}[
        kernel.precision.itemsize
    ]
    inner = kernel.a.axes[2]
    runs = [
        atom.right
        for load in kernel.a.loads
        for atom in dims.atoms(load.offset)
        if isinstance(atom, dims.Call) and isinstance(atom.right, int)
        if atom.left is inner.dim
    ]
    within_a_tap = [n for n in lengths if all(run % n == 0 for run in runs)]
    usable = [
        n for n in within_a_tap or lengths if n == lengths[0] or -depth % n <= max(depth // 3, 8)
    ]
    if kernel.precision.itemsize == 1 and len(usable) > 1:
        usable.pop(0)  # a step of one instruction never paid
    return usable[-3:]


def _with_tma(
    kernel: PackedMatmul, problem: _Problem, pixels: list[int], gpu: Architecture
) -> Iterator[TmaMatmul]:
    """With `pixels`, the left operand is the patches of that many images, rows and columns."""
    run = dims.typical(kernel.image.x.shape[3]) if kernel.image and pixels else 0
    longest = min(128 // problem.item, max(power_of_two_above(problem.depth), 64))
    depth = math.gcd(longest, run)
    steps = -(-problem.depth // depth)
    is_shallow = isinstance(kernel.a.shape[2], int) and steps <= MOST_UNROLLED
    addends = sum(x.dtype.itemsize for x in tma_addends(kernel))
    written = min(kernel.result.buffer.dtype.itemsize, 2)
    for rows, columns, warps, most in _TMA_TILES:
        tiles = problem.tiles(rows, columns)
        if problem.depth < 40 or columns >= 2 * problem.columns or tiles * 2 < gpu.processors:
            continue
        tile: dict[str, Any] = {"rows": rows, "columns": columns, "depth": depth, "warps": warps}
        tile |= {"box": best_box(pixels, rows)[0]} if pixels else {}
        blocks_per_sm = min(most, max(-(-tiles // gpu.processors), 2))
        counts = (columns // BAND,) if kernel.interleaved else (2, 4) if columns >= 128 else (1, 2)
        divided = dict.fromkeys(max(count // kernel.gates, 1) for count in counts)
        for pieces, unrolled in itertools.product(divided, [False, True][: 1 + is_shallow]):
            piece, stage = (
                rows * columns // pieces // kernel.gates,
                (rows + columns) * depth * problem.item,
            )
            room = gpu.shared_bytes_each(blocks_per_sm) - piece * (
                written + addends * (not unrolled)
            )
            stage = stage * steps + rows * columns * addends if unrolled else stage
            if (stages := min(room // stage, 4 if unrolled else 6)) >= 2 and (
                unrolled or steps > 1
            ):
                yield (TmaConvolution if pixels else TmaMatmul)(
                    **tile,
                    blocks_per_sm=blocks_per_sm,
                    pieces=pieces,
                    stages=stages,
                    unrolled=unrolled,
                )


def _cycles(tactic: Tiled | TmaMatmul, problem: _Problem, gpu: Architecture) -> float:
    split, area = tactic.split if isinstance(tactic, Tiled) else 1, tactic.rows * tactic.columns
    tiles = problem.tiles(tactic.rows, tactic.columns)
    if isinstance(tactic, TmaConvolution):
        tiles = best_box(problem.pixels, tactic.rows)[1] * -(-problem.columns // tactic.columns)
    turns = max(-(-tiles * split // gpu.processors), 1)
    steps = -(-problem.depth // (tactic.depth * split))
    if not problem.passes:
        rate = FP32_PRODUCTS * min(area / 4096, 1) ** 0.5
    else:
        rate = (WARPGROUP_PRODUCTS if tactic.rows >= 64 else WARP_PRODUCTS) * 2 / problem.item
        rate /= problem.passes if problem.passes == 1 else 2 * problem.passes  # splitting costs too
    edges = min(tactic.rows, problem.rows) + min(tactic.columns, problem.columns)
    loading, multiplying = edges * tactic.depth * problem.item / BYTES, area * tactic.depth / rate
    step = max(loading, multiplying) + 0.43 * min(loading, multiplying)
    if isinstance(tactic, TmaMatmul):
        start, step, blocks_per_sm = DESCRIPTORS, step * 0.85, tactic.blocks_per_sm
        step *= 1 + 0.15 * (tactic.stages == 2 and blocks_per_sm <= 2 and not tactic.unrolled)
        # In 8 bits the epilogue weighs twice as much, and only a second block can hide it.
        step *= 1 + 0.3 * (problem.item == 1 and blocks_per_sm == 1)
    else:
        start = (SPLIT_K + split * area // 9) * (split > 1)
        step += PROLOGUE * (problem.computes_operand and tactic.stages > 1)
        shared = tactic.stages * (tactic.rows + tactic.columns) * tactic.depth * problem.item
        registers = min(area + 60 * 32 * tactic.warps, 255 * 32 * tactic.warps)
        blocks_per_sm = max(min(gpu.shared_bytes // (shared + 1024), 65536 // registers, 16), 1)
    epilogue = area / 12
    hidden = epilogue + BLOCK + steps * (STEP + STALL * (tactic.stages == 1))  # by other blocks
    return start + turns * (steps * step + epilogue / 2 + hidden / min(blocks_per_sm, turns))
