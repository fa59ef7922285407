"""The ways to compute a matrix product, with the most promising first."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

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
from tempra.backends.cuda.tuning.cost_model import CostModel, MatmulProblem
from tempra.scheduling.gates import GATE_COLUMNS
from tempra.symbolic import dims
from tempra.symbolic.dtypes import F32
from tempra.symbolic.scalar import Apply

MOST_UNROLLED = 4  # steps

# Rows, columns, warps, and the most blocks that share a processor.
_TMA_TILES = (
    *((128, 256, 8, 1), (256, 128, 8, 1), (128, 128, 8, 1), (128, 128, 4, 2), (128, 128, 8, 2)),
    *((64, 256, 4, 2), (256, 64, 8, 2), (128, 64, 4, 3), (128, 64, 4, 2), (64, 128, 4, 3)),
    (64, 64, 4, 4),
)
# These are for products whose columns they divide, or nearly so.
_UNEVEN_TILES = (
    *((128, 192, 8, 1), (128, 160, 8, 1), (128, 96, 4, 2)),
    *((64, 192, 4, 2), (64, 160, 4, 2), (64, 96, 4, 3)),
)


def problem_of(kernel: PackedMatmul, size: Size, gpu: Architecture) -> MatmulProblem:
    batch, rows, columns = map(size, (*kernel.result.shape[:2], kernel.b.shape[2]))
    computes = any(isinstance(x, Apply) and x.function in ("add", "mul") for x in kernel.a.parts)
    depth, item = size(kernel.a.shape[2]), kernel.precision.itemsize
    pixels = [*map(size, kernel.image.result.shape[:-1])] if kernel.image else []
    passes = 3 if uses_3xtf32(kernel, gpu) else int(item < 4 or kernel.tf32)
    return MatmulProblem(batch, rows, columns, depth, item, computes, passes, pixels)


def matmul_tactics(kernel: PackedMatmul, size: Size, gpu: Architecture) -> Sequence[Tactic]:
    problem = problem_of(kernel, size, gpu)
    found: list[Tiled | TmaMatmul] = list(_tiled(kernel, problem, gpu))
    if gpu.is_hopper_or_later and can_use_tma(kernel):
        found += _with_tma(kernel, problem, [], gpu)
    elif gpu.is_hopper_or_later and can_gather_with_tma(kernel):
        found += _with_tma(kernel, problem, problem.pixels, gpu)
    cycles = {tactic: CostModel().cycles(tactic, problem, gpu) for tactic in found}
    # Tactics of one tile tend to be good or bad together, so other tiles get their turn first.
    seen: Counter[object] = Counter()
    for tactic in sorted(cycles, key=cycles.__getitem__):
        tile = type(tactic), tactic.rows, tactic.columns, getattr(tactic, "unrolled", False)
        cycles[tactic] *= 1.1 ** seen[tile]
        seen[tile] += 1
    return sorted(cycles, key=cycles.__getitem__)


def _tiled(kernel: PackedMatmul, problem: MatmulProblem, gpu: Architecture) -> Iterator[Tiled]:
    lengths, largest = (
        (16, 32, 64, 128, 256),
        128 * 256 if kernel.precision != F32 else 64 * 128 * (1 + bool(problem.passes)),
    )
    weight_bytes = 4 if kernel.encoded else problem.item  # Each code arrives in its whole word.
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
        stage = (rows * problem.item + columns * weight_bytes) * depth
        room = gpu.shared_bytes_each(1 if warps == 8 else 2) // stage
        can_split = tiles < min(gpu.processors, MOST_SPLIT_TILES) and area <= 8192
        can_split &= not kernel.runs_at_load
        for split in (1, 2, 3, 4, 6, 8) if can_split else (1,):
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
    kernel: PackedMatmul, problem: MatmulProblem, pixels: list[int], gpu: Architecture
) -> Iterator[TmaMatmul]:
    """With `pixels`, the left operand is the patches of that many images, rows and columns."""
    run = dims.typical(kernel.image.x.shape[3]) if kernel.image and pixels else 0
    longest = min(128 // problem.item, max(power_of_two_above(problem.depth), 32))
    depth = math.gcd(longest, run)
    steps = -(-problem.depth // depth)
    is_shallow = isinstance(kernel.a.shape[2], int) and steps <= MOST_UNROLLED
    addends = sum(x.dtype.itemsize for x in tma_addends(kernel))
    written = min(kernel.result.buffer.dtype.itemsize, 2)
    uneven = (tile for tile in _UNEVEN_TILES if -problem.columns % tile[1] <= tile[1] // 8)
    for rows, columns, warps, most in (*_TMA_TILES, *uneven):
        tiles = problem.tiles(rows, columns)
        if problem.depth < 16 or columns >= 2 * problem.columns or tiles * 2 < gpu.processors:
            continue
        tile: dict[str, Any] = {"rows": rows, "columns": columns, "depth": depth, "warps": warps}
        tile |= {"box": best_box(pixels, rows)[0]} if pixels else {}
        blocks_per_sm = min(most, max(-(-tiles // gpu.processors), 2))
        counts = _piece_counts(kernel, columns)
        for pieces, unrolled in itertools.product(counts, [False, True][: 1 + is_shallow]):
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


def _piece_counts(kernel: PackedMatmul, columns: int) -> list[int]:
    """Into how many equal slices an epilogue may cut a tile. Each must be a power of two."""
    widest = columns & -columns
    if kernel.interleaved:
        return [columns // BAND] * (widest >= BAND)
    if widest < columns:
        return [columns // widest]
    counts = (2, 4) if columns >= 128 else (1, 2)
    return [*dict.fromkeys(max(count // kernel.gates, 1) for count in counts)]
