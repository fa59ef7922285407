"""A timing cache in memory. Its bytes are those of Tempra's own files."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tempra.compat.tensorrt.foundation.reporting import Scoped
from tempra.compat.tensorrt.foundation.unsupported import NO_TACTIC_EDITING, Unsupported
from tempra.compat.tensorrt.foundation.values import IHostMemory
from tempra.tools.facades.caches import as_file, cache_of_timings, timings_in


class ITimingCache(Scoped):
    """Each timing's key names its card, so caches from any devices can be mixed."""

    queryKeys = Unsupported(NO_TACTIC_EDITING)  # noqa: N815
    query = Unsupported(NO_TACTIC_EDITING)
    update = Unsupported(NO_TACTIC_EDITING)

    def __init__(self, data: bytes = b"") -> None:
        self._timings = timings_in(data)

    def combine(self, input_cache: ITimingCache, ignore_mismatch: bool = False) -> bool:
        self._timings = input_cache._timings | self._timings
        return True

    def reset(self) -> bool:
        self._timings = {}
        return True

    def serialize(self) -> IHostMemory:
        return IHostMemory(cache_of_timings(self._timings))

    @contextmanager
    def _as_file(self) -> Iterator[Path]:
        with as_file(self.serialize()) as path:
            yield path
            self._timings |= timings_in(path.read_bytes())
