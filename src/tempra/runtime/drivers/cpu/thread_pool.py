"""The process's thread pool, whose code `backends.cpu.thread_pool` generates, and its jobs."""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Callable, Sequence
from typing import ClassVar

import numpy as np

from tempra.runtime.drivers.cpu.linking import LinkedCode
from tempra.runtime.drivers.cpu.memory import allocate, allocate_roomy
from tempra.runtime.execution.runner import address_of
from tempra.runtime.execution.shapes import aligned
from tempra.symbolic.dtypes import Array

_LINE_BYTES = 128


class ThreadPool:
    """Workers run this code until the process ends, so it is never dropped.

    Each set of claimed cores has a copy, with workers of its own. They inherit their cores from
    the thread that starts them.
    """

    _linked: ClassVar[dict[frozenset[int] | None, ThreadPool]] = {}

    def __init__(self, binary: bytes, cores: frozenset[int] | None) -> None:
        self._library = LinkedCode([binary], ["tempra_run", "tempra_loop", "tempra_forget"])

        def entry(name: str) -> Callable[[int], None]:
            call = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self._library[name])
            return call if cores is None else functools.partial(_run_on, cores, call)

        self.run, self.loop = entry("tempra_run"), entry("tempra_loop")
        forget = ctypes.CFUNCTYPE(None)(self._library["tempra_forget"])
        # The handler keeps this code mapped, even if `shared` keeps another thread's pool instead.
        os.register_at_fork(after_in_child=lambda kept=self: forget())

    @classmethod
    def shared(cls, binary: bytes, cores: frozenset[int] | None = None) -> ThreadPool:
        return cls._linked.get(cores) or cls._linked.setdefault(cores, cls(binary, cores))


def _run_on(cores: frozenset[int], run: Callable[[int], None], job: int) -> None:
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        run(job)
    finally:
        os.sched_setaffinity(0, before)


class PoolShare:
    """One context's use of the pool, with the counters and scratch space of its jobs.

    A job takes at most `threads`, and only as many as keep all running jobs within `budget` cores.
    """

    def __init__(self, pool: ThreadPool, threads: int, budget: int) -> None:
        self.pool, self.threads, self.budget = pool, threads, budget
        self.counters = allocate((2 + threads) * _LINE_BYTES, "the threads")
        self.workspace = allocate(0, "scratch space")

    def workspace_for(self, size: int) -> Array:
        if self.workspace.size < size * self.threads:
            self.workspace = allocate_roomy(size * self.threads, "scratch space")
        return self.workspace


class Job:
    """Steps that are ready to run.

    Each row of `table` has a kernel's address, the address of its picks and its number of blocks.
    `picks` is whatever owns those picks, and is only kept alive.
    """

    def __init__(
        self,
        pool_share: PoolShare,
        table: Array,
        cells: Array,
        workspace: int,
        picks: object = None,
    ) -> None:
        threads, each = min(pool_share.threads, table[:, 2].max(initial=1)), aligned(workspace)
        scratch = pool_share.workspace_for(each)
        words = np.array(
            [
                *(threads, pool_share.budget, address_of(table), len(table), address_of(cells)),
                *(address_of(scratch), each, address_of(pool_share.counters)),
            ],
            np.int64,
        )
        self._memory = words, table, cells, picks, scratch, pool_share.counters
        self._enter, self.address = pool_share.pool.run, address_of(words)

    def run(self) -> None:
        """It is one native call, with the GIL released."""
        self._enter(self.address)


class JobLoop:
    """Jobs that run in turn, round after round. Each comes with its number of ports."""

    def __init__(self, pool: ThreadPool, jobs: Sequence[tuple[Job, int]], status: Array) -> None:
        self._pool, self._jobs, self._status = pool, jobs, status
        self._calls = np.array([(job.address, ports) for job, ports in jobs], np.int64)

    def run(self, table: Array) -> tuple[int, bool]:
        """See `RunRounds`. A failed check also ends the loop."""
        calls, status = address_of(self._calls), address_of(self._status)
        words = np.array(
            [calls, len(self._calls), address_of(table), len(table), status, 0, 1], np.int64
        )
        self._pool.loop(address_of(words))
        return int(words[-2]), bool(words[-1])
