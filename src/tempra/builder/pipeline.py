"""The way from a model to a program, from top to bottom."""

from __future__ import annotations

import importlib
import logging
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import replace
from types import ModuleType
from typing import Any

from tempra.backends.request import Bench, Dump, Progress, Request, no_dump
from tempra.builder.assembly import assemble
from tempra.builder.profiles import complete_profiles, dimensions
from tempra.graph.dtypes import F16, Array
from tempra.graph.primitives import Weight
from tempra.importer.model import declared_inputs, import_graph
from tempra.importer.source import Source, flat_model
from tempra.lowering.fusion import lower
from tempra.lowering.schedule import Schedule
from tempra.passes.attention import fuse_attention
from tempra.passes.merge import merge_projections
from tempra.passes.precision import HalfPrecision, choose_half_precision
from tempra.passes.rewrite import apply_rules
from tempra.passes.simplify import SIMPLIFY
from tempra.passes.staging import Staged, cut_into_stages
from tempra.plan.engine_file import Durable
from tempra.plan.program import Program, Target
from tempra.plan.settings import Settings

log = logging.getLogger("tempra")

PASSES = {
    "simplify": [*SIMPLIFY],
    "attention": [fuse_attention, *SIMPLIFY],
    "merge": [merge_projections],
}


def durable_half(
    source: Source,
    precision: str,
    profiles: Sequence[Mapping[str, Any]] | None,
    optimization_level: int,
) -> Durable:
    complete = complete_profiles(profiles, declared_inputs(flat_model(source)))
    return Durable(source.model, source.weights, Settings(precision, complete, optimization_level))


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
    weights, schedules = schedules_for(model, durable.settings.precision, target, narrows)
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
    return replace(durable, weights=weights), program


def optimized_model(durable: Durable, dump: Dump = no_dump) -> Staged:
    sizes = dimensions(durable.settings.profiles)
    graph = import_graph(flat_model(Source(durable.model, {})), durable.weights, sizes)
    model = cut_into_stages(graph, [s for name, s in graph.symbols.items() if name in sizes])
    skipped = durable.settings.skipped_rewrites
    for number, stage in enumerate(model.stages):
        prefix = f"stage{number}-" if model.script else ""
        dump(f"{prefix}import", stage)
        for name, rules in PASSES.items():
            apply_rules(stage, [rule for rule in rules if rule.name not in skipped])
            dump(prefix + name, stage)
    return model


def schedules_for(
    model: Staged, precision: str, target: Target, narrows: bool
) -> tuple[Mapping[str, Array], list[Schedule]]:
    """The weights as they are stored, and a schedule for each stage."""
    choose = choose_half_precision if precision == "fp16" else lambda stage: HalfPrecision()
    halves = {stage: choose(stage) for stage in model.stages}
    narrow = set[str]().union(*(half.weights for half in halves.values()))
    for stage, half in halves.items():
        narrow -= {x.op.name for x in stage if isinstance(x.op, Weight)} - half.weights
    weights = {
        name: weight.astype(F16, copy=False) if narrows and name in narrow else weight
        for name, weight in model.whole.weights.items()
    }
    if precision == "fp16" and target.device == "cpu":
        log.warning("on a CPU, fp16 narrows the stored weights, and all arithmetic is in fp32")
        halves = dict.fromkeys(halves, HalfPrecision())
    schedules: list[Schedule] = []
    for stage, half in halves.items():
        stage.weights = weights
        schedules.append(lower(stage, half.stored, half.products, *schedules[-1:]))
    return weights, schedules


def backend(device: str) -> ModuleType:
    """The package that has `find_target` and `compile_schedules` for a kind of device."""
    return importlib.import_module(f"tempra.backends.{device}")


def _gpu_bench(ordinal: int) -> Bench:
    from tempra.runtime.cuda.bench import GpuBench

    return GpuBench(ordinal)
