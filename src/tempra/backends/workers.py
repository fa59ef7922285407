"""A pool of processes for the compilers, which hold a lock while they work and may crash.

They are plain subprocesses, because no library's pool fits a call from inside a user's program.
`multiprocessing` and the pools on top of it either fork, which is unsafe beside CUDA and threads,
or import the user's main script again, and cannot start inside another pool's worker. With loky's,
a process that had built many engines could hang at exit, and a killed one printed warnings.
"""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Self, TypeVar

T = TypeVar("T")

_SERVE = f"from {__name__} import serve; serve()"

# Workers that have outlived their pools, each with the timer that will end it.
_idle: dict[_Worker, threading.Timer] = {}
os.register_at_fork(after_in_child=_idle.clear)


class WorkerError(Exception):
    """A worker could not start, or ended before it replied."""


class WorkerPool:
    """Use it in a `with` block, whose end cancels all that is unfinished.

    Workers start as jobs arrive, with `environment` added to this process's. Those that are slow to
    start can stay for `idle_seconds` after the block, in case another pool wants them.
    """

    def __init__(
        self, size: int, environment: Mapping[str, str] | None = None, idle_seconds: float = 0
    ) -> None:
        inherited = {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"}
        self._environment = {**os.environ, **inherited, **(environment or {})}
        self._idle_seconds, self._threads = idle_seconds, ThreadPoolExecutor(size)
        self._free: list[_Worker] = []
        self._busy: set[_Worker] = set()
        self._lock, self._is_open = threading.Lock(), True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        with self._lock:
            self._is_open = False
            for worker in self._busy:
                worker.process.kill()
        self._threads.shutdown()
        for worker in self._free:
            worker.rest(self._idle_seconds)

    def submit(self, function: Callable[..., T], *arguments: object) -> Future[T]:
        """Call a function that workers can import. If it raises, its worker ends."""
        return self._threads.submit(self._call, function, arguments)

    def _call(self, function: Callable[..., Any], arguments: tuple[object, ...]) -> Any:
        with self._lock:
            if not self._is_open:
                raise WorkerError("the pool is closed")
            worker = self._free.pop() if self._free else _Worker.acquire(self._environment)
            self._busy.add(worker)
        try:
            return worker.call(function, arguments)
        finally:
            with self._lock:
                self._busy.remove(worker)
                if worker.is_alive:
                    self._free.append(worker)


class _Worker:
    def __init__(self, environment: dict[str, str]) -> None:
        self.settings = _settings(environment)
        if not sys.executable or getattr(sys, "frozen", False):
            raise WorkerError("this program has no Python interpreter to start")
        try:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", _SERVE],
                bufsize=2**20,  # Each read of a reply must wait for the GIL.
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=environment,
            )
        except OSError as error:
            raise WorkerError(f"the compiler's process cannot start: {error}") from error

    @staticmethod
    def acquire(environment: dict[str, str]) -> _Worker:
        """An idle worker that was started as a new one would be, or else a new one."""
        for worker in list(_idle):
            is_usable = worker.settings == _settings(environment) and worker.is_alive
            if is_usable and (timer := _idle.pop(worker, None)):  # Only one thread's pop succeeds.
                timer.cancel()
                return worker
        return _Worker(environment)

    @property
    def is_alive(self) -> bool:
        return self.process.poll() is None

    def call(self, function: Callable[..., Any], arguments: tuple[object, ...]) -> Any:
        assert self.process.stdin is not None
        assert self.process.stdout is not None
        try:
            self.process.stdin.write(pickle.dumps((function, arguments)))
            self.process.stdin.flush()
            return pickle.load(self.process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            self._end()
        raise WorkerError(f"the compiler's process ended with status {self.process.returncode}")

    def rest(self, seconds: float) -> None:
        if not seconds:
            self._end()
            return
        timer = _idle[self] = threading.Timer(seconds, self._retire)
        timer.daemon = True  # When this process exits, the worker sees its input end.
        timer.start()

    def _retire(self) -> None:
        if _idle.pop(self, None):
            self._end()

    def _end(self) -> None:
        with suppress(OSError), self.process:
            self.process.kill()
        self.process.wait()


def _settings(environment: dict[str, str]) -> dict[str, str]:
    return {k: v for k, v in environment.items() if k.startswith(("TRITON", "PYTHON"))}


def serve() -> None:
    """A worker's life. It ends with an error when its parent is gone."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever a compiler prints must not get into the replies.
    while True:
        function, arguments = pickle.load(sys.stdin.buffer)
        replies.write(pickle.dumps(function(*arguments)))
        replies.flush()
