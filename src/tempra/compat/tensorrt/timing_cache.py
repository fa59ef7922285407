"""A timing cache in memory. Its bytes are those of Tempra's own files."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from tempra.builder.timing_cache import timing_cache
from tempra.compat.tensorrt.reporting import Scoped
from tempra.compat.tensorrt.values import IHostMemory


@contextmanager
def scratch_file(contents: bytes = b"") -> Iterator[Path]:
    with TemporaryDirectory(prefix="tempra-") as folder:
        (path := Path(folder, "cache")).write_bytes(contents)
        yield path


class ITimingCache(Scoped):
    """Each timing's key names its card, so caches from any devices can be mixed."""

    def __init__(self, data: bytes = b"") -> None:
        self._timings: dict[str, float] = {}
        with scratch_file(data) as path:
            self._read(path)

    def combine(self, input_cache: ITimingCache, ignore_mismatch: bool = False) -> bool:
        self._timings = input_cache._timings | self._timings
        return True

    def reset(self) -> bool:
        self._timings = {}
        return True

    def serialize(self) -> IHostMemory:
        with scratch_file() as path:
            with timing_cache(path) as timings:
                timings.update(self._timings)
            return IHostMemory(path.read_bytes())

    @contextmanager
    def _as_file(self) -> Iterator[Path]:
        with scratch_file(self.serialize()) as path:
            yield path
            self._read(path)

    def _read(self, path: Path) -> None:
        with timing_cache(path) as timings:
            self._timings |= timings
