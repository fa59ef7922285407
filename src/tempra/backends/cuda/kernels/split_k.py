"""Split-K: several blocks share a tile's depth.

Each stores its partial sums and counts itself in. The last adds them up in a fixed order, and runs
the epilogue.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from tempra.backends.cuda.triton.writer import Writer
from tempra.lowering.kernels import MatmulKernel
from tempra.symbolic import dims
from tempra.symbolic.buffer import Buffer, Role
from tempra.symbolic.dims import Dim
from tempra.symbolic.dtypes import I32

MOST_SPLIT_TILES = 512
SPLIT_K_COUNTERS = Buffer(Role.STATE, "split-K counters", I32, MOST_SPLIT_TILES)


def take_part(out: Writer, work: str, split: int) -> None:
    """Set `tile`, and this block's `part` of it, for a piece of work."""
    out.line(f"tile, part = {work} // {split}, {work} % {split}")


@contextmanager
def whole_sums(
    out: Writer, kernel: MatmulKernel, shapes: Mapping[str, tuple[int, int]], tiles: Dim, split: int
) -> Iterator[None]:
    """Inside, the variables of those shapes have the sums over the whole depth."""
    if split == 1:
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
