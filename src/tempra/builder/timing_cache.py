"""A file of kernel timings, which spares later builds the timing and makes them choose alike."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tempra._version import __version__
from tempra.errors import EngineFileError
from tempra.plan.container import write_atomically

FORMAT = 1


@contextmanager
def timing_cache(path: str | os.PathLike[str] | None) -> Iterator[dict[str, float]]:
    """The timings in a file. New ones are merged into whatever the file holds afterwards."""
    timings = {} if path is None else _read(Path(path))
    yield timings
    if path is not None:
        merged = timings | _read(Path(path))
        content = {"format": FORMAT, "release": __version__, "seconds": merged}
        write_atomically(path, [json.dumps(content, indent=0, sort_keys=True).encode()])


def _read(path: Path) -> dict[str, float]:
    try:
        if not path.exists() or not (data := path.read_bytes()).strip():
            return {}
        content = json.loads(data)
        if int(content["format"]) != FORMAT:
            raise EngineFileError(
                f"{path}: this timing cache needs Tempra {content['release']} or later"
            )
        return {key: float(seconds) for key, seconds in content["seconds"].items()}
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise EngineFileError(
            f"{path}: cannot read this as a timing cache ({error})",
            hint="name another file, or delete it",
        ) from error
