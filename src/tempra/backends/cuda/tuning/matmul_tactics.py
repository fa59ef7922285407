"""The ways to compute a matrix product, with the most promising first."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from tempra.backends.cuda.kernels.matmul import (
    BAND,
    PackedMatmul,
    Tiled,
    uses_3xtf32,
)
from tempra.backends.cuda.kernels.ping_pong import PingPong, PingPongConvolution, staging_rings
from tempra.backends.cuda.kernels.resident_weights import ResidentWeights, can_stay_resident
from tempra.backends.cuda.kernels.split_k import MOST_SPLIT_TILES
from tempra.backends.cuda.kernels.tactic import Size, Tactic, power_of_two_above
from tempra.backends.cuda.kernels.tma_convolution import (
    TmaConvolution,
    best_box,
    can_gather_with_tma,
)
from tempra.backends.cuda.kernels.tma_matmul import TmaMatmul, can_use_tma, tma_addends
from tempra.backends.cuda.targets import Architecture
from tempra.backends.cuda.tuning.cost_model import CostModel, MatmulProblem, MatmulTactic
from tempra.scheduling.gates import GATE_COLUMNS
from tempra.symbolic import dims
from tempra.symbolic.dtypes import F32
from tempra.symbolic.scalar import Apply, Check

MOST_UNROLLED, LEAST_SPLIT_STEPS = 4, 32
LEAST_PING_PONG = 2**28  # multiplications
RESIDENT_SCRATCH = 32  # registers
L1_BYTES = 2**15

# Rows, columns, warps, and the most blocks that share a processor.
_TMA_TILES = (
    *((128, 256, 8, 1), (256, 128, 8, 1), (128, 128, 8, 1), (128, 128, 4, 2), (128, 128, 8, 2)),
    *((64, 256, 4, 2), (256, 64, 8, 2), (128, 64, 4, 3), (128, 64, 4, 2), (64, 128, 4, 3)),
    (64, 64, 4, 4),
    *((128, 192, 8, 1), (128, 160, 8, 1), (128, 96, 4, 2)),
    *((64, 192, 4, 2), (64, 160, 4, 2), (64, 96, 4, 3)),
)
_PING_PONG_TILES = (
    *((128, columns) for columns in (128, 160, 96, 64)),
    *((64, columns) for columns in (256, 192, 160, 128)),
    (256, 64),
)
_RESIDENT_TILES = (64, 4), (128, 4), (128, 8)  # rows and warps


def problem_of(kernel: PackedMatmul, size: Size, gpu: Architecture) -> MatmulProblem:
    batch, rows, columns = map(size, (*kernel.result.shape[:2], kernel.b.shape[2]))
    computes = any(isinstance(x, Apply) and x.function in ("add", "mul") for x in kernel.a.parts)
    depth, item = size(kernel.a.shape[2]), kernel.precision.itemsize
    pixels = [*map(size, kernel.image.result.shape[:-1])] if kernel.image else []
    passes = 3 if uses_3xtf32(kernel, gpu) else int(item < 4 or kernel.tf32)
    return MatmulProblem(batch, rows, columns, depth, item, computes, passes, pixels)


def matmul_tactics(kernel: PackedMatmul, size: Size, gpu: Architecture) -> Sequence[Tactic]:
    problem = problem_of(kernel, size, gpu)
    found: list[MatmulTactic] = list(_tiled(kernel, problem, gpu))
    # Gluon finds no layout for the stores that report an index out of range.
    checks = any(isinstance(x, Check) for formula in kernel.formulas for x in formula.parts)
    can_use_gluon = gpu.has_wgmma and not checks and isinstance(kernel.a.shape[2], int)
    is_matrix = gpu.is_hopper_or_later and can_use_tma(kernel)
    if is_matrix or (gpu.is_hopper_or_later and can_gather_with_tma(kernel)):
        pixels = [] if is_matrix else problem.pixels
        found += _with_tma(kernel, problem, pixels, gpu)
        if can_use_gluon:
            found += _ping_pongs(kernel, problem, pixels, gpu)
    if can_use_gluon and can_stay_resident(kernel):
        found += _with_resident_weights(kernel, problem, gpu)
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
        for split in _splits(kernel, tiles, steps, gpu) if area <= 8192 else (1,):
            is_crowded = tiles >= 2 * gpu.processors
            deepest = min(room, steps // split + 1, 4 if is_crowded else 6)
            # Unpipelined loads go through L1, which pays when other blocks hide their latency.
            plain = room > 0 and (steps <= split or (is_crowded and problem.depth <= 256))
            for stages in [deepest] * (deepest >= 3) + [1] * plain:
                yield Tiled(
                    rows=rows, columns=columns, depth=depth, split=split, warps=warps, stages=stages
                )


def _splits(kernel: PackedMatmul, tiles: int, steps: int, gpu: Architecture) -> list[int]:
    if tiles >= min(gpu.processors, MOST_SPLIT_TILES) or kernel.runs_at_load:
        return [1]
    return [n for n in (1, 2, 3, 4, 6, 8) if steps % n == 0 and tiles * n <= 2 * gpu.processors]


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
    depth = _tma_depth(kernel, problem, pixels)
    steps = -(-problem.depth // depth)
    is_shallow = isinstance(kernel.a.shape[2], int) and steps <= MOST_UNROLLED
    addends = sum(x.dtype.itemsize for x in tma_addends(kernel))
    written = min(kernel.result.buffer.dtype.itemsize, 2)
    for rows, columns, warps, most in _TMA_TILES:
        tiles = problem.tiles(rows, columns)
        if problem.depth < 16 or not _suits(columns, problem):
            continue
        tile: dict[str, Any] = {"rows": rows, "columns": columns, "depth": depth, "warps": warps}
        tile |= {"box": best_box(pixels, rows)[0]} if pixels else {}
        for split, pieces, unrolled in itertools.product(
            _splits(kernel, tiles, steps, gpu) if steps >= LEAST_SPLIT_STEPS else [1],
            _piece_counts(kernel, columns),
            [False, True][: 1 + is_shallow],
        ):
            blocks_per_sm = min(most, max(-(-tiles * split // gpu.processors), 2))
            piece = rows * columns // pieces // kernel.gates
            room = gpu.shared_bytes_each(blocks_per_sm)
            room -= piece * (written + addends * (not unrolled))
            stage = (rows + columns) * depth * problem.item
            stage = stage * steps + rows * columns * addends if unrolled else stage
            stages = min(room // stage, 4 if unrolled else 6)
            if stages >= 2 and (unrolled or steps > 1) and 2 * tiles * split >= gpu.processors:
                yield (TmaConvolution if pixels else TmaMatmul)(
                    **tile,
                    blocks_per_sm=blocks_per_sm,
                    pieces=pieces,
                    stages=stages,
                    unrolled=unrolled,
                    split=split,
                )


def _suits(columns: int, problem: MatmulProblem) -> bool:
    """A width that is no power of two must divide the columns, or nearly so."""
    is_even = columns.bit_count() == 1 or -problem.columns % columns <= columns // 8
    return is_even and columns < 2 * problem.columns


def _tma_depth(kernel: PackedMatmul, problem: MatmulProblem, pixels: list[int]) -> int:
    """Of a step of up to 128 bytes, which stays within a tap."""
    run = dims.typical(kernel.image.x.shape[3]) if kernel.image and pixels else 0
    return math.gcd(min(128 // problem.item, max(power_of_two_above(problem.depth), 32)), run)


def _ping_pongs(
    kernel: PackedMatmul, problem: MatmulProblem, pixels: list[int], gpu: Architecture
) -> Iterator[PingPong]:
    """Small or shallow products do not earn back the time that a producer takes to start."""
    depth = _tma_depth(kernel, problem, pixels)
    if problem.depth * problem.item < 64 or problem.multiplications < LEAST_PING_PONG:
        return
    staged = {ring: view.dtype.itemsize for view, ring in staging_rings(kernel)}
    for rows, columns in _PING_PONG_TILES:
        tiles, area = problem.tiles(rows, columns), rows * columns
        counts, turns = _piece_counts(kernel, columns), -(-tiles // gpu.processors)
        if not counts or not _suits(columns, problem) or 2 * tiles < gpu.processors:
            continue
        tile: dict[str, Any] = {"rows": rows, "columns": columns, "depth": depth, "warps": 4}
        tile |= {"box": best_box(pixels, rows)[0]} if pixels else {}
        is_small, uses = area <= 8192, turns * -(-problem.depth // depth)
        for consumers in {min(turns, 2), min(turns, 2 + is_small)}:
            # A block with one small tile leaves room for the next kernel's.
            blocks_per_sm = 1 + (consumers == 1 and is_small)
            room = gpu.shared_bytes_each(blocks_per_sm)
            room -= consumers * area // kernel.gates * sum(staged.values())
            stages = min(room // ((rows + columns) * depth * problem.item), max(uses, 2), 8)
            if stages >= min(uses, 3):
                yield (PingPongConvolution if pixels else PingPong)(
                    **tile,
                    pieces=counts[0],
                    stages=stages,
                    consumers=consumers,
                    blocks_per_sm=blocks_per_sm,
                )


def _with_resident_weights(
    kernel: PackedMatmul, problem: MatmulProblem, gpu: Architecture
) -> Iterator[ResidentWeights]:
    depth = max(n for n in _depths(kernel, problem.depth) if n * problem.item <= 128)
    steps = -(-problem.depth // depth)
    narrowest = max(BAND if kernel.interleaved else 16, GATE_COLUMNS * kernel.gates)
    for columns, (rows, warps) in itertools.product((16, 32, 64, 128), _RESIDENT_TILES):
        if not narrowest <= columns <= max(power_of_two_above(problem.columns), narrowest):
            continue
        size, tiles = steps * depth * columns * problem.item, problem.tiles(rows, columns)
        if tiles < rows // 64 * gpu.processors:
            continue
        share = rows // (16 * warps)  # A thread has twice so many rows.
        held = share * columns // 2 + columns // 2 + RESIDENT_SCRATCH
        for warps_per_sm in (24, 16, 8):
            blocks_per_sm = warps_per_sm // warps
            tactic = ResidentWeights(
                rows=rows, columns=columns, depth=depth, warps=warps, blocks_per_sm=blocks_per_sm
            )
            stages = min((tactic.registers - held) // (share * depth * problem.item // 8), steps)
            fits = size * blocks_per_sm <= gpu.shared_bytes - L1_BYTES * (warps_per_sm > 8)
            if fits and stages >= min(steps, 2):
                yield replace(tactic, stages=stages)


def _piece_counts(kernel: PackedMatmul, columns: int) -> list[int]:
    """Into how many equal slices an epilogue may cut a tile. Each must be a power of two."""
    widest = columns & -columns
    if kernel.interleaved:
        return [columns // BAND] * (widest >= BAND)
    if widest < columns:
        return [columns // widest]
    counts = (2, 4) if columns >= 128 else (1, 2)
    return [*dict.fromkeys(max(count // kernel.gates, 1) for count in counts)]
