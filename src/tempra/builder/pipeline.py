"""The way from a model to a program, from top to bottom."""

from __future__ import annotations

import functools
import importlib
import logging
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from types import ModuleType
from typing import Any

from tempra.backends.interface import Bench, Dump, Progress, Request, no_dump
from tempra.builder.assembly import assemble
from tempra.builder.plugin_finishing import with_expansions, with_plugins_finished
from tempra.builder.profiles import complete_profiles, dimensions
from tempra.errors import InputError, choose_from
from tempra.importer.model import declared_inputs, import_graph
from tempra.importer.source import ModelSource, flat_model
from tempra.lowering.fusion import lower
from tempra.lowering.schedule import Schedule
from tempra.passes.attention import fuse_attention
from tempra.passes.merge import merge_projections
from tempra.passes.rewrite import Rule, apply_rules
from tempra.passes.simplify import SIMPLIFY
from tempra.passes.staging import Staged, cut_into_stages
from tempra.precision import layers
from tempra.precision.choice import choose_precisions
from tempra.precision.formats import TYPES
from tempra.program.engine_file import Durable
from tempra.program.records import Program, Target
from tempra.program.settings import BuildSettings

log = logging.getLogger("tempra")

PASSES = {
    "simplify": [*SIMPLIFY],
    "attention": [fuse_attention, *SIMPLIFY],
    "merge": [merge_projections],
}


def durable_half(
    source: ModelSource,
    precision: str,
    profiles: Sequence[Mapping[str, Any]] | None,
    optimization_level: int,
    skipped_rewrites: Sequence[str] = (),
) -> Durable:
    complete = complete_profiles(profiles, declared_inputs(flat_model(source)))
    skipped = _rewrites_named(skipped_rewrites or ())
    settings = BuildSettings(precision, complete, optimization_level, skipped)
    return Durable(with_expansions(source, dimensions(complete)), source.weights, settings)


def compile_program(
    durable: Durable,
    target: Target,
    ordinal: int | None,
    timings: MutableMapping[str, float],
    progress: Progress | None,
    *,
    narrows: bool = True,
    dump: Dump = no_dump,
) -> tuple[Durable, Program]:
    """A program for a target, and the durable half with the weights as that program reads them.

    A first build and a rebuild both come this way, but only the first narrows weights: programs
    for several targets share one copy. `ordinal` is the device to time kernels on, if there is one.
    """
    progress = progress or (lambda phase, done, total: None)
    progress("importing", 0, 1)
    model = optimized_model(durable, dump)
    progress("importing", 1, 1)
    if not narrows:
        warn_if_emulated(durable.settings, target)
    durable, schedules = schedules_for(model, durable, target, narrows, dump)
    symbols = model.whole.symbols.items()
    optima = [
        {s: profile[name][1] if name in profile else s.typical for name, s in symbols}
        for profile in durable.settings.profiles
    ]
    bench = _gpu_bench(ordinal) if target.device == "cuda" and ordinal is not None else None
    level = durable.settings.optimization_level
    request = Request(target, optima, level, timings, progress, bench, dump)
    code = backend(target.device).compile_schedules(schedules, request)
    program = assemble(model, schedules, code, durable.settings.profiles, target)
    return durable, with_plugins_finished(program, request, ordinal)


def optimized_model(durable: Durable, dump: Dump = no_dump) -> Staged:
    sizes = dimensions(durable.settings.profiles)
    graph = import_graph(flat_model(ModelSource(durable.model, {})), durable.weights, sizes)
    model = cut_into_stages(graph, [s for name, s in graph.symbols.items() if name in sizes])
    _rewrite(model, {"import": [], **PASSES}, durable.settings, dump)
    return model


def schedules_for(
    model: Staged, durable: Durable, target: Target, narrows: bool, dump: Dump = no_dump
) -> tuple[Durable, list[Schedule]]:
    """The durable half with each layer's precision and weights, and a schedule for each stage."""
    hardware = hardware_of(target)
    if narrows:
        durable = layers.with_byte_weights(model, durable, hardware)
    requested = layers.requested_precisions(durable.settings)
    for stage in model.stages:
        stage.weights = durable.weights
        layers.quantizer(durable.settings, hardware).apply(stage)
    refusal_reason = functools.partial(hardware.refusal_reason, requested=requested)
    _rewrite(model, layers.quantizing_passes(refusal_reason), durable.settings, dump)
    choices = {stage: choose_precisions(stage, requested) for stage in model.stages}
    if narrows:
        durable = layers.with_half_weights(choices, durable, hardware)
    native = [dtype for precision, dtype in TYPES.items() if hardware.has(precision)]
    schedules: list[Schedule] = []
    for stage, chosen in choices.items():
        stage.weights = durable.weights
        stored = {x: dtype for x, dtype in chosen.stored.items() if dtype in native}
        products = {x: name for x, name in chosen.products.items() if hardware.has(name)}
        schedules.append(lower(stage, stored, products, *schedules[-1:]))
    return durable, schedules


def warn_if_emulated(settings: BuildSettings, target: Target) -> None:
    hardware, precision = hardware_of(target), settings.precision
    if lack := hardware.lack(precision):
        otherwise = layers.requested_precisions(settings).otherwise
        log.warning(
            "%s, so %sarithmetic is in %s",
            lack,
            "" if precision == "tf32" else f"{precision} narrows the stored weights, and all ",
            otherwise if hardware.has(otherwise) else "fp32",
        )


def hardware_of(target: Target) -> layers.Hardware:
    return layers.Hardware(backend(target.device), target)


def _rewrites_named(names: Sequence[str]) -> tuple[str, ...]:
    quantizing = layers.quantizing_passes(lambda product, precision: "")
    known = dict.fromkeys(rule.name for rules in (PASSES | quantizing).values() for rule in rules)
    is_one = isinstance(names, str) or not isinstance(names, Iterable)
    given = (str(names),) if is_one else tuple(map(str, names))
    for name in given:
        if name not in known:
            raise InputError(f"there is no rewrite {name!r}", hint=choose_from(name, known))
    return given


def _rewrite(
    model: Staged, passes: Mapping[str, Sequence[Rule]], settings: BuildSettings, dump: Dump
) -> None:
    for number, stage in enumerate(model.stages):
        for name, rules in passes.items():
            if rules:
                apply_rules(stage, [r for r in rules if r.name not in settings.skipped_rewrites])
            dump(f"stage{number}-{name}" if model.script else name, stage)


def backend(device: str) -> ModuleType:
    """The package that has `find_target` and `compile_schedules` for a kind of device."""
    return importlib.import_module(f"tempra.backends.{device}")


def _gpu_bench(ordinal: int) -> Bench:
    from tempra.runtime.drivers.cuda.bench import GpuBench

    return GpuBench(ordinal)
