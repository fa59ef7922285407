"""An engine's stored weights: reading and checking new ones, and keeping them out of memory."""

from __future__ import annotations

import mmap
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tempra.api import programs
from tempra.api.options import check_switches
from tempra.errors import InputError, ShapeError, choose_from, listed
from tempra.precision.weights import (
    digests_of,
    is_scales,
    narrowed,
    overflows_fp16,
    underflows_fp16,
)
from tempra.program.cache import scratch_file
from tempra.program.engine_file import Durable, EngineFile
from tempra.program.files import mapping_of
from tempra.program.ranges import SCALES
from tempra.program.records import Program
from tempra.runtime.devices import CPU, Device
from tempra.runtime.tensors.dlpack import device_of
from tempra.runtime.tensors.feeds import converted
from tempra.runtime.tensors.tensor import Tensor, view_of
from tempra.symbolic.dtypes import F16, F32, Array, is_float, named

if TYPE_CHECKING:
    import onnx

    from tempra.precision.interface import Run

_REBUILD = "build a new engine from the new model"


def refittable(durable: Durable, pinned: Collection[str]) -> dict[str, Array]:
    """Arrays of the weights' types and shapes. Packed and exact ones have no contents."""
    weights = dict(durable.weights)
    for name, packing in durable.settings.packings.items():
        weights[name] = np.broadcast_to(np.zeros((), named(packing.type)), packing.shape)
    for name in durable.settings.exact_weights:
        weights[name] = np.broadcast_to(np.zeros((), F32), weights[name].shape)
    return {name: x for name, x in weights.items() if name not in pinned and not is_scales(name)}


def refit(
    file: EngineFile,
    program: Program,
    device: Device,
    source: Any,
    *,
    calibration: Any,
    keep_ranges: bool,
    run_of: Callable[[Durable, Program, Device], Run],
) -> tuple[EngineFile, Program]:
    """The file with new weights, and its program, which changes only if it must be compiled again.

    `run_of` gives the `run` of another engine, which calibration measures with.
    """
    check_switches(keep_ranges=keep_ranges)
    durable, new = file.durable, _new_weights(file.durable, program.pinned, source)
    if durable.settings.exact_weights:
        from tempra.precision.narrow.exact import widened_for

        durable = widened_for(durable, new)
    if calibration is None:
        refitted = replace(file, durable=_with_weights(durable, new, keep_ranges))
        is_widened = durable is not file.durable
        return _compiled_again(refitted, program, device) if is_widened else (refitted, program)
    if keep_ranges:
        raise InputError("`calibration` makes new ranges, so it cannot go with `keep_ranges`")
    if not durable.settings.ranges:
        raise InputError("`calibration` was given, but the engine has no calibrated layers")
    if missing := sorted(refittable(durable, program.pinned).keys() & durable.missing - {*new}):
        raise InputError(f"calibration needs every weight, and {listed(missing)} is still missing")

    from tempra.builder import pipeline
    from tempra.precision.calibration.refit import recalibrated

    runs_here = device.runs(program.target)
    here, kind = (device, program.target) if runs_here else (CPU, programs.target_of(CPU))

    def trial(variant: Durable) -> Run:
        return run_of(*pipeline.compile_program(variant, kind, None, {}, None), here)

    trials = pipeline.Trials(program.target, runs_here, trial, lambda phase, done, total: None)
    durable = replace(recalibrated(durable, new, calibration, trials), missing=frozenset())
    return _compiled_again(replace(file, durable=durable), program, device)


def _compiled_again(
    file: EngineFile, program: Program, device: Device
) -> tuple[EngineFile, Program]:
    """Ranges and the weights' types are compiled into the kernels of every program of the file."""
    targets = dict.fromkeys([program.target, *(x.target for x in programs.current(file))])
    stored = tuple(programs.compiled(file, target, device) for target in targets)
    return replace(file, programs=stored), stored[0].decoded()


def _new_weights(durable: Durable, pinned: Collection[str], source: Any) -> dict[str, Array]:
    """Checked copies of the given weights. A pinned one may be given too, if it is unchanged."""
    new, known = {}, refittable(durable, ())
    for name, tensor in _read(source, durable).items():
        if name not in known:
            raise InputError(
                f"the engine has no weight {name!r}",
                hint=choose_from(name, refittable(durable, pinned)),
            )
        stored = known[name]
        array = _checked(name, tensor, stored, name + SCALES in durable.weights)
        if name not in pinned:
            _check_fp16_range(name, array, durable)
            is_callers = isinstance(source, Mapping) and array.dtype == stored.dtype
            new[name] = array.copy() if is_callers else array  # Any other is copied by conversion.
        elif narrowed(durable, {name: array})[name].tobytes() != durable.weights[name].tobytes():
            raise InputError(
                f"weight {name!r} cannot change, since the engine was compiled for its contents",
                hint=_REBUILD,
            )
    return new


def _with_weights(durable: Durable, new: Mapping[str, Array], keep_ranges: bool) -> Durable:
    settings, stored = durable.settings, narrowed(durable, new)
    if settings.ranges:
        digests = digests_of(new)
        changed = [name for name in digests if _differs(name, digests[name], stored, durable)]
        if changed and not keep_ranges:
            raise InputError(
                f"the engine was calibrated with other values of the weights {listed(changed, 3)}",
                hint="give real inputs as `calibration` (--calibration) to measure its ranges "
                "again, or `keep_ranges=True` (--keep-ranges) if they still hold",
            )
        digests = {**settings.calibrated_weights, **{name: digests[name] for name in changed}}
        settings = replace(settings, calibrated_weights=digests)
    weights, missing = {**durable.weights, **stored}, durable.missing - stored.keys()
    return replace(durable, weights=weights, settings=settings, missing=missing)


def _differs(name: str, digest: int, stored: Mapping[str, Array], durable: Durable) -> bool:
    """Whether a weight is neither the one that calibration saw, nor stored as the same bits."""
    known = durable.settings.calibrated_weights.get(name)
    if digest == known or name in durable.missing:
        return known not in (None, digest)  # An early engine that is stripped cannot tell.
    keys = (key for key in (name, name + SCALES) if key in stored)
    return any(stored[key].tobytes() != durable.weights[key].tobytes() for key in keys)


def _check_fp16_range(name: str, weight: Array, durable: Durable) -> None:
    """A build keeps wide whatever such a weight reaches, which a refit cannot do."""
    settings, old = durable.settings, durable.weights[name]
    problem = ""
    if name in settings.packings and name + SCALES in durable.weights:
        problem = "beyond the range of fp16" if overflows_fp16(weight) else ""
        problem = problem or ("too small for fp16" if underflows_fp16(weight) else "")
    elif old.dtype == F16 and name not in settings.exact_weights:
        is_too_small = underflows_fp16(weight) and (weight != weight.astype(F16)).any()
        problem = "too small for fp16" if is_too_small else ""
    elif old.dtype == F32 and settings.has_fp16 and overflows_fp16(weight):
        if settings.wide_weights is None:  # Early engines have no such record.
            is_expected = name in durable.missing or overflows_fp16(old)
        else:
            is_expected = name in settings.wide_weights
        problem = "" if is_expected else "beyond the range of fp16"
    if problem:
        raise InputError(
            f"weight {name!r} has values {problem}, which the engine was not built for",
            hint=_REBUILD,
        )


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

    named("bfloat16")  # Importing ml_dtypes teaches NumPy the types that the file may hold.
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
