"""The user's cache folder."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import platformdirs

from tempra.errors import EngineFileError


def cache_folder() -> Path:
    return Path(os.environ.get("TEMPRA_CACHE_DIR") or platformdirs.user_cache_dir("tempra"))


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
