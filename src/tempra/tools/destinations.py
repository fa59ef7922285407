"""The files that a command writes: none may be one that it reads, and each is replaced whole."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError, Message

from tempra.api import is_engine
from tempra.errors import InputError
from tempra.program.files import check_destination, write_atomically

_TENSOR_FILES = (".npz", ".npy", ".json", ".pb")
_NO_MODELS = (*_TENSOR_FILES[:3], ".safetensors")


def check_destinations(paths: Iterable[Path | None], sources: Iterable[Path | None]) -> None:
    """Refuse a bad path before the long work that would fill it.

    A source stands for all that is read through it: a folder's tensors, or a model's external data.
    """
    written: dict[Path, Path] = {}
    for path in filter(None, paths):
        check_destination("path", path)
        if path.resolve() in written:
            raise InputError(f"{path} is given for two different results")
        written[path.resolve()] = path
    if not (existing := [path for path in written.values() if path.is_file()]):
        return
    for source in filter(None, sources):
        for file in filter(Path.exists, _files_behind(source)):
            if clash := next(filter(file.samefile, existing), None):
                through = f", as part of {source}" if file != source else ""
                raise InputError(
                    f"writing {clash} would destroy a file that this command reads{through}",
                    hint="give another path",
                )


def write_text(path: Path, text: str) -> None:
    write_atomically(path, [text.encode()])


def _files_behind(source: Path) -> Iterator[Path]:
    yield source
    if source.is_dir():
        yield from (x for x in source.iterdir() if x.suffix.lower() in _TENSOR_FILES)
    elif source.is_file() and source.suffix.lower() not in _NO_MODELS and not is_engine(source):
        try:
            model = onnx.load_from_string(source.read_bytes())
        except DecodeError:  # It is no model. If it should be one, reading it will say so.
            return
        entries = (entry for tensor in _tensors_in(model) for entry in tensor.external_data)
        yield from {source.parent / str(x.value) for x in entries if x.key == "location"}


def _tensors_in(message: Message) -> Iterator[onnx.TensorProto]:
    """Wherever they are: in initializers, attributes, subgraphs or functions."""
    if isinstance(message, onnx.TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type:
            for item in [value] if isinstance(value, Message) else value:
                yield from _tensors_in(item)
