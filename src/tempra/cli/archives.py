"""Named tensors in .npz files.

`np.savez` takes names as keyword arguments, so it cannot store a tensor called "file", and
`np.load` confuses "x.npy" with "x". Going through the zip file keeps every name.
"""

import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.lib.format import read_array, write_array

from tempra.errors import InputError


def read_tensors(path: Path) -> dict[str, np.ndarray]:
    tensors = {}
    try:
        with zipfile.ZipFile(path) as archive:
            for member in archive.namelist():
                with archive.open(member) as file:
                    tensors[member.removesuffix(".npy")] = read_array(file, allow_pickle=False)
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
        raise InputError(
            f"{path} is not an .npz file of numeric arrays: {error}",
            hint="write it with numpy.savez, one array for each input, under the input's name",
        ) from error
    return tensors


def write_tensors(path: Path, tensors: Mapping[str, np.ndarray]) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        for name, tensor in tensors.items():
            # The format has no name for bfloat16 and its kin. float32 holds them exactly.
            is_numpy_type = tensor.dtype.type.__module__ == "numpy"
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                write_array(file, tensor if is_numpy_type else tensor.astype(np.float32))
