"""The way from a model to a program, from top to bottom."""

from __future__ import annotations

import functools
import itertools
import logging
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from typing import Any

from tempra.backends import backend_for
from tempra.backends.interface import Dump, Progress, Request, no_dump
from tempra.builder.assembly import assemble
from tempra.builder.inputs import InputShapes, with_inputs_settled
from tempra.builder.plugin_finishing import with_expansions, with_plugins_finished
from tempra.builder.profiles import complete_profiles, dimensions
from tempra.builder.state import checked_pairs, state_pairs
from tempra.errors import InputError, choose_from
from tempra.importer.model import declared_inputs, import_graph
from tempra.importer.source import ModelSource, flat_model
from tempra.lowering import fusion
from tempra.lowering.caches import find_caches
from tempra.lowering.kernel_graph import KernelGraph, SharedBuffers
from tempra.passes.attention import fuse_attention
from tempra.passes.merge import merge_projections
from tempra.passes.rewrite import apply_rules
from tempra.passes.simplify import SIMPLIFY
from tempra.passes.staging import Staged, cut_into_stages
from tempra.precision.interface import Hardware, Passes, Run
from tempra.precision.plan import StagePrecisions, plan_precisions
from tempra.precision.rewrites import QUANTIZING_PASSES
from tempra.program.engine_file import Durable
from tempra.program.records import CAPACITY, Program, Target
from tempra.program.settings import BuildSettings
from tempra.runtime.devices import Device
from tempra.scheduling import passes as scheduling

log = logging.getLogger("tempra")

PASSES = {
    "simplify": [*SIMPLIFY],
    "attention": [fuse_attention, *SIMPLIFY],
    "merge": [merge_projections],
    **QUANTIZING_PASSES,  # `plan_precisions` runs these, once it has inserted Q/DQ.
}


def durable_half(
    source: ModelSource,
    precision: str,
    profiles: Sequence[Mapping[str, Any]] | None,
    optimization_level: int,
    skipped_rewrites: Sequence[str] = (),
    input_shapes: InputShapes | None = None,
    state: Mapping[str, str] | None = None,
) -> Durable:
    source = with_inputs_settled(source, profiles, input_shapes)
    model = source.parsed or flat_model(source)
    complete = complete_profiles(profiles, declared_inputs(model))
    skipped = _rewrites_named(skipped_rewrites or ())
    named = {} if state is None else checked_pairs(model, state)
    settings = BuildSettings(precision, complete, optimization_level, skipped, state=named)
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
    buffers = SharedBuffers()
    durable, stages = kernel_graphs(model, durable, target, buffers, narrows, dump)
    symbols = (model.whole.symbols | {CAPACITY.name: CAPACITY}).items()
    optima = [
        {s: profile[name][1] if name in profile else s.typical for name, s in symbols}
        for profile in durable.settings.profiles
    ]
    bench = None if ordinal is None else Device(target.device, ordinal).driver.bench()
    level = durable.settings.optimization_level
    request = Request(target, optima, level, timings, progress, bench, dump)
    code = backend_for(target.device).compile(stages, request)
    program = assemble(model, stages, buffers.literals, code, durable.settings, target)
    return durable, with_plugins_finished(program, request, ordinal)


def optimized_model(durable: Durable, dump: Dump = no_dump) -> Staged:
    sizes = dimensions(durable.settings.profiles)
    graph = import_graph(flat_model(ModelSource(durable.model, {})), durable.weights, sizes)
    model = cut_into_stages(graph, [s for name, s in graph.symbols.items() if name in sizes])
    passes = {name: rules for name, rules in PASSES.items() if name not in QUANTIZING_PASSES}
    _rewrite(model, {"import": [], **passes}, durable.settings, dump)
    return model


def kernel_graphs(
    model: Staged,
    durable: Durable,
    target: Target,
    buffers: SharedBuffers,
    narrows: bool,
    dump: Dump = no_dump,
) -> tuple[Durable, Sequence[KernelGraph]]:
    """The durable half with each layer's precision and weights, and each stage's kernels."""
    durable, stages = _planned(model, durable, target, narrows, dump)
    templates, skipped = (
        backend_for(target.device).templates(target),
        durable.settings.skipped_rewrites,
    )

    turns = itertools.count()

    def report(name: str, graphs: Sequence[KernelGraph]) -> None:
        if dump is not no_dump:
            text = "".join(f"stage {number}\n{graph}" for number, graph in enumerate(graphs))
            dump(f"kernels-{next(turns):02}-{name}.txt", text)

    pairs = state_pairs(model.whole, durable.settings.state)
    caches = [] if model.script or "cache_in_place" in skipped else find_caches(model.whole, pairs)
    lowered = [
        fusion.lower(x.graph, x.stored, x.products, templates.constraints, buffers, skipped, caches)
        for x in stages
    ]
    report("lower", lowered)
    return durable, scheduling.schedule(lowered, templates, buffers, skipped, report)


def _planned(
    model: Staged, durable: Durable, target: Target, narrows: bool, dump: Dump = no_dump
) -> tuple[Durable, list[StagePrecisions]]:
    rewrite = functools.partial(_rewrite, model, settings=durable.settings, dump=dump)
    hardware = Hardware(backend_for(target.device), target)
    return plan_precisions(model, durable, hardware, rewrite, narrows=narrows)


class Trials:
    """The `TrialBuilder` that calibration and the accuracy budget build their variants with."""

    def __init__(
        self, target: Target, runs_here: bool, compiled: Callable[[Durable], Run], report: Progress
    ) -> None:
        self.hardware, self.runs_here = Hardware(backend_for(target.device), target), runs_here
        self.optimized, self.compiled, self.report = optimized_model, compiled, report

    def planned(self, durable: Durable) -> Durable:
        return _planned(optimized_model(durable), durable, self.hardware.target, narrows=True)[0]


def rewrite_names() -> list[str]:
    """All that `skip_rewrites` can leave out, in the order in which they first run."""
    rules = dict.fromkeys(rule.name for rules in PASSES.values() for rule in rules)
    return [*rules, *fusion.OPTIONAL, *scheduling.OPTIONAL]


def _rewrites_named(names: Sequence[str]) -> tuple[str, ...]:
    known = rewrite_names()
    is_one = isinstance(names, str) or not isinstance(names, Iterable)
    given = (str(names),) if is_one else tuple(map(str, names))
    for name in given:
        if name not in known:
            raise InputError(f"there is no rewrite {name!r}", hint=choose_from(name, known))
    return given


def _rewrite(model: Staged, passes: Passes, settings: BuildSettings, dump: Dump) -> None:
    for number, stage in enumerate(model.stages):
        for name, rules in passes.items():
            if rules:
                apply_rules(stage, [r for r in rules if r.name not in settings.skipped_rewrites])
            dump(f"stage{number}-{name}" if model.script else name, stage)
