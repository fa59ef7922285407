"""A file of kernel timings, which spares later builds the timing and makes them choose alike."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock
from xxhash import xxh3_64_hexdigest

from tempra._version import __version__
from tempra.errors import EngineFileError
from tempra.program.files import check_destination, write_atomically

FORMAT = 1


@contextmanager
def timing_cache(path: str | os.PathLike[str] | None) -> Iterator[dict[str, float]]:
    """The timings in a file. New ones are kept even if the build fails or is cancelled."""
    if path is None:
        yield {}
        return
    check_destination("timing_cache", path)
    timings = _read(Path(path))
    try:
        yield timings
    finally:
        _merge(Path(path), timings)


def _merge(path: Path, timings: dict[str, float]) -> None:
    """A cache that gains nothing is left alone, so it may be read-only."""
    if (stored := _read(path)) and timings.keys() <= stored.keys():
        return
    real = path.resolve()
    try:  # The lock is a file of its own, since the cache itself is replaced.
        with FileLock(real.with_name(f".{real.name}.lock")):
            merged = timings | _read(path)
            content = {"format": FORMAT, "release": __version__, "seconds": merged}
            text = json.dumps(content | {"checksum": _checksum(merged)}, indent=0, sort_keys=True)
            write_atomically(path, [text.encode()])
    except OSError as error:
        raise EngineFileError(f"{path}: cannot write the file: {error.strerror}") from error


def _checksum(timings: dict[str, float]) -> str:
    return xxh3_64_hexdigest(json.dumps(timings, sort_keys=True).encode())


def _read(path: Path) -> dict[str, float]:
    try:
        if not path.exists() or not (data := path.read_bytes()).strip():
            return {}
        content = json.loads(data)
        if int(content["format"]) != FORMAT:
            raise EngineFileError(
                f"{path}: this timing cache needs Tempra {content['release']} or later"
            )
        timings = {key: float(seconds) for key, seconds in content["seconds"].items()}
        if content.get("checksum") not in (None, _checksum(timings)):
            raise ValueError("it is damaged, and fails its checksum")
        return timings
    except (OSError, ValueError, KeyError, TypeError, AttributeError, OverflowError) as error:
        raise EngineFileError(
            f"{path}: cannot read this as a timing cache ({error})",
            hint="name another file, or delete it",
        ) from error
