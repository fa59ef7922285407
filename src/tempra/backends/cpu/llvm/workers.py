"""Compile LLVM modules on all the cores.

llvmlite takes one lock around every call, so other cores need other processes. They are started
only once enough work is waiting to pay for that. Whatever they do not finish, for any reason, is
compiled in this process.
"""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from tempra.backends.cpu.llvm.objects import compile_object
from tempra.backends.cpu.machines import Machine
from tempra.host import usable_cores

_MOST_WORKERS = 7  # One thread emits the modules, and cannot keep more than these busy.
# In characters of IR, of which LLVM compiles a few hundred thousand while a process starts.
_BACKLOG_FOR_A_WORKER = 300_000
_BATCH = 100_000  # A worker is idle between batches, until its thread here gets the GIL.
_MOST_REMEMBERED = 1024
_SERVE = f"from {__name__} import serve; serve()"

# The object code of recent modules, since calibration builds one model many times.
_remembered: dict[tuple[str, Machine], bytes] = {}


class ModuleCompiler:
    """Use it in a `with` block, which ends its processes."""

    def __init__(self, machine: Machine) -> None:
        self.sources: list[str] = []
        self._machine = machine
        self._objects: dict[str, bytes] = {}
        self._waiting, self._backlog, self._is_open = deque[str](), 0, True
        self._changed = threading.Condition()
        self._workers: dict[subprocess.Popen[bytes], threading.Thread] = {}
        is_python = sys.executable and not getattr(sys, "frozen", False)
        self._spare_cores = min(usable_cores() - 1, _MOST_WORKERS) if is_python else 0

    def __enter__(self) -> ModuleCompiler:
        return self

    def __exit__(self, *_: object) -> None:
        self._close()
        for process, thread in self._workers.items():
            process.kill()
            thread.join()

    def add(self, source: str) -> None:
        self.sources.append(source)
        if known := _remembered.get((source, self._machine)):
            self._objects[source] = known
            return
        with self._changed:
            self._waiting.append(source)
            self._backlog += len(source)
            self._changed.notify()
        if self._spare_cores and self._backlog > _BACKLOG_FOR_A_WORKER * (len(self._workers) + 1):
            self._spare_cores -= 1
            with suppress(OSError):
                self._start_worker()

    def objects(self, report: Callable[[int], None]) -> list[bytes]:
        """The object code of each source, in order. `report` is told how many are done."""
        self._close()
        while batch := self._take(1):
            report(len(self._objects))
            self._objects[batch[0]] = compile_object(batch[0], self._machine)
        for thread in self._workers.values():
            thread.join()
        if len(_remembered) > _MOST_REMEMBERED:
            _remembered.clear()
        for source in self.sources:
            if source not in self._objects:
                self._objects[source] = compile_object(source, self._machine)
            _remembered[source, self._machine] = self._objects[source]
        return [self._objects[source] for source in self.sources]

    def _close(self) -> None:
        with self._changed:
            self._is_open = False
            self._changed.notify_all()

    def _take(self, size: int) -> list[str]:
        """Waiting sources of about that size in all, or none once there will be no more."""
        batch: list[str] = []
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or not self._is_open)
            while self._waiting and size > 0:
                batch.append(source := self._waiting.popleft())
                size -= len(source)
                self._backlog -= len(source)
        return batch

    def _start_worker(self) -> None:
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", _SERVE],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"},
        )
        thread = threading.Thread(target=self._feed, args=[process], daemon=True)
        thread.start()
        self._workers[process] = thread

    def _feed(self, process: subprocess.Popen[bytes]) -> None:
        assert process.stdin is not None
        assert process.stdout is not None
        with suppress(OSError, EOFError, pickle.UnpicklingError), process:
            try:
                while batch := self._take(_BATCH):
                    pickle.dump((batch, self._machine), process.stdin)
                    process.stdin.flush()
                    self._objects.update(zip(batch, pickle.load(process.stdout), strict=True))
            finally:
                process.kill()


def serve() -> None:
    """A worker's life. It ends with an error when its parent is gone."""
    while True:
        batch, machine = pickle.load(sys.stdin.buffer)
        pickle.dump([compile_object(source, machine) for source in batch], sys.stdout.buffer)
        sys.stdout.buffer.flush()
