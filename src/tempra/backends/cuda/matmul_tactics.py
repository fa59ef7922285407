"""The ways to compute a matrix product, ranked by a rough model of their cycles.

The model only has to put the best tactic among the few that are timed. Its constants are a
least-squares fit to about 2,000 timings on Hopper GPUs, where its first choice was on average 7%
slower than the best of twelve. Without a GPU, that first choice is taken.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tempra.backends.cuda.matmul import MOST_SPLIT_TILES, Tiled
from tempra.backends.cuda.matmul_streamed import Streamed, can_stream, streamed_addends
from tempra.backends.cuda.tactic import Size, Tactic, power_of_two_above
from tempra.backends.cuda.targets import Architecture
from tempra.graph import dims
from tempra.graph.dtypes import F16
from tempra.graph.scalar import Apply
from tempra.lowering.kernels import Matmul

# What one processor does in a cycle: bytes from the L2 cache, and products.
BYTES, WARPGROUP_PRODUCTS, WARP_PRODUCTS, FP32_PRODUCTS = 42, 5800, 770, 80
# Cycles: for a block, a step, a step whose loads are not ahead of it, and one that computes its
# operand; to set up the copy engine; to meet the other parts of a split tile.
BLOCK, STEP, STALL, PROLOGUE, DESCRIPTORS, MEETING = 220, 35, 150, 300, 1250, 1200

# Rows, columns, warps, and the most blocks that share a processor.
_STREAMED_TILES = (
    *((128, 256, 8, 1), (256, 128, 8, 1), (128, 128, 8, 1), (128, 128, 4, 2), (64, 256, 4, 2)),
    *((128, 64, 4, 2), (64, 128, 4, 3), (64, 64, 4, 4)),
)


class _Problem(NamedTuple):
    batch: int
    rows: int
    columns: int
    depth: int
    item: int  # bytes of an operand's element
    computes_operand: bool

    def tiles(self, rows: int, columns: int) -> int:
        return self.batch * -(-self.rows // rows) * -(-self.columns // columns)


def matmul_tactics(kernel: Matmul, size: Size, gpu: Architecture) -> Sequence[Tactic]:
    batch, rows, columns = map(size, kernel.result.shape)
    computes = any(isinstance(x, Apply) and x.function in ("add", "mul") for x in kernel.a.parts)
    problem = _Problem(
        batch, rows, columns, size(kernel.a.shape[2]), kernel.precision.itemsize, computes
    )
    found: list[Tiled | Streamed] = list(_tiled(kernel, problem, gpu))
    if gpu.is_hopper_or_later and can_stream(kernel):
        found += _streamed(problem, len(streamed_addends(kernel)), gpu)
    cycles = {tactic: _cycles(tactic, problem, gpu) for tactic in found}
    # Tactics of one tile tend to be good or bad together, so other tiles get their turn first.
    seen: Counter[object] = Counter()
    for tactic in sorted(cycles, key=cycles.__getitem__):
        tile = type(tactic), tactic.rows, tactic.columns
        cycles[tactic] *= 1.1 ** seen[tile]
        seen[tile] += 1
    return sorted(cycles, key=cycles.__getitem__)


def _tiled(kernel: Matmul, problem: _Problem, gpu: Architecture) -> Iterator[Tiled]:
    lengths, largest = (16, 32, 64, 128, 256), 128 * 256 if kernel.precision == F16 else 64 * 128
    sides = (
        [n for n in lengths if n <= max(power_of_two_above(side), 16)]
        for side in (problem.rows, problem.columns)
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


def _depths(kernel: Matmul, depth: int) -> list[int]:
    """The step sizes that waste little, and that keep a convolution's steps within one tap."""
    lengths = (16, 32, 64, 128, 256) if kernel.precision == F16 else (16, 32)
    inner = kernel.a.axes[2]
    runs = [
        atom.right
        for load in kernel.a.loads
        for atom in dims.atoms(load.offset)
        if isinstance(atom, dims.Call) and inner in atom.variables and isinstance(atom.right, int)
    ]
    within_a_tap = [n for n in lengths if all(run % n == 0 for run in runs)]
    usable = [n for n in within_a_tap or lengths if n == 16 or -depth % n <= max(depth // 3, 8)]
    return usable[-3:]


def _streamed(problem: _Problem, addends: int, gpu: Architecture) -> Iterator[Streamed]:
    for rows, columns, warps, most in _STREAMED_TILES:
        tiles = problem.tiles(rows, columns)
        if problem.depth < 40 or columns >= 2 * problem.columns or tiles * 2 < gpu.processors:
            continue
        residents = min(most, max(-(-tiles // gpu.processors), 2))
        for pieces in (2, 4) if columns >= 128 else (1, 2):
            room = gpu.shared_bytes_each(residents) - rows * columns // pieces * 2 * (1 + addends)
            if (stages := min(room // ((rows + columns) * 64 * 2), 6)) >= 2:
                yield Streamed(
                    rows=rows,
                    columns=columns,
                    depth=64,
                    residents=residents,
                    pieces=pieces,
                    warps=warps,
                    stages=stages,
                )


def _cycles(tactic: Tiled | Streamed, problem: _Problem, gpu: Architecture) -> float:
    split, area = tactic.split if isinstance(tactic, Tiled) else 1, tactic.rows * tactic.columns
    turns = max(-(-problem.tiles(tactic.rows, tactic.columns) * split // gpu.processors), 1)
    steps = -(-problem.depth // (tactic.depth * split))
    if problem.item == 4:
        rate = FP32_PRODUCTS * min(area / 4096, 1) ** 0.5
    else:
        rate = WARPGROUP_PRODUCTS if tactic.rows >= 64 else WARP_PRODUCTS
    edges = min(tactic.rows, problem.rows) + min(tactic.columns, problem.columns)
    loading, multiplying = edges * tactic.depth * problem.item / BYTES, area * tactic.depth / rate
    step = max(loading, multiplying) + 0.43 * min(loading, multiplying)
    if isinstance(tactic, Streamed):
        start, step, residents = DESCRIPTORS, step * 0.85, tactic.residents
        step *= 1 + 0.15 * (tactic.stages == 2 and residents <= 2)
    else:
        start = (MEETING + split * area // 9) * (split > 1)
        step += PROLOGUE * (problem.computes_operand and tactic.stages > 1)
        shared = tactic.stages * (tactic.rows + tactic.columns) * tactic.depth * problem.item
        registers = min(area + 60 * 32 * tactic.warps, 255 * 32 * tactic.warps)
        residents = max(min(gpu.shared_bytes // (shared + 1024), 65536 // registers, 16), 1)
    epilogue = area / 12
    hidden = epilogue + BLOCK + steps * (STEP + STALL * (tactic.stages == 1))  # by other blocks
    return start + turns * (steps * step + epilogue / 2 + hidden / min(residents, turns))
