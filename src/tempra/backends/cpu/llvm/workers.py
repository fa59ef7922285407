"""Compile LLVM modules on all the cores, while more of them are still being emitted.

llvmlite takes one lock around every call, so other cores need other processes. They are started
only once there is enough work to pay for that. Whatever they do not finish, for any reason, is
compiled in this process.
"""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, suppress

from tempra.backends.cpu.llvm.objects import compile_object, compile_objects
from tempra.backends.cpu.machines import Machine
from tempra.backends.workers import WorkerError, WorkerPool
from tempra.host import usable_cores

_MOST_WORKERS = 7  # One thread emits the modules, and cannot keep more than these busy.
# In characters of IR. LLVM compiles about this many while a process starts. Smaller batches would
# also leave a worker idle for longer, since each waits for a thread here to get the GIL.
_BATCH = 100_000
_MOST_REMEMBERED = 1024

# The object code of recent modules, since calibration builds one model many times.
_remembered: dict[tuple[str, Machine], bytes] = {}


class ModuleCompiler(ExitStack):
    """Use it in a `with` block, which ends its processes."""

    def __init__(self, machine: Machine) -> None:
        super().__init__()
        self.sources: list[str] = []
        self._machine = machine
        self._objects: dict[str, bytes] = {}
        self._waiting: list[str] = []
        self._jobs: dict[Future[list[bytes]], list[str]] = {}
        spare_cores = min(usable_cores() - 1, _MOST_WORKERS)
        self._pool = self.enter_context(WorkerPool(spare_cores)) if spare_cores else None

    def add(self, source: str) -> None:
        self.sources.append(source)
        if known := _remembered.get((source, self._machine)):
            self._objects[source] = known
            return
        self._waiting.append(source)
        enough = _BATCH if self._jobs else 2 * _BATCH  # A small build would wait for the start.
        if self._pool and sum(map(len, self._waiting)) > enough:
            target = self._machine.architecture, self._machine.features
            with suppress(RuntimeError):  # No thread can start once the main one has ended.
                job = self._pool.submit(compile_objects, self._waiting, *target)
                self._jobs[job], self._waiting = self._waiting, []

    def objects(self, report: Callable[[int], None]) -> list[bytes]:
        """The object code of each source, in order. `report` is told how many are done."""
        self._compile(self._waiting, report)
        # The workers take jobs from the front, and this process from the back, until they meet.
        for job, batch in reversed(self._jobs.items()):
            if not job.cancel():
                with suppress(WorkerError):
                    self._objects.update(zip(batch, job.result(), strict=True))
            self._compile(batch, report)
        if len(_remembered) > _MOST_REMEMBERED:
            _remembered.clear()
        _remembered.update({(x, self._machine): code for x, code in self._objects.items()})
        return [self._objects[source] for source in self.sources]

    def _compile(self, sources: list[str], report: Callable[[int], None]) -> None:
        for source in sources:
            report(len(self._objects))
            if source not in self._objects:
                self._objects[source] = compile_object(source, self._machine)
