"""The data that the options name: a run's inputs and sizes, and samples for calibration."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tempra.cli.options import Feeding
from tempra.cli.spellings import named_file, parse_shapes
from tempra.errors import InputError, choose_from
from tempra.tools.feeds import bind_shape
from tempra.tools.models import Model
from tempra.tools.tensor_files import read_sets, read_tensor

log = logging.getLogger("tempra")

Tensors = dict[str, np.ndarray]


class Inputs(NamedTuple):
    arrays: Tensors  # those that files give
    sizes: dict[str, int]  # from them and from --shapes


def read_inputs(feeding: Feeding, model: Model) -> Inputs:
    inputs, arrays = model.inputs, Tensors()
    sizes = parse_shapes(feeding.shapes or (), model)
    if feeding.iteration is not None and not feeding.inputs:
        raise InputError("--iteration needs --inputs")
    for text in feeding.inputs or ():
        name, file = named_file(text, inputs)
        if not (path := Path(file)).exists():
            guess, sign, _ = file.rpartition("=")
            hint = f"if {guess!r} is meant as an input, {choose_from(guess, inputs)}"
            raise InputError(f"--inputs: there is no file {file}", hint=hint if sign else "")
        if name is None:
            read = read_set(path, [*inputs], "input", feeding.iteration)
        else:
            read = {name: read_tensor(path, inputs[name], sizes)}
        for name, array in read.items():
            if name not in inputs:
                raise InputError(
                    f"{path}: the model has no input {name!r}", hint=choose_from(name, inputs)
                )
            if arrays.setdefault(name, array) is not array:
                raise InputError(f"--inputs gives {name!r} twice")
            bind_shape(sizes, inputs[name], array.shape)
    return Inputs(arrays, sizes)


def read_set(path: Path, names: list[str], role: str, number: int | None) -> Tensors:
    sets = read_sets(path, names, role)
    if (number or 0) >= len(sets):
        raise InputError(f"{path} has {len(sets)} set(s) of {role}s, and no set {number or 0}")
    if len(sets) > 1 and number is None:
        log.warning("using the first of the %d sets in %s; see --iteration", len(sets), path)
    return sets[number or 0]


class Batches:
    """Calibration data, read again for each pass over it, so that it is never all in memory."""

    def __init__(self, paths: list[Path], model: Model) -> None:
        self._names = [*model.inputs]
        self._files = [x for path in paths for x in _samples_in(path)]

    def __iter__(self) -> Iterator[Tensors]:
        for file in self._files:
            yield from read_sets(file, self._names, "input")


def _samples_in(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    visible = (x for x in path.iterdir() if not x.name.startswith("."))
    return sorted(x for x in visible if x.suffix.lower() in (".npz", ".npy", ".json")) or [path]
