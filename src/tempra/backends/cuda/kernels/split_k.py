"""Split-K: several blocks share a tile's depth.

Each stores its partial sums and counts itself in. The last adds them up in a fixed order, and runs
the epilogue. Templates put the tile's number in `tile`, and the block's share of it in `part`.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from tempra.backends.cuda.kernels.tactic import power_of_two_above
from tempra.backends.cuda.triton.writer import Writer
from tempra.lowering.kernels import MatmulKernel
from tempra.symbolic import dims
from tempra.symbolic.buffer import Buffer, Role
from tempra.symbolic.dims import Dim
from tempra.symbolic.dtypes import I32

MOST_SPLIT_TILES = 512
SPLIT_K_COUNTERS = Buffer(Role.STATE, "split-K counters", I32, MOST_SPLIT_TILES)


def take_part(out: Writer, turn: str, tiles: Dim, split: int) -> None:
    """Set `tile` and `part`. Even where tiles go backwards, each one's parts start in order."""
    out.line(f"tile = {out.in_turn(f'{turn} // {split}', out.dim(tiles))}\npart = {turn} % {split}")


@contextmanager
def whole_sums(
    out: Writer, kernel: MatmulKernel, shapes: Mapping[str, tuple[int, int]], tiles: Dim, split: int
) -> Iterator[None]:
    """Inside, the variables of those shapes have the sums over the whole depth."""
    if split == 1:
        yield
        return
    if POLL:
        with polled(out, kernel, shapes, tiles, split):
            yield
        return
    area, tiles = sum(rows * columns for rows, columns in shapes.values()), out.size(tiles)
    most = min(MOST_SPLIT_TILES, 2 * dims.typical(tiles) + 16)
    out.conditions.append(dims.is_at_most(tiles, most))
    name = f"partial {kernel.result.buffer.name} {kernel.result.offset}"
    size = dims.minimum(tiles, most) * split * area
    memory = out.pointer(Buffer(Role.ACTIVATION, name, kernel.total.dtype, size))
    places, offset = {}, 0
    for total, (rows, columns) in shapes.items():
        within = f"tl.arange(0, {rows})[:, None] * {columns} + tl.arange(0, {columns})[None, :]"
        places[total] = out.let(f"{memory} + tile * {split * area} + ({within} + {offset})")
        out.line(f"tl.store({places[total]} + part * {area}, {total})")
        offset += rows * columns
    counter = f"{out.pointer(SPLIT_K_COUNTERS)} + tile"
    out.line(f'tl.debug_barrier()\narrived = tl.atomic_add({counter}, 1, sem="acq_rel")')
    with out.block(f"if arrived == {split - 1}"):
        out.line(f"tl.store({counter}, 0)")
        for total, place in places.items():
            parts = (f'tl.load({place} + {n * area}, cache_modifier=".cg")' for n in range(split))
            out.line(f"{total} = {' + '.join(parts)}")
        yield


POLL = True


@contextmanager
def polled(
    out: Writer, kernel: MatmulKernel, shapes: Mapping[str, tuple[int, int]], tiles: Dim, split: int
) -> Iterator[None]:
    area, tiles = sum(rows * columns for rows, columns in shapes.values()), out.size(tiles)
    most = tiles if isinstance(tiles, int) else 2 * dims.typical(tiles) + 16
    out.conditions.append(dims.is_at_most(tiles, most))
    size = power_of_two_above(max(most * (split - 1) * area, 2**18))
    memory = out.pointer(Buffer(Role.STATE, f"split-K sums {size}", I32, size))
    places, offset = {}, 0
    for total, (rows, columns) in shapes.items():
        within = f"tl.arange(0, {rows})[:, None] * {columns} + tl.arange(0, {columns})[None, :]"
        places[total] = out.let(f"{memory} + tile * {(split - 1) * area} + ({within} + {offset})")
        offset += rows * columns
    with out.block(f"if part < {split - 1}"):
        for total, place in places.items():
            out.line(f"intrinsics.send({place} + part * {area}, {total})")
    with out.block("else"):
        for total, place in places.items():
            out.line(f"{total} = intrinsics.receive({place}, {area}, {split - 1}, {total})")
        yield
