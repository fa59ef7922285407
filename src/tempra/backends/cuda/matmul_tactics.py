"""Rank the ways to compute a matrix product by a rough model of their cycles.

The model only has to put the best tactic among the first dozen, since those are timed. Without a
GPU, the first is taken.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from tempra.backends.cuda.matmul import MOST_SPLIT_TILES, Tiled
from tempra.backends.cuda.matmul_streamed import Streamed, can_stream
from tempra.backends.cuda.tactic import Size, Tactic, power_of_two_above
from tempra.backends.cuda.targets import Architecture
from tempra.graph import dims
from tempra.graph.dtypes import F16
from tempra.lowering.kernels import Matmul

# Per processor and cycle, on an H100.
BYTES_FROM_L2 = 40
PRODUCTS_IN_FP16, PRODUCTS_IN_SMALL_TILES, PRODUCTS_IN_FP32 = 3400, 1300, 80
# In cycles.
LATENCY, STEP, SPLIT = 1200, 90, 2200


def matmul_tactics(kernel: Matmul, size: Size, gpu: Architecture) -> list[Tactic]:
    problem = (*map(size, kernel.result.shape), size(kernel.a.shape[2]))
    found: list[Tiled | Streamed] = list(_tiled(kernel, problem, gpu))
    if gpu.is_hopper_or_later and can_stream(kernel):
        found += _streamed(problem, gpu)
    found.sort(key=lambda tactic: _cycles(tactic, kernel, problem, gpu))
    # Tactics of one tile tend to be good or bad together, so other tiles get their turn first.
    turns: dict[object, Iterator[int]] = {}
    turn = {
        t: next(turns.setdefault((type(t), t.rows, t.columns), itertools.count())) for t in found
    }
    return sorted(found, key=lambda t: _cycles(t, kernel, problem, gpu) * 1.12 ** turn[t])


def _tiled(kernel: Matmul, problem: tuple[int, ...], gpu: Architecture) -> Iterator[Tiled]:
    batch, *sides, depth = problem
    is_half, item = kernel.precision == F16, kernel.precision.itemsize
    lengths = (16, 32, 64, 128, 256) if is_half else (16, 32, 64, 128)
    choices = [[n for n in lengths if n <= max(power_of_two_above(side), 16)] for side in sides]
    for rows, columns, deep in itertools.product(*choices, _depths(kernel, depth)):
        if rows * columns > (128 * 256 if is_half else 64 * 128):
            continue
        tiles = batch * -(-sides[0] // rows) * -(-sides[1] // columns)
        steps, stage = -(-depth // deep), (rows + columns) * deep * item
        warps = (
            8
            if rows * columns > (128 * 128 if is_half else 64 * 64)
            else 4
            if rows * columns > 512
            else 2
        )
        can_split = tiles < min(gpu.processors, MOST_SPLIT_TILES) and not kernel.runs_at_load
        for split in (1, 2, 3, 4, 6, 8) if can_split and rows * columns <= 8192 else (1,):
            if split == 1 or (steps % split == 0 and tiles * split <= 2 * gpu.processors):
                # Half the shared memory lets the next kernel's blocks, or a second block, move in.
                room = gpu.shared_bytes_each(1 if warps == 8 else 2)
                stages = min(
                    room // stage, steps // split + 1, 6 if tiles < 2 * gpu.processors else 4
                )
                if stages >= min(3, steps // split + 1):
                    stages = 1 if steps == split else stages
                    yield Tiled(
                        rows=rows,
                        columns=columns,
                        depth=deep,
                        split=split,
                        warps=warps,
                        stages=stages,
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


def _streamed(problem: tuple[int, ...], gpu: Architecture) -> Iterator[Streamed]:
    _, total_rows, total_columns, depth = problem
    deep = min(max(power_of_two_above(depth), 16), 64)
    shapes = [(128, 256, 8, 1), (256, 128, 8, 1), (128, 128, 8, 1), (128, 128, 4, 2), (64, 256, 4, 2),
              (128, 64, 4, 2), (64, 128, 4, 3), (64, 64, 4, 4), (128, 32, 4, 4)]  # fmt: skip
    for rows, columns, warps, residents in shapes:
        tiles = -(-total_rows // rows) * -(-total_columns // columns)
        if columns < 2 * total_columns and tiles * 2 >= gpu.processors:
            residents = min(residents, max(-(-tiles // gpu.processors), 2))
            for pieces in {256: (2, 4), 128: (2, 4)}.get(columns, (1,)):
                room = gpu.shared_bytes_each(residents) - rows * columns // pieces * 2
                if (stages := min(room // ((rows + columns) * deep * 2), 6)) >= 2:
                    yield Streamed(rows=rows, columns=columns, depth=deep, residents=residents,
                                   pieces=pieces, warps=warps, stages=stages)  # fmt: skip


def _cycles(
    tactic: Tiled | Streamed, kernel: Matmul, problem: tuple[int, ...], gpu: Architecture
) -> float:
    batch, rows, columns, depth = problem
    split = tactic.split if isinstance(tactic, Tiled) else 1
    blocks = batch * -(-rows // tactic.rows) * -(-columns // tactic.columns) * split
    turns = max(-(-blocks // gpu.processors), 1)
    steps, area = -(-depth // (tactic.depth * split)), tactic.rows * tactic.columns
    edges = min(tactic.rows, rows) + min(tactic.columns, columns)
    if kernel.precision != F16:
        rate = PRODUCTS_IN_FP32 * min(area / 4096, 1) ** 0.5
    else:
        rate = (
            PRODUCTS_IN_FP16 * min(tactic.columns / 128, 1) ** 0.5
            if tactic.rows >= 64
            else PRODUCTS_IN_SMALL_TILES
        )
    step = max(
        edges * tactic.depth * kernel.precision.itemsize / BYTES_FROM_L2, area * tactic.depth / rate
    )
    epilogue = area * (4 + min(kernel.result.values.cost, 16)) / 128
    if isinstance(tactic, Streamed):
        return LATENCY + turns * (steps * step * 0.85 + epilogue / tactic.residents)
    together = min(turns, 1 if tactic.warps == 8 else 2 if area > 4096 else 4)
    waiting = LATENCY + steps * max(STEP, LATENCY / 2 / tactic.stages - step)
    return turns * (steps * step + epilogue + waiting / together) + (SPLIT + split * area / 12) * (
        split > 1
    )
