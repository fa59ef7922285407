"""What `enable_profiling` records: the time of each run, in Chrome's trace format."""

from __future__ import annotations

import json
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


class RunTrace:
    def __init__(self, prefix: str) -> None:
        self.start = time.time_ns()
        self._path = f"{prefix}_{time.strftime('%Y-%m-%d_%H-%M-%S')}_{self.start % 10**9}.json"
        self._events: list[dict[str, Any]] = []

    def add(self, name: str, start: int) -> None:
        """An event from `start` until now. The format counts in microseconds."""
        times = {"ts": (start - self.start) // 1000, "dur": (time.time_ns() - start) // 1000}
        place = {"pid": os.getpid(), "tid": threading.get_native_id()}
        self._events.append(
            {"cat": "Session", "name": name, "ph": "X", "args": {}, **place, **times}
        )

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        start = time.time_ns()
        yield
        self.add(name, start)

    def save(self) -> str:
        Path(self._path).write_text(json.dumps(self._events))
        return self._path
