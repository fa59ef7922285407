"""Triton holds the GIL and may crash on an odd tile, so it runs in a pool of processes.

The pool is loky's, which does not import the user's main script again as the standard one does. A
worker takes seconds to start, so it outlives its build for a little while, in case of another.
"""

from __future__ import annotations

import functools
import multiprocessing
import os
import threading
from collections.abc import Callable
from concurrent.futures.process import BrokenProcessPool
from typing import Any

from tempra.host import usable_cores

IDLE_SECONDS = 20
MOST_WORKERS = 32
_ENVIRONMENT = {
    "TRITON_DISABLE_LINE_INFO": "1",
    "TRITON_INTERPRET": "0",
    "OPENBLAS_NUM_THREADS": "1",
}
_locks: dict[int, threading.Lock] = {}  # by process, since a forked child may inherit a held one

Message = dict[str, Any]


def worker_count() -> int:
    return min(usable_cores(), MOST_WORKERS)


def in_worker(function: Callable[[Message], Message], request: Message) -> Message:
    """The function's reply, or an "error" if it ends its process."""
    settings = tuple((k, v) for k, v in os.environ.items() if k.startswith("TRITON"))
    try:
        with _locks.setdefault(os.getpid(), threading.Lock()):
            job = _shared_pool(os.getpid(), settings).submit(function, request)
        return dict(job.result())
    except BrokenProcessPool:
        _shared_pool.cache_clear()
    # A crash fails every job in the pool, so each tries again alone to find the culprit.
    with _new_pool(1) as pool:
        try:
            return dict(pool.submit(function, request).result())
        except BrokenProcessPool:
            return {"error": "Triton's process crashed"}


@functools.lru_cache(maxsize=1)
def _shared_pool(process: int, settings: tuple[tuple[str, str], ...]) -> Any:
    """The arguments are only the cache's key: a forked child and new settings get a new pool."""
    return _new_pool(worker_count())


def _new_pool(workers: int) -> Any:
    import loky

    # A build may itself run in a pool's worker, which may start no process while it is a daemon.
    multiprocessing.current_process().daemon = False
    return loky.ProcessPoolExecutor(
        workers, timeout=IDLE_SECONDS, initializer=_start, env=_ENVIRONMENT
    )


def _start() -> None:
    os.nice(10)  # The process that hands out the work must never wait for a core.
    for stream in (1, 2):  # Triton prints pages about each tile that it cannot compile.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
