"""Checks on files to be written, made before the long work that fills them."""

from collections.abc import Iterable
from pathlib import Path

from tempra.errors import InputError


def check_destinations(paths: Iterable[Path | None], sources: Iterable[Path | None]) -> None:
    taken = [source for source in sources if source and source.exists()]
    written: set[Path] = set()
    for path in filter(None, paths):
        if not path.parent.is_dir():
            raise InputError(f"cannot write {path}: there is no folder {path.parent}")
        if path.exists() and any(map(path.samefile, taken)):
            raise InputError(f"writing {path} would destroy a file that this command reads")
        if path.resolve() in written:
            raise InputError(f"{path} is given for two different results")
        written.add(path.resolve())
