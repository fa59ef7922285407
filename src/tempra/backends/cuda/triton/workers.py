"""Triton holds the GIL and may crash on an odd tile, so it runs in processes of its own.

The executors are loky's, which do not import the user's main script again as the standard ones do.
Each has one process, so a crash fails one kernel, and a small build starts no more than it needs. A
process takes seconds to import Triton, so it outlives its build a little, in case of another.
"""

from __future__ import annotations

import atexit
import multiprocessing
import os
from collections import defaultdict
from collections.abc import Callable, Hashable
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
# By the process that started them, which a forked child is not, and by Triton's settings then.
_idle: dict[Hashable, list[Any]] = defaultdict(list)

Message = dict[str, Any]


def worker_count() -> int:
    return min(usable_cores(), MOST_WORKERS)


def in_worker(function: Callable[[Message], Message], request: Message) -> Message:
    """The function's reply, or an "error" if it ends its process."""
    idle = _idle[os.getpid(), *(x for x in os.environ.items() if x[0].startswith("TRITON"))]
    try:
        executor = idle.pop()
    except IndexError:
        executor = _new_executor()
    try:
        reply = executor.submit(function, request).result()
    except BrokenProcessPool:
        return {"error": "Triton's process crashed"}
    idle.append(executor)
    return dict(reply)


def _new_executor() -> Any:
    import loky

    # A build may itself run in a pool's worker, which may start no process while it is a daemon.
    multiprocessing.current_process().daemon = False
    return loky.ProcessPoolExecutor(1, timeout=IDLE_SECONDS, initializer=_start, env=_ENVIRONMENT)


def _start() -> None:
    os.nice(10)  # The process that hands out the work must never wait for a core.
    for stream in (1, 2):  # Triton prints pages about each tile that it cannot compile.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    atexit.register(os._exit, 0)  # The user's process waits for this one, and unloading is slow.
