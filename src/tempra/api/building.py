"""`tempra.build`."""

from __future__ import annotations

import importlib.util
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tempra.api.engine import Engine, check_threads
from tempra.api.programs import device_for, target_of
from tempra.errors import CancelledBuildError, Error, InputError, choose_from
from tempra.plan.engine_file import EngineFile, StoredProgram
from tempra.runtime.devices import CPU, FIRST_GPU, Device
from tempra.runtime.recorder import recorded

if TYPE_CHECKING:
    import onnx

log = logging.getLogger("tempra")

PRECISIONS = ("fp32", "fp16")
OPTIMIZATION_LEVELS = range(6)


@recorded
def build(
    model: str | os.PathLike[str] | bytes | onnx.ModelProto,
    *,
    device: str | None = None,
    precision: str = "fp32",
    threads: int | None = None,
    profiles: Sequence[Mapping[str, Any]] | None = None,
    optimization_level: int = 3,
    timing_cache: str | os.PathLike[str] | None = None,
    target: str | None = None,
    progress: Callable[[str, int, int], object] | None = None,
) -> Engine:
    """Compile an ONNX model into an engine.

    Args:
        model: A path, the bytes of a file, or a `ModelProto`.
        device: "cpu", "cuda" or "cuda:N". By default, a GPU if one is usable.
        precision: "fp32" or "fp16". Inputs and outputs keep the model's own types.
        threads: The most CPU threads that one run uses. By default, all that the process may.
        profiles: Each maps a dimension's name to (min, opt, max), or an input's name to three
            shapes. A dimension that is left out may have any size.
        optimization_level: 0 to 5: how many GPU kernels are timed. 0 times none.
        timing_cache: A file that keeps those timings for later builds.
        target: Compile for another machine, such as "sm_90" or "avx512".
        progress: Called with a phase's name, and how many of how many of its items are done.
            If it returns False, the build is cancelled.
    """
    from tempra.builder import pipeline
    from tempra.builder import timing_cache as timings_file
    from tempra.importer.source import read_source

    check_threads(threads)
    progress = progress and _cancellable(progress)
    if str(precision).lower() not in PRECISIONS:
        raise InputError(
            f"precision {precision!r} is not supported", hint=choose_from("", PRECISIONS)
        )
    if optimization_level not in OPTIMIZATION_LEVELS:
        raise InputError(f"optimization_level must be from 0 to 5, not {optimization_level!r}")
    place = Device.named(device) if device is not None else _default_device(target)
    machine = target_of(place, target)
    durable = pipeline.durable_half(
        read_source(model), precision.lower(), profiles, int(optimization_level)
    )
    with timings_file.timing_cache(timing_cache) as timings:
        timer = place.ordinal if place.runs(machine) else None
        durable, program = pipeline.compile_program(durable, machine, timer, timings, progress)
    return Engine(EngineFile(durable, (StoredProgram.of(program),)), program, place, threads)


def _cancellable(progress: Callable[[str, int, int], object]) -> Callable[[str, int, int], None]:
    def report(phase: str, done: int, total: int) -> None:
        if progress(phase, done, total) is False:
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
