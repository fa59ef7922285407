"""A small product finds the statistics of its rows from the tiles that it multiplies.

Each column of tiles repeats that work, which takes less time than a launch while there are few.
"""

from __future__ import annotations

from collections.abc import Sequence

from tempra.backends.cuda.triton.writer import Writer
from tempra.lowering.kernels import Store
from tempra.symbolic import scalar
from tempra.symbolic.dims import Dim
from tempra.symbolic.dtypes import BOOL
from tempra.symbolic.scalar import Reduction

_RUN = 8  # neighbouring elements that one thread holds


class RowSums:
    """Writes the steps for some stores, whose formulas have sums over whole tiles of that shape."""

    def __init__(
        self, out: Writer, stores: Sequence[Store], row: Dim, shape: tuple[int, int]
    ) -> None:
        self._out, self._row, self._shape = out, row, shape
        self._values = {x: out.specialized(x.at([row])[1]) for x in stores}
        parts = scalar.walk(*self._values.values())
        self._sums = {x: out.name() for x in parts if isinstance(x, Reduction)}
        self._names = {x: out.name() for x in stores}
        for store, name in self._names.items():  # The epilogue must not load them.
            out.define(scalar.load(store.buffer, store.at([row])[0]), name)

    def start(self) -> None:
        rows, depth = self._shape
        for name in self._sums.values():
            self._out.line(f"{name} = tl.zeros(({rows}, {depth // _RUN}), tl.float32)")

    def add(self, columns: Dim) -> None:
        out, (rows, depth) = self._out, self._shape
        for total, name in self._sums.items():
            terms = out.value(scalar.substitute(total.body, {total.axis: columns}))
            runs = (
                f"tl.broadcast_to({terms}, {self._shape}).reshape({rows}, {depth // _RUN}, {_RUN})"
            )
            out.line(f"{name} += tl.sum({runs}, 2)")

    def finish(self) -> None:
        out = self._out
        for total, name in self._sums.items():
            out.define(total, out.let(f"intrinsics.row_add({name})"))
        for store, name in self._names.items():
            out.line(f"{name} = {out.approximately(self._values[store])}")

    def store(self, condition: str) -> None:
        self._out.define(where := self._out.placeholder(BOOL), f"({condition})")
        for store, name in self._names.items():
            self._out.store(store, [self._row], name, where)
