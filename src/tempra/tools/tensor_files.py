"""Tensors in files: NumPy's, ONNX's, Polygraphy's JSON, and raw bytes."""

from __future__ import annotations

import base64
import io
import json
import math
import re
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from numpy.lib.format import MAGIC_PREFIX, read_array, write_array

from tempra.api import Binding
from tempra.errors import InputError, ShapeError, located
from tempra.program.files import open_atomically, write_atomically
from tempra.symbolic.dtypes import Array, is_added

_HOLD_SEVERAL = (".npz", ".json")
_HOLD_ONE = (".npy", ".pb")
_NOT_RAW = (".txt", ".csv", ".tsv", ".safetensors", ".pt", ".pth", ".jpg", ".jpeg", ".png", ".wav")
_FORMATS = "give an .npz or Polygraphy's .json, or NAME=FILE for an .npy, a .pb or raw bytes"
_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, EOFError, DecodeError, TokenError, RuntimeError),
    *(ValueError, KeyError, IndexError, TypeError, AttributeError, OverflowError),
)


def read_sets(path: Path, names: Sequence[str], role: str) -> list[dict[str, Array]]:
    """Each set of named tensors in a file, or in a folder of ONNX's `input_0.pb` and so on.

    `names` are those of the model's tensors of this `role`, for files that name none.
    """
    if path.is_dir():
        numbered = {
            int(match[1]): file
            for file in path.iterdir()
            if (match := re.fullmatch(rf"{role}_(\d+)\.pb", file.name))
        }
        if not numbered or max(numbered) >= len(names):
            raise InputError(f"{path} should hold {role}_0.pb to {role}_{len(names) - 1}.pb")
        return [{names[n]: _read_one(file)[1] for n, file in sorted(numbered.items())}]
    suffix = path.suffix.lower()
    if suffix in _HOLD_SEVERAL:
        return _parsed(path, lambda: _from_json(path) if suffix == ".json" else [_from_npz(path)])
    if suffix not in _HOLD_ONE:
        raise InputError(f"cannot tell what {path} holds", hint=_FORMATS)
    name, array = _read_one(path)
    if not name and len(names) != 1:
        raise InputError(f"{path} does not say which {role} it is", hint=f"write NAME={path}")
    return [{name or names[0]: array}]


def read_tensor(path: Path, binding: Binding, sizes: Mapping[str, int]) -> Array:
    """One tensor. Raw bytes take the binding's type and shape, with at most one size unknown."""
    suffix = path.suffix.lower()
    if suffix in _HOLD_ONE:
        return _read_one(path)[1]
    if suffix in (*_HOLD_SEVERAL, *_NOT_RAW):
        raise InputError(f"{path} is not one tensor's file", hint=_FORMATS)
    shape = [sizes.get(dim, -1) if isinstance(dim, str) else dim for dim in binding.shape]
    if (data := path.read_bytes()).startswith(MAGIC_PREFIX):  # Its header is no element.
        return _parsed(path, lambda: _from_npy(data))
    if shape.count(-1) > 1:
        raise ShapeError(f"the raw bytes in {path} have no shape", hint="give it with --shapes")
    try:
        return np.frombuffer(data, binding.dtype).reshape(shape)
    except ValueError:
        unit = abs(math.prod(shape)) * binding.dtype.itemsize
        raise ShapeError(
            f"{path} has {len(data)} bytes, but {binding.name!r}, {binding.dtype}{shape}, "
            f"takes {'a multiple of ' * (-1 in shape)}{unit}"
        ) from None


def check_writable(path: Path) -> None:
    if path.suffix.lower() not in _HOLD_SEVERAL:
        raise InputError(f"cannot tell how to write {path}", hint="name it .npz or .json")


def write_tensors(path: Path, tensors: Mapping[str, Array], role: str) -> None:
    """JSON is as Polygraphy's --load-inputs or --load-outputs reads it."""
    check_writable(path)
    # Neither format has a name for bfloat16 and its kin. float32 holds them exactly.
    plain = {name: x.astype(np.float32) if is_added(x.dtype) else x for name, x in tensors.items()}
    if path.suffix.lower() == ".json":
        write_atomically(path, [json.dumps(_as_json(plain, role)).encode()])
        return
    with open_atomically(path) as whole, zipfile.ZipFile(whole, "w") as archive:
        for name, tensor in plain.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                write_array(file, tensor)


def _parsed(path: Path, read: Any) -> Any:
    with located(str(path)):
        try:
            return read()
        except _DAMAGE as error:
            raise InputError(
                f"this is not a {path.suffix.lower()} file of numeric arrays: {error}",
                hint=_FORMATS,
            ) from error


def _read_one(path: Path) -> tuple[str, Array]:
    def read() -> tuple[str, Array]:
        if path.suffix.lower() == ".npy":
            return "", _from_npy(path.read_bytes())
        import onnx

        tensor = onnx.load_tensor_from_string(path.read_bytes())
        if tensor.data_location == tensor.EXTERNAL:
            raise ValueError("its data lies in another file")
        return tensor.name, _numeric(onnx.numpy_helper.to_array(tensor))

    return _parsed(path, read)


def _from_npy(data: bytes) -> Array:
    return _numeric(read_array(io.BytesIO(data), allow_pickle=False))


def _numeric(array: Array) -> Array:
    if array.dtype.kind not in "biuf" and not is_added(array.dtype):
        raise ValueError(f"it holds {'text' if array.dtype.kind in 'US' else 'null, or objects'}")
    return array


def _from_npz(path: Path) -> dict[str, Array]:
    """Through the zip file, since `np.savez` and `np.load` trip over names such as "file"."""
    with zipfile.ZipFile(path) as archive:
        return {x.removesuffix(".npy"): _from_npy(archive.read(x)) for x in archive.namelist()}


def _from_json(path: Path) -> list[dict[str, Array]]:
    """Of saved results, the first runner's. Plain nested lists are taken too."""

    def array(entry: Any) -> Array:
        if not isinstance(entry, dict):
            return _numeric(np.array(entry))
        return _from_npy(base64.b64decode(entry.get("values", entry)["array"]))

    content = json.loads(path.read_bytes())
    if isinstance(content, dict) and content.get("polygraphy_class") == "RunResults":
        content = [result["outputs"] for result in content["lst"][0][1]]
    sets = content if isinstance(content, list) else [content]
    return [{name: array(entry) for name, entry in tensors.items()} for tensors in sets]


def _as_json(tensors: Mapping[str, Array], role: str) -> Any:
    def tagged(kind: str, **fields: Any) -> dict[str, Any]:
        return {**fields, "polygraphy_class": kind}

    def array(tensor: Array) -> dict[str, Any]:
        write_array(file := io.BytesIO(), tensor)
        return tagged("ndarray", array=base64.b64encode(file.getvalue()).decode())

    if role == "input":
        return [{name: array(x) for name, x in tensors.items()}]
    outputs = {name: tagged("LazyArray", values=array(x)) for name, x in tensors.items()}
    result = tagged("IterationResult", outputs=outputs, runtime=None, runner_name="tempra")
    return tagged("RunResults", lst=[["tempra", [result]]])
