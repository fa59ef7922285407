"""Builds compile side by side in their own processes, and take turns to time kernels."""

import time
from pathlib import Path
from typing import Self

from filelock import FileLock


class GpuTurns:
    """A lock that a build's `progress` holds whenever it uses the GPU, until the `with` ends."""

    def __init__(self, path: str | Path) -> None:
        self._lock = FileLock(path, thread_local=False)
        self.seconds_waited = 0.0

    def take(self) -> None:
        began = time.perf_counter()
        if not self._lock.is_locked:
            self._lock.acquire(poll_interval=0.01)
        self.seconds_waited += time.perf_counter() - began

    def progress(self, phase: str, done: int, total: int) -> None:
        is_last = done == total
        if {"compiling": is_last, "timing": True, "timing the network": not is_last}.get(phase):
            self.take()
        else:
            self._lock.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.release()
