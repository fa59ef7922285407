"""The process's thread team, whose code `backends.cpu.team` generates, and its jobs."""

from __future__ import annotations

import ctypes
import os
from typing import ClassVar

import numpy as np

from tempra.graph.dtypes import Array
from tempra.runtime.cpu.library import Library
from tempra.runtime.cpu.memory import address_of, allocate, allocate_roomy
from tempra.runtime.shapes import aligned

_LINE_BYTES = 128
_LEAST_BLOCKS = 8  # a smaller job is over before a worker could join it


class Team:
    """Workers run this code until the process ends, so it is linked once and never dropped."""

    _linked: ClassVar[list[Team]] = []

    def __init__(self, binary: bytes) -> None:
        self._library = Library([binary], ["tempra_run", "tempra_forget"])
        self.run = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self._library["tempra_run"])
        os.register_at_fork(after_in_child=ctypes.CFUNCTYPE(None)(self._library["tempra_forget"]))

    @classmethod
    def shared(cls, binary: bytes) -> Team:
        if not cls._linked:
            cls._linked.append(cls(binary))
        return cls._linked[0]  # the first wins a race


class Crew:
    """How many threads a caller may use, and the memory through which they work for it."""

    def __init__(self, team: Team, threads: int, budget: int) -> None:
        self.team, self.threads, self.budget = team, threads, budget
        self.counters = allocate((2 + threads) * _LINE_BYTES, "the threads")
        self.workspace = allocate(0, "scratch space")

    def workspace_for(self, size: int) -> Array:
        if self.workspace.size < size * self.threads:
            self.workspace = allocate_roomy(size * self.threads, "scratch space")
        return self.workspace


class Job:
    """Steps that are ready to run: rows of a function, the address of its picks, and its blocks."""

    def __init__(
        self, crew: Crew, table: Array, cells: Array, workspace: int, picks: object = None
    ) -> None:
        blocks, each = table[:, 2], aligned(workspace)
        is_shared = blocks[blocks > 1].sum() >= _LEAST_BLOCKS
        threads = min(crew.threads, blocks.max()) if is_shared else 1
        scratch = crew.workspace_for(each)
        words = np.array(
            [
                *(threads, crew.budget, address_of(table), len(table), address_of(cells)),
                *(address_of(scratch), each, address_of(crew.counters)),
            ],
            np.int64,
        )
        self._memory = words, table, cells, picks, scratch, crew.counters
        self._enter, self._address = crew.team.run, address_of(words)

    def run(self) -> None:
        """One native call, with the GIL released."""
        self._enter(self._address)
