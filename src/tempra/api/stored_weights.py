"""An engine's stored weights: reading and checking new ones, and keeping them out of memory."""

from __future__ import annotations

import logging
import mmap
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tempra.errors import InputError, ShapeError, choose_from, listed
from tempra.precision.weights import is_scales, narrowed
from tempra.program.cache import scratch_file
from tempra.program.engine_file import Durable, EngineFile
from tempra.program.files import mapping_of
from tempra.runtime.devices import CPU
from tempra.runtime.tensors.dlpack import device_of
from tempra.runtime.tensors.feeds import converted
from tempra.runtime.tensors.tensor import Tensor, view_of
from tempra.symbolic.dtypes import F16, F32, Array, is_float, limits, named, peak_of

if TYPE_CHECKING:
    import onnx

log = logging.getLogger("tempra")

_REBUILD = "build a new engine from the new model"


def refittable(durable: Durable, pinned: Collection[str]) -> dict[str, Array]:
    weights = durable.weights.items()
    return {name: x for name, x in weights if name not in pinned and not is_scales(name)}


def refitted(durable: Durable, pinned: Collection[str], source: Any) -> Durable:
    """A pinned weight may be given too, if it is unchanged."""
    new = {}
    for name, tensor in _read(source, durable).items():
        if name not in durable.weights or is_scales(name):
            raise InputError(
                f"the engine has no weight {name!r}",
                hint=choose_from(name, refittable(durable, pinned)),
            )
        stored = durable.weights[name]
        array = _checked(name, tensor, stored, name in durable.settings.scalings)
        if name not in pinned:
            new[name] = array
        elif array.astype(stored.dtype).tobytes() != stored.tobytes():
            raise InputError(
                f"weight {name!r} cannot change, since the engine was compiled for its contents",
                hint=_REBUILD,
            )
    changed = narrowed(durable, new)
    _warn_of_overflow(durable, changed)
    if isinstance(source, Mapping):  # its arrays are the caller's, and may change
        changed |= {
            name: x.copy() for name, x in new.items() if np.may_share_memory(changed[name], x)
        }
    weights, missing = {**durable.weights, **changed}, durable.missing - changed.keys()
    return replace(durable, weights=weights, missing=missing)


def _warn_of_overflow(durable: Durable, changed: Mapping[str, Array]) -> None:
    """A build keeps what follows from a large bias in FP32, which a refit cannot."""

    def is_large(x: Array) -> bool:
        return x.dtype == F32 and peak_of(x) > limits(F16)[1]

    if any(x.dtype == F16 for x in durable.weights.values()):
        known = (name for name in changed if name not in durable.missing)
        if grown := [x for x in known if is_large(changed[x]) and not is_large(durable.weights[x])]:
            message = "%s now exceed(s) the range of fp16, so results may overflow: %s"
            log.warning(message, listed(grown), _REBUILD)


def on_disk(file: EngineFile) -> EngineFile:
    """The same, with its weights in a mapped file."""
    if all(mapping_of(x) for x in file.durable.weights.values()):
        return file
    with scratch_file() as scratch:
        scratch.writelines(file.pieces())
        scratch.flush()
        pages = mmap.mmap(scratch.fileno(), 0, access=mmap.ACCESS_READ)
    return replace(file, durable=EngineFile.read(memoryview(pages)).durable)


def forget_pages(durable: Durable, kept: Iterable[str]) -> None:
    """Take mapped weights out of memory, apart from those that kernels read where they lie."""
    for pages in filter(None, set(map(mapping_of, durable.weights.values()))):
        pages.madvise(mmap.MADV_DONTNEED)
    for name in kept:
        durable.weights[name].reshape(-1).view(np.uint8)[:: mmap.PAGESIZE].sum()


def _read(source: Any, durable: Durable) -> Mapping[str, Any]:
    """From a mapping, a safetensors file, or an ONNX model with the engine's graph."""
    if isinstance(source, Mapping):
        return source
    if isinstance(source, (str, os.PathLike)) and _is_safetensors(Path(source)):
        return _read_safetensors(source)
    import onnx

    from tempra.importer.source import read_source

    if not isinstance(source, (str, os.PathLike, bytes, onnx.ModelProto)):
        raise InputError(
            "weights come as a mapping, an ONNX model or a safetensors file, "
            f"not as a {type(source).__name__}"
        )
    new = read_source(source)
    ours = _outline(onnx.load_from_string(durable.model), durable.weights)
    theirs = _outline(onnx.load_from_string(new.model), new.weights)
    for (label, node), (new_label, new_node) in zip_longest(ours, theirs, fillvalue=("", None)):
        if node != new_node:
            raise InputError(
                f"the model differs from the engine's in more than its weights, "
                f"first at {new_label or label}",
                hint=f"{_REBUILD}, or refit with a mapping of the weights",
            )
    return new.weights


def _checked(name: str, tensor: Any, stored: Array, has_scales: bool) -> Array:
    """As float32, if the engine has narrowed the weight."""
    label = f"weight {name!r}"
    if device_of(tensor) != CPU:
        tensor = Tensor._over(view_of(label, tensor)).numpy()
    is_narrow = is_float(stored.dtype) and stored.dtype.itemsize < F32.itemsize
    array = converted(label, tensor, F32 if is_narrow or has_scales else stored.dtype)
    if array.shape != stored.shape:
        raise ShapeError(f"{label} has shape {list(array.shape)}, not {list(stored.shape)}")
    return array


def _is_safetensors(path: Path) -> bool:
    """Such a file starts with the length of a header in JSON."""
    try:
        with path.open("rb") as file:
            return file.read(9)[4:] == b"\0\0\0\0{"
    except OSError as error:
        raise InputError(f"{path}: cannot read the weights: {error.strerror}") from error


def _read_safetensors(path: str | os.PathLike[str]) -> Mapping[str, Array]:
    from safetensors import SafetensorError
    from safetensors.numpy import load_file

    named("bfloat16")  # which teaches NumPy that name
    try:
        return load_file(path)
    except (SafetensorError, AttributeError, TypeError) as error:
        raise InputError(f"{path}: cannot read the weights: {error}") from error


def _outline(model: onnx.ModelProto, weights: Collection[str]) -> Iterator[tuple[str, object]]:
    """Each node's label, and all that it computes by. Tensors are numbered, and weights named."""
    import onnx

    numbers: dict[str, int] = {}

    def tensors(names: Any) -> list[str | int]:
        return [x if x in weights else numbers.setdefault(x, len(numbers)) for x in names]

    def walk(graph: Any) -> Iterator[tuple[str, object]]:
        for node in graph.node:
            label = f"{node.op_type} {node.name!r}"
            yield label, (node.op_type, tensors(node.input), tensors(node.output))
            for attribute in sorted(node.attribute, key=lambda attribute: attribute.name):
                if attribute.type == onnx.AttributeProto.GRAPH:
                    yield from walk(attribute.g)
                else:
                    yield label, attribute

    for graph in (model.graph, *model.functions):
        yield from walk(graph)
