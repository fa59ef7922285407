"""Reading files through mappings, and writing them so that nothing is lost."""

from __future__ import annotations

import functools
import mmap
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tempra.errors import EngineFileError, InputError


def map_file(path: str | os.PathLike[str]) -> memoryview:
    try:
        with Path(path).open("rb") as file:
            is_empty = os.fstat(file.fileno()).st_size == 0
            return memoryview(
                b"" if is_empty else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            )
    except OSError as error:
        raise EngineFileError(f"cannot read the engine: {error.strerror}") from error


def mapping_of(data: Any) -> mmap.mmap | None:
    """The file, mapped for reading, in which an array lies, if it does."""
    while hasattr(data, "base"):
        data = data.base
    is_mapped = isinstance(data, memoryview) and data.readonly and isinstance(data.obj, mmap.mmap)
    return data.obj if is_mapped else None


def check_destination(argument: str, path: object) -> None:
    """Refuse what could never be written, before the long work that would fill it."""
    if not isinstance(path, (str, os.PathLike)) or path == "":
        raise InputError(f"`{argument}` must be the path of a file, not {path!r:.80}")
    folder = os.path.dirname(path) or "."  # noqa: PTH120 - pathlib would drop a last slash
    if not os.path.isdir(folder):  # noqa: PTH112 - pathlib raises if it may not look
        raise EngineFileError(f"{path}: there is no folder {folder}")


def write_atomically(path: str | os.PathLike[str], pieces: Iterable[bytes | memoryview]) -> None:
    """Whatever happens, a file is either the old one or the whole new one."""
    try:
        if Path(path).exists() and not Path(path).is_file():  # a pipe or a device must stay one
            with Path(path).open("wb") as file:
                file.writelines(pieces)
        else:
            _replace(Path(os.path.realpath(path)), pieces)
    except OSError as error:
        raise EngineFileError(f"{path}: cannot write the file: {error.strerror}") from error


def _replace(final: Path, pieces: Iterable[bytes | memoryview]) -> None:
    draft = final.with_name(f".{os.urandom(8).hex()}.tempra-draft")
    mode = final.stat().st_mode & 0o777 if final.exists() else 0o666  # a private file stays so
    try:
        with open(draft, "xb", opener=functools.partial(os.open, mode=mode)) as file:
            file.writelines(pieces)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(final)
    finally:
        draft.unlink(missing_ok=True)
