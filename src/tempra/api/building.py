"""`tempra.build`."""

from __future__ import annotations

import gc
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeAlias

from tempra.api.build_cache import BuildCacheEntry, cache_limit, recorded_warnings
from tempra.api.engine import Engine
from tempra.api.options import check_switches, checked_level, checked_threads
from tempra.api.programs import default_device, device_for, target_of
from tempra.errors import CancelledBuildError, InputError
from tempra.program.engine_file import Durable, EngineFile, StoredProgram
from tempra.program.records import Program, Target
from tempra.runtime.devices import CPU, Device
from tempra.runtime.recorder import recorded

if TYPE_CHECKING:
    import onnx

    from tempra.importer.model_file import ParsedModel
    from tempra.importer.source import ModelSource

_ALLOCATIONS_BETWEEN_COLLECTIONS = 500_000
_YOUNG_COLLECTIONS_BETWEEN_OLDER = 100

Path: TypeAlias = "str | os.PathLike[str]"


@recorded
def build(
    model: Path | bytes | onnx.ModelProto,
    *,
    device: str | None = None,
    precision: str = "fp32",
    threads: int | None = None,
    profiles: Sequence[Mapping[str, Any]] | None = None,
    input_shapes: Mapping[str, Sequence[int | str | None]] | None = None,
    state: Mapping[str, str] | None = None,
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
    cache: bool = True,
    progress: Callable[[str, int, int], object] | None = None,
) -> Engine:
    """Compile an ONNX model into an engine.

    Args:
        model: A path, the bytes of a file, or a `ModelProto`.
        device: "cpu", "cuda" or "cuda:N". By default, a GPU if one is usable.
        precision: "fp32", "tf32", "fp16", "bf16", "int8", "fp8" or "int4". Inputs and outputs keep
            the model's own types, and a quantized model keeps its own 8-bit layers.
        threads: The most CPU threads that one run uses. By default, all that the process may.
        profiles: Each maps a dimension's name to (min, opt, max), or an input's name to three
            shapes. A dimension that is left out may have any size.
        input_shapes: Shapes in place of those that the model declares, with a name or None for a
            free size. An input that has a default value must then be fed.
        state: For `engine.state`: some inputs, each with the output that it gets in the next run.
            By default, they are found by names such as `past_key_values.*` and `present.*`.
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
        cache: Whether to look for this build in the user's cache folder, and to keep it there.
        progress: Called with a phase's name, and how many of how many of its items are done.
            If it returns False, the build is cancelled.
    """
    from tempra.importer.model_file import read_model

    check_switches(plugin_override=plugin_override, cache=cache)
    threads, level = checked_threads(threads), checked_level(optimization_level)
    report = _cancellable(progress)
    place = Device.named(device) if device is not None else _default_device(target)
    machine = target_of(place, target)
    options = _BuildOptions(
        place=place,
        target=machine,
        precision=precision,
        profiles=profiles,
        input_shapes=input_shapes,
        state=state,
        overrides=precision_overrides,
        level=level,
        skip_rewrites=skip_rewrites,
        calibration=(calibration, calibration_cache, calibration_method, max_error),
        timing_cache=timing_cache,
    )
    file = read_model(model)
    entry = options.entry_for(file) if cache and not plugin_override else None
    if entry and (found := entry.load()):
        report("importing", 1, 1)
        return Engine(found, found.programs[0].decoded(), place, threads)

    from tempra.importer.model import plugins_in
    from tempra.importer.source import flat_model, source_of

    with recorded_warnings() as warnings, _fewer_collections():
        source = source_of(file, plugin_override)
        built, program = options.compiled(source, threads, report)
    if entry:
        used = {name: x for name, x in source.weights.items() if name in built.durable.weights}
        entry.store(built, used, plugins_in(source.parsed or flat_model(source)), warnings)
    return Engine(built, program, place, threads)


@dataclass(frozen=True)
class _BuildOptions:
    """All that decides a build's result, apart from the model. The cache's key has every field."""

    place: Device
    target: Target
    precision: str
    profiles: Sequence[Mapping[str, Any]] | None
    input_shapes: Mapping[str, Sequence[int | str | None]] | None
    state: Mapping[str, str] | None
    overrides: Mapping[str, str] | None
    level: int
    skip_rewrites: Sequence[str]
    calibration: tuple[Any, Path | None, str | None, float | None]
    timing_cache: Path | None

    def entry_for(self, model: ParsedModel) -> BuildCacheEntry | None:
        """None if the build reads or writes other files, or must go through calibration data."""
        if any(x is not None for x in (*self.calibration, self.timing_cache)) or not cache_limit():
            return None
        is_tuned = self.place != CPU and self.place.runs(self.target)
        place = self.place.driver.model if is_tuned else None
        try:
            return BuildCacheEntry(
                model, vars(self) | {"place": place, "target": repr(self.target)}
            )
        except (TypeError, ValueError):  # The build itself says what is wrong with such settings.
            return None

    def compiled(
        self, source: ModelSource, threads: int | None, report: Callable[[str, int, int], None]
    ) -> tuple[EngineFile, Program]:
        from tempra.builder import pipeline
        from tempra.builder.timing_cache import timing_cache
        from tempra.precision.options import PrecisionOptions
        from tempra.precision.overrides import checked_precision

        precision, runs_here = checked_precision(self.precision), self.place.runs(self.target)
        durable = pipeline.durable_half(
            source,
            precision,
            self.profiles,
            self.level,
            self.skip_rewrites,
            self.input_shapes,
            self.state,
        )

        def trial(variant: Durable) -> Callable[[Mapping[str, Any]], Mapping[str, Any]]:
            here, kind = (self.place, self.target) if runs_here else (CPU, target_of(CPU))
            untuned = replace(variant, settings=replace(variant.settings, optimization_level=0))
            variant, program = pipeline.compile_program(untuned, kind, None, {}, None)
            return Engine(_file_of(variant, program), program, here, threads).run

        asked = PrecisionOptions(self.overrides, *self.calibration)
        with timing_cache(self.timing_cache) as timings:
            durable = asked.applied(durable, pipeline.Trials(self.target, runs_here, trial, report))
            timer = self.place.ordinal if runs_here else None
            durable, program = pipeline.compile_program(
                durable, self.target, timer, timings, report
            )
        return _file_of(durable, program), program


def _file_of(durable: Durable, program: Program) -> EngineFile:
    return EngineFile(durable, (StoredProgram.of(program),))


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
    return default_device() if target is None else device_for(target)


@contextmanager
def _fewer_collections() -> Iterator[None]:
    """A build makes millions of small objects that live on, and that Python would scan often."""
    usual = gc.get_threshold()
    if not 0 < usual[0] < _ALLOCATIONS_BETWEEN_COLLECTIONS:  # Another build may have raised it.
        yield
        return
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS, _YOUNG_COLLECTIONS_BETWEEN_OLDER)
    try:
        yield
    finally:
        gc.set_threshold(*usual)
