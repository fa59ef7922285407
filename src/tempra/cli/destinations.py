"""Checks on a file to be written, made before the long work that fills it."""

from pathlib import Path

from tempra.errors import InputError


def check_destination(path: Path, *sources: Path | None) -> None:
    if not path.parent.is_dir():
        raise InputError(f"cannot write {path}: there is no folder {path.parent}")
    if path.exists() and any(source and path.samefile(source) for source in sources):
        raise InputError(f"writing {path} would destroy a file that this command reads")
