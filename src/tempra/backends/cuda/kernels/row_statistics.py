"""Statistics of rows with no kernel of their own, for small products.

The product that writes the rows also stores the sums of their chunks. The one that multiplies them
adds those up. Each column of its tiles repeats that, which takes less time than a launch while
there are few.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tempra.backends.cuda.kernels.loops import terms_of
from tempra.backends.cuda.kernels.tactic import power_of_two_above
from tempra.backends.cuda.triton.writer import Writer
from tempra.lowering.kernels import TOTAL, Store
from tempra.symbolic import dims, scalar
from tempra.symbolic.buffer import Buffer
from tempra.symbolic.dims import Dim
from tempra.symbolic.dtypes import BOOL, F32
from tempra.symbolic.scalar import Reduction, Scalar

CHUNK = 16  # columns, which the narrowest tile has


class ChunkSums(NamedTuple):
    """buffer[row, chunk] is the sum of `term` over that chunk, with TOTAL for each element."""

    buffer: Buffer
    term: Scalar


def store_chunk_sums(
    out: Writer, sums: Sequence[ChunkSums], tile: str, row: Dim, width: Dim, shape: tuple[int, int]
) -> None:
    """Those of a tile of results that begins at column `start`, in rows of that width."""
    count, chunks = shape[1] // CHUNK, width // CHUNK
    chunk = out.tile("chunk", chunks, f"start // {CHUNK}", count, "columns")
    out.define(element := out.placeholder(F32), out.let(f"{tile}.to(tl.float32)"))
    for buffer, term in sums:
        terms = out.value(scalar.replace(term, {TOTAL: element}))
        total = f"tl.sum({terms}.reshape({shape[0]}, {count}, {CHUNK}), 2)"
        mask = " & ".join(out.live(row, chunk)) or None
        out.line(
            f"tl.store({out.pointer(buffer)} + {out.dim(row * chunks + chunk)}, {total}, {mask})"
        )


class StatisticsOfTile:
    """Writes the steps that compute some stores, of one number for each of a tile's `rows`."""

    def __init__(self, out: Writer, stores: Sequence[Store], row: Dim, rows: int) -> None:
        self._out, self._row, self._rows = out, row, rows
        self._values = {x: out.specialized(x.at([row])[1]) for x in stores}
        self._names = {x: out.name() for x in stores}
        self._terms: dict[Scalar, str] = {}
        for store, name in self._names.items():  # The epilogue must not load them.
            out.define(scalar.load(store.buffer, store.at([row])[0]), name)

    def load(self) -> None:
        out = self._out
        for total in (x for x in scalar.walk(*self._values.values()) if isinstance(x, Reduction)):
            length = power_of_two_above(dims.typical(total.axis.extent))
            chunk = out.tile("part_of_row", total.axis.extent, "0", length, "columns")
            self._terms[total] = out.let(terms_of(out, total, chunk, (self._rows, length)))

    def compute(self) -> None:
        out = self._out
        for total, terms in self._terms.items():
            out.define(total, out.let(f"intrinsics.row_add({terms})"))
        for store, name in self._names.items():
            out.line(f"{name} = {out.approximately(self._values[store])}")

    def store(self) -> None:
        """For other kernels. The first column of tiles does that."""
        self._out.define(is_first := self._out.placeholder(BOOL), "(start == 0)")
        for store, name in self._names.items():
            self._out.store(store, [self._row], name, is_first)
