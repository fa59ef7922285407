"""The memory of an engine's runs: checked before each, and given back after a rare large one."""

from __future__ import annotations

import functools
import statistics
import time
from collections import deque
from collections.abc import Sequence
from http import HTTPStatus

from tempra.api import Engine
from tempra.serve.refusals import RefusalError
from tempra.serve.samples import Tensors

TRIM_SECONDS = 3
_RECENT_RUNS = 16
_ALWAYS_KEPT = 64 * 2**20
_HEADROOM = 4  # A run is rare once it needs this many times what the usual one does.
_REMEMBERED_SHAPES = 1024


class BoundedEngine:
    """For one thread, which also calls `trim_if_due` at least every `TRIM_SECONDS`."""

    def __init__(self, engine: Engine, limit: int) -> None:
        self._engine, self._limit = engine, limit
        self._need = functools.lru_cache(_REMEMBERED_SHAPES)(lambda x: engine.memory_for(dict(x)))
        self._recent = deque([0] * _RECENT_RUNS, _RECENT_RUNS)
        self._trimmed_at = time.monotonic()

    def run(self, feeds: Tensors, outputs: Sequence[str]) -> Tensors:
        # Where sizes come from data the need is unknown, and the run itself enforces the limit.
        need = self._need(tuple([(name, x.shape) for name, x in feeds.items()])) or 0
        if need > self._limit:
            raise RefusalError(
                HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
                f"the request needs {need:,} bytes to run, and this server's --max-memory is "
                f"{self._limit:,}; send less at a time",
            )
        self._recent.append(need)
        return self._engine.run(feeds, output_names=outputs, max_bytes=self._limit)

    def trim_if_due(self) -> None:
        """Keep what the usual run needs, so that sparse traffic still finds the engine warm."""
        if time.monotonic() - self._trimmed_at >= TRIM_SECONDS:
            usual = statistics.median_low(self._recent)
            self._engine.trim(max(_ALWAYS_KEPT, _HEADROOM * usual), spare_busy=True)
            self._trimmed_at = time.monotonic()
