"""Timing and calibration caches as bytes, for callers that keep no files."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx

from tempra.api import Engine
from tempra.api.view import EngineView
from tempra.builder.timing_cache import timing_cache
from tempra.importer.source import read_source
from tempra.precision.calibration.cache import as_text, from_text
from tempra.precision.weights import digests_of
from tempra.program.ranges import Range


@contextmanager
def as_file(contents: bytes = b"") -> Iterator[Path]:
    with TemporaryDirectory(prefix="tempra-") as folder:
        (path := Path(folder, "cache")).write_bytes(contents)
        yield path


def timings_in(cache: bytes) -> dict[str, float]:
    with as_file(cache) as path, timing_cache(path) as timings:
        return timings


def cache_of_timings(timings: Mapping[str, float]) -> bytes:
    with as_file() as path:
        with timing_cache(path) as stored:
            stored.update(timings)
        return path.read_bytes()


def cache_of_peaks(peaks: Mapping[str, float]) -> bytes:
    """A calibration cache in which each tensor lies between its peak and the negative of that."""
    ranges = {name: Range(peak, -peak, peak, ()) for name, peak in peaks.items()}
    return as_text(ranges, "entropy").encode()


def calibrated_peaks(engine: Engine) -> dict[str, float]:
    """The largest magnitude that calibration allowed for each tensor."""
    return {name: x.peak for name, x in EngineView(engine).settings.ranges.items()}


def stale_weights(cache: bytes, model: onnx.ModelProto) -> list[str]:
    """The model's weights that differ from those that Tempra wrote the calibration cache for."""
    read = from_text(cache.decode(errors="replace"))
    return read.stale_weights(digests_of(read_source(model).weights)) if read.weights else []
