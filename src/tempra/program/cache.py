"""The user's cache folder."""

from __future__ import annotations

import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import platformdirs

from tempra.errors import EngineFileError


def cache_folder() -> Path:
    return Path(os.environ.get("TEMPRA_CACHE_DIR") or platformdirs.user_cache_dir("tempra"))


def mark_used(path: Path) -> None:
    """Date a cached file, since the least recently used ones are removed first.

    The time is given, because the kernel's own advances in ticks, within which uses would tie.
    """
    with suppress(OSError):  # A cache that is read-only still serves.
        os.utime(path, ns=(now := time.time_ns(), now))


@contextmanager
def scratch_file() -> Iterator[IO[bytes]]:
    """An unnamed file, which lasts while it is open or mapped. /tmp is often not on a disk."""
    try:
        cache_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=cache_folder()) as file:
            yield file
    except OSError as error:
        raise EngineFileError(
            f"{cache_folder()}: cannot keep an engine's weights there: {error.strerror}",
            hint="set TEMPRA_CACHE_DIR to a folder on a disk with room for them",
        ) from error
