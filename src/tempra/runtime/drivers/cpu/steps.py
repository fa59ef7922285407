"""Steps bound to linked code. Their arguments are cells of one table, which each shape fills in."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from tempra.program.records import Launch, Step, TensorMap
from tempra.runtime.drivers.cpu.linking import LinkedCode
from tempra.runtime.drivers.cpu.memory import address_of
from tempra.runtime.drivers.cpu.thread_pool import Job, PoolShare
from tempra.runtime.execution.shapes import Sizes
from tempra.symbolic.buffer import Buffer
from tempra.symbolic.dims import Dim
from tempra.symbolic.dtypes import Array


class LinkedSteps:
    def __init__(
        self,
        steps: Sequence[Step],
        library: LinkedCode,
        constants: Mapping[Buffer, Array],
        leading: Sequence[Buffer] = (),
    ) -> None:
        """The `leading` buffers take the first cells, which are left for the caller to fill."""
        self._steps, self._library = steps, library  # the library must stay mapped
        self._numbers: dict[Buffer | TensorMap | Dim, int] = {b: n for n, b in enumerate(leading)}
        self._picks = {id(x): self._pick(x) for step in steps for x in step.launches}
        self._calls = {
            id(x): (library[x.function.name], address_of(self._picks[id(x)]))
            for step in steps
            for x in step.launches
        }
        self._cells = np.zeros(len(self._numbers), np.int64)
        self._sizes: list[tuple[int, Dim]] = []
        self._constants: list[Array] = []
        for argument, number in list(self._numbers.items())[len(leading) :]:
            assert not isinstance(argument, TensorMap)
            if isinstance(argument, Buffer):
                self._constants.append(constants[argument])
                self._cells[number] = address_of(constants[argument])
            else:
                self._sizes.append((number, argument))

    def cells(self, sizes: Sizes) -> Array:
        cells = self._cells.copy()
        for number, dim in self._sizes:
            cells[number] = sizes(dim)
        return cells

    def job(
        self, pool_share: PoolShare, sizes: Sizes, cells: Array, part: slice = slice(None)
    ) -> Job:
        launches = sizes.launches(self._steps[part])
        steps = [(*self._calls[id(x)], sizes(x.blocks)) for x in launches]
        workspace = max((sizes(x.workspace) for x in launches), default=0)
        return Job(pool_share, np.array(steps, np.int64).reshape(-1, 3), cells, workspace)

    def repeated_job(
        self, pool_share: PoolShare, sizes: Sizes, cells: Array, own: int, rounds: int
    ) -> Job:
        """The steps again and again. Each round has `own` leading cells, and shares the rest."""
        launches, turns = sizes.launches(self._steps), np.arange(rounds)
        table, kept = np.empty((rounds, len(launches), 3), np.int64), []
        for number, launch in enumerate(launches):
            first = self._picks[id(launch)]
            picks = (first + own * np.where(first < own, turns[:, None], rounds - 1)).astype("i4")
            kept.append(picks)
            table[:, number] = self._calls[id(launch)][0], address_of(picks), sizes(launch.blocks)
            table[:, number, 1] += turns * first.nbytes
        workspace = max((sizes(x.workspace) for x in launches), default=0)
        return Job(pool_share, table.reshape(-1, 3), cells, workspace, kept)

    def _pick(self, launch: Launch) -> Array:
        numbers = self._numbers
        return np.array([numbers.setdefault(x, len(numbers)) for x in launch.arguments], np.int32)
