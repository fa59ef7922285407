"""Sample data, from the caller's feeds or from files, a batch at a time."""

from __future__ import annotations

import os
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from tempra.errors import InputError, located

Feeds: TypeAlias = Mapping[str, Any]
Data: TypeAlias = "Iterable[Feeds | str | os.PathLike[str]] | str | os.PathLike[str]"
Batch: TypeAlias = tuple[str, Feeds]  # a label for errors, and the feeds

_FORMS = "give an iterable of feeds, or the path of a .npz or .npy file or of a folder of them"


def batches(data: Data, inputs: Sequence[str]) -> Iterator[Batch]:
    items: Any = [data] if isinstance(data, (str, os.PathLike, Mapping)) else data
    if not isinstance(items, Iterable) or isinstance(items, np.ndarray):
        raise InputError(f"`calibration` cannot be a {type(data).__name__}", hint=_FORMS)
    number = 0
    for number, item in enumerate(items, 1):
        if isinstance(item, (str, os.PathLike)):
            yield from ((str(path), _read(path, inputs)) for path in _files(Path(item)))
        else:
            yield f"calibration batch {number}", item
    if not number:
        raise InputError("`calibration` gave no batches", hint="an iterator can be used only once")


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    visible = (file for file in path.iterdir() if not file.name.startswith("."))
    found = sorted(file for file in visible if file.suffix.lower() in (".npz", ".npy"))
    if not found:
        raise InputError(f"{path}: the folder has no .npz or .npy files")
    return found


def _read(path: Path, inputs: Sequence[str]) -> Feeds:
    with located(str(path)):
        try:
            with path.open("rb") as file:
                loaded = np.load(file)
                if not isinstance(loaded, np.ndarray):
                    return dict(loaded)
        except OSError as error:
            raise InputError(f"cannot read the batch: {error.strerror or error}") from error
        except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise InputError("it is damaged, or not a file of NumPy arrays", hint=_FORMS) from error
        if len(inputs) != 1:
            raise InputError(
                f"it holds one array, and the model has the inputs {list(inputs)}",
                hint="save them by name with numpy.savez",
            )
        return {inputs[0]: loaded}
