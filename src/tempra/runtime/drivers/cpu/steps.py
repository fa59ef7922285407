"""Steps bound to linked code, and the jobs for the thread pool that run them at given sizes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from tempra.program.records import STATUS, Launch, TensorMap
from tempra.runtime.drivers.cpu.linking import LinkedCode
from tempra.runtime.drivers.cpu.thread_pool import Job, PoolShare
from tempra.runtime.execution.arguments import WHOLE, ArgumentTable, StageLayout
from tempra.runtime.execution.runner import address_of
from tempra.symbolic.buffer import Buffer
from tempra.symbolic.dtypes import Array


class LinkedSteps:
    """A kernel takes the argument table, and its *picks*: the numbers of its arguments' cells."""

    def __init__(
        self, table: ArgumentTable, library: LinkedCode, constants: Mapping[Buffer, Array]
    ) -> None:
        self.table, self._library = table, library  # The library must stay mapped.
        self._constants = {x: constants[x] for x in table.fixed if x != STATUS}
        self._cells = table.cells(lambda x: 0 if x == STATUS else address_of(constants[x]))
        self._status_cell = table.cell_of.get(STATUS)
        self._picks = [*map(self._picks_of, table.launches)]
        rows = [
            (library[launch.function.name], address_of(picks), table.cell_of[launch.blocks])
            for launch, picks in zip(table.launches, self._picks, strict=True)
        ]
        self._rows = np.array(rows, np.int64).reshape(-1, 3)

    def cells(self, layout: StageLayout, arena: int, status: Array) -> Array:
        """A table in which only the ports are left to fill."""
        cells = self._cells.copy()
        layout.fill(cells, arena)
        if self._status_cell is not None:
            cells[self._status_cell] = address_of(status)
        return cells

    def job(self, pool: PoolShare, layout: StageLayout, cells: Array, part: slice = WHOLE) -> Job:
        rows = self._rows_at(layout.launches_in(part), cells)
        return Job(pool, rows, cells, layout.workspace_bytes)

    def repeated_job(self, pool: PoolShare, layout: StageLayout, cells: Array, rounds: int) -> Job:
        """The steps again and again. In `cells`, the ports of every round precede the rest."""
        ports, turns = len(self.table.ports), np.arange(rounds)
        once = self._rows_at(layout.launches, cells[(rounds - 1) * ports :])
        rows, kept = np.tile(once, (rounds, 1, 1)), []
        for place, number in enumerate(layout.launches):
            first = self._picks[number]
            shifts = ports * np.where(first < ports, turns[:, None], rounds - 1)
            kept.append(picks := (first + shifts).astype(np.int32))
            rows[:, place, 1] = address_of(picks) + turns * first.nbytes
        return Job(pool, rows.reshape(-1, 3), cells, layout.workspace_bytes, kept)

    def _rows_at(self, launches: Sequence[int], cells: Array) -> Array:
        """For each launch: its function, the address of its picks, and its number of blocks."""
        rows = self._rows.take(np.array(launches, np.intp), axis=0)
        rows[:, 2] = cells.take(rows[:, 2])
        return rows

    def _picks_of(self, launch: Launch) -> Array:
        picks = []
        for argument in launch.arguments:
            assert not isinstance(argument, TensorMap)
            picks.append(self.table.cell_of[argument])
        return np.array(picks, np.int32)
