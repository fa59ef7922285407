"""`tempra.build`."""

from __future__ import annotations

import importlib.util
import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeAlias

from tempra.api.engine import Engine
from tempra.api.options import check_switches, checked_level, checked_threads
from tempra.api.programs import device_for, target_of
from tempra.errors import CancelledBuildError, Error, InputError
from tempra.program.engine_file import Durable, EngineFile, StoredProgram
from tempra.program.records import Program
from tempra.runtime.devices import CPU, FIRST_GPU, Device
from tempra.runtime.recorder import recorded

if TYPE_CHECKING:
    import onnx

log = logging.getLogger("tempra")

Path: TypeAlias = "str | os.PathLike[str]"


@recorded
def build(
    model: Path | bytes | onnx.ModelProto,
    *,
    device: str | None = None,
    precision: str = "fp32",
    threads: int | None = None,
    profiles: Sequence[Mapping[str, Any]] | None = None,
    precision_overrides: Mapping[str, str] | None = None,
    calibration: Iterable[Mapping[str, Any] | Path] | Path | None = None,
    calibration_cache: Path | None = None,
    calibration_method: str | None = None,
    max_error: float | None = None,
    optimization_level: int = 3,
    timing_cache: Path | None = None,
    target: str | None = None,
    skip_rewrites: Sequence[str] = (),
    plugin_override: bool = False,
    progress: Callable[[str, int, int], object] | None = None,
) -> Engine:
    """Compile an ONNX model into an engine.

    Args:
        model: A path, the bytes of a file, or a `ModelProto`.
        device: "cpu", "cuda" or "cuda:N". By default, a GPU if one is usable.
        precision: "fp32", "tf32", "fp16", "bf16", "int8" or "fp8". Inputs and outputs keep the
            model's own types, and a quantized model keeps its own 8-bit layers.
        threads: The most CPU threads that one run uses. By default, all that the process may.
        profiles: Each maps a dimension's name to (min, opt, max), or an input's name to three
            shapes. A dimension that is left out may have any size.
        precision_overrides: The precisions of some nodes, by patterns such as "/head/*" for their
            names, their outputs or their operators.
        calibration: Real inputs, for 8-bit layers and for `max_error`: an iterable of feeds, or
            .npz files, or a folder of them.
        calibration_cache: A file in TensorRT's format. It is written from `calibration`, and
            without that it is read.
        calibration_method: "percentile", "entropy" or "minmax". By default the first, or for
            FP8 the last.
        max_error: The largest relative L2 error of any output, against FP32, on `calibration`.
            As few layers as that needs stay in a higher precision.
        optimization_level: 0 to 5: how many GPU kernels are timed. 0 times none.
        timing_cache: A file that keeps those timings for later builds.
        target: Compile for another machine, such as "sm_90" or "avx512".
        skip_rewrites: The names of graph rewrites to leave out, for finding one at fault.
        plugin_override: Let registered plugins replace built-in operators and local functions.
        progress: Called with a phase's name, and how many of how many of its items are done.
            If it returns False, the build is cancelled.
    """
    from tempra.builder import pipeline
    from tempra.builder import timing_cache as timings_file
    from tempra.importer.source import read_source
    from tempra.precision.options import PrecisionOptions
    from tempra.precision.overrides import checked_precision

    check_switches(plugin_override=plugin_override)
    threads, level = checked_threads(threads), checked_level(optimization_level)
    report, precision = _cancellable(progress), checked_precision(precision)
    place = Device.named(device) if device is not None else _default_device(target)
    machine = target_of(place, target)
    runs_here = place.runs(machine)
    durable = pipeline.durable_half(
        read_source(model, plugin_override), precision, profiles, level, skip_rewrites
    )

    def trial(variant: Durable) -> Callable[[Mapping[str, Any]], Mapping[str, Any]]:
        here, kind = (place, machine) if runs_here else (CPU, target_of(CPU))
        untuned = replace(variant, settings=replace(variant.settings, optimization_level=0))
        return _engine(*pipeline.compile_program(untuned, kind, None, {}, None), here, threads).run

    asked = PrecisionOptions(
        precision_overrides, calibration, calibration_cache, calibration_method, max_error
    )
    with timings_file.timing_cache(timing_cache) as timings:
        durable = asked.applied(durable, pipeline.Trials(machine, runs_here, trial, report))
        timer = place.ordinal if runs_here else None
        durable, program = pipeline.compile_program(durable, machine, timer, timings, report)
    return _engine(durable, program, place, threads)


def _engine(durable: Durable, program: Program, device: Device, threads: int | None) -> Engine:
    return Engine(EngineFile(durable, (StoredProgram.of(program),)), program, device, threads)


def _cancellable(
    progress: Callable[[str, int, int], object] | None,
) -> Callable[[str, int, int], None]:
    if progress is not None and not callable(progress):
        raise InputError(f"progress must be a function of (phase, done, total), not {progress!r}")

    def report(phase: str, done: int, total: int) -> None:
        if progress is not None and progress(phase, done, total) is False:
            raise CancelledBuildError(f"the build was cancelled while {phase}")

    return report


def _default_device(target: str | None) -> Device:
    if target is not None:
        return device_for(target)
    try:
        if importlib.util.find_spec("triton") and target_of(FIRST_GPU):
            return FIRST_GPU
    except Error as error:
        log.debug("building for the CPU, since %s", error.message)
    return CPU
