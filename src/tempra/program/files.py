"""Reading files into private mappings, and writing them so that nothing is lost."""

from __future__ import annotations

import fcntl
import functools
import logging
import mmap
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from tempra.errors import EngineFileError, InputError
from tempra.program.cache import scratch_file

log = logging.getLogger("tempra")

SMALL_FILE_BYTES = 2**22  # Files up to this size are simply read into memory.
_DRAFT_SUFFIX = ".tempra-draft"


def read_snapshot(path: str | os.PathLike[str]) -> memoryview:
    """A file's contents as they are now, whatever happens to the file later.

    A large file is copied to an unnamed one in the cache folder, and that is mapped. Unlike a copy
    in memory, its pages cost the process nothing while it does not read them.
    """
    try:
        with Path(path).open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            if size > SMALL_FILE_BYTES:
                try:
                    return _mapped_copy(file, size)
                except EngineFileError as error:
                    log.warning("%s\n  until then, all of %s stays in memory", error, path)
            return memoryview(file.read(size))
    except OSError as error:
        raise EngineFileError(f"cannot read the engine: {error.strerror}") from error


def _mapped_copy(file: IO[bytes], size: int) -> memoryview:
    with scratch_file() as copy:
        done = 0
        while sent := os.sendfile(copy.fileno(), file.fileno(), done, size - done):
            done += sent
        return memoryview(mmap.mmap(copy.fileno(), 0, access=mmap.ACCESS_READ) if done else b"")


def read_start(path: str | os.PathLike[str]) -> bytes:
    """Enough of a file to tell its format. It is empty if there is no such ordinary file."""
    with suppress(OSError):
        if Path(path).is_file():
            with Path(path).open("rb") as file:
                return file.read(256)
    return b""


def mapping_of(data: Any) -> mmap.mmap | None:
    """The read-only mapping in which an array lies, if there is one."""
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


@contextmanager
def open_atomically(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """A file to write, which replaces `path` only if the `with` block ends without an error.

    Whatever happens, `path` is either the old file or the whole new one. Drafts that killed
    processes left in its folder are removed.
    """
    try:
        if Path(path).exists() and not Path(path).is_file():  # A pipe or a device must stay one.
            with Path(path).open("wb") as file:
                yield file
            return
        final = Path(os.path.realpath(path))
        _remove_abandoned_drafts(final.parent)
        with _locked_draft(final) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
            Path(file.name).replace(final)
    except OSError as error:
        raise EngineFileError(f"{path}: cannot write the file: {error.strerror}") from error


def write_atomically(path: str | os.PathLike[str], pieces: Iterable[bytes | memoryview]) -> None:
    with open_atomically(path) as file:
        file.writelines(pieces)


@contextmanager
def _locked_draft(final: Path) -> Iterator[IO[bytes]]:
    """A new hidden file. Its lock, which ends with the process, shows that it is not abandoned."""
    mode = final.stat().st_mode & 0o777 if final.exists() else 0o666  # A private file stays so.
    while True:
        draft = final.with_name(f".{os.urandom(8).hex()}{_DRAFT_SUFFIX}")
        try:
            with open(draft, "xb", opener=functools.partial(os.open, mode=mode)) as file:
                with suppress(OSError):  # Where there are no locks, no draft is removed either.
                    fcntl.flock(file, fcntl.LOCK_EX)
                if draft.exists():  # Another save may have removed it just before it was locked.
                    yield file
                    return
        finally:
            draft.unlink(missing_ok=True)


def _remove_abandoned_drafts(folder: Path) -> None:
    for draft in folder.glob(f".*{_DRAFT_SUFFIX}"):
        with suppress(OSError):  # It is still being written, or it is another user's.
            if draft.is_file():
                with draft.open("rb") as file:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    draft.unlink()
