"""The way from a model to a program, from top to bottom."""

from __future__ import annotations

import importlib
import logging
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import replace
from types import ModuleType
from typing import Any

from tempra.backends.request import Bench, Progress, Request
from tempra.builder.profiles import complete_profiles, dimensions
from tempra.graph import dims
from tempra.graph.buffer import Role
from tempra.graph.dtypes import F16
from tempra.graph.graph import Graph
from tempra.graph.value import Value
from tempra.importer.model import declared_inputs, import_graph
from tempra.importer.source import Source, flat_model
from tempra.lowering.fusion import interface_buffer, lower
from tempra.lowering.memory import place_activations
from tempra.lowering.schedule import Schedule
from tempra.passes.attention import fuse_attention
from tempra.passes.merge import merge_projections
from tempra.passes.precision import HalfPrecision, choose_half_precision
from tempra.passes.rewrite import apply_rules
from tempra.passes.simplify import SIMPLIFY
from tempra.plan.engine_file import Durable
from tempra.plan.program import Code, Port, Program, Target
from tempra.plan.settings import Settings

log = logging.getLogger("tempra")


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
) -> tuple[Durable, Program]:
    """A program for a target, and the durable half with the weights as that program reads them.

    A first build and a rebuild both come this way, but only the first narrows weights: programs
    for several targets share one copy. `ordinal` is the device to time kernels on, if there is one.
    """
    progress = progress or (lambda phase, done, total: None)
    progress("importing", 0, 1)
    graph = optimized_graph(durable)
    progress("importing", 1, 1)
    schedule = schedule_for(graph, durable.settings.precision, target, narrows)
    optima = [
        {symbol: profile[symbol.name][1] for symbol in _symbols(graph)}
        for profile in durable.settings.profiles
    ]
    bench = _gpu_bench(ordinal) if target.device == "cuda" and ordinal is not None else None
    request = Request(target, optima, durable.settings.optimization_level, timings, progress, bench)
    code = backend(target.device).compile_schedule(schedule, request)
    return replace(durable, weights=graph.weights), assemble(
        graph, schedule, code, durable.settings, target
    )


def optimized_graph(durable: Durable) -> Graph:
    model = flat_model(Source(durable.model, {}))
    sizes = dimensions(durable.settings.profiles)
    shapes = {
        name: tuple(sizes[dim] if isinstance(dim, str) else dim for dim in declared.shape)
        for name, declared in declared_inputs(model).items()
    }
    graph = import_graph(model, durable.weights, shapes)
    apply_rules(graph, SIMPLIFY)
    apply_rules(graph, [fuse_attention, *SIMPLIFY])
    apply_rules(graph, [merge_projections])
    return graph


def schedule_for(graph: Graph, precision: str, target: Target, narrows: bool) -> Schedule:
    half = choose_half_precision(graph) if precision == "fp16" else HalfPrecision()
    graph.weights = {
        name: weight.astype(F16, copy=False) if narrows and name in half.weights else weight
        for name, weight in graph.weights.items()
    }
    if precision == "fp16" and target.device == "cpu":
        log.warning("on a CPU, fp16 narrows the stored weights, and all arithmetic is in fp32")
        return lower(graph)
    return lower(graph, half.stored, half.products)


def assemble(
    graph: Graph, schedule: Schedule, code: Code, settings: Settings, target: Target
) -> Program:
    def ports(role: Role, values: Mapping[str, Value]) -> tuple[Port, ...]:
        return tuple(Port(interface_buffer(role, name, x), x.shape) for name, x in values.items())

    symbols = _symbols(graph)
    return Program(
        target=target,
        inputs=ports(Role.INPUT, graph.inputs),
        outputs=ports(Role.OUTPUT, graph.outputs),
        profiles=tuple({s.name: profile[s.name] for s in symbols} for profile in settings.profiles),
        guards=(*graph.guards.values(), *code.guards),
        literals=schedule.literals,
        code=code,
        placements=place_activations(code.steps),
    )


def backend(device: str) -> ModuleType:
    """The package that has `find_target` and `compile_schedule` for a kind of device."""
    return importlib.import_module(f"tempra.backends.{device}")


def _gpu_bench(ordinal: int) -> Bench:
    from tempra.runtime.cuda.bench import GpuBench

    return GpuBench(ordinal)


def _symbols(graph: Graph) -> tuple[dims.Symbol, ...]:
    found = (dims.as_atom(dim) for value in graph.inputs.values() for dim in value.shape)
    return tuple(dict.fromkeys(atom for atom in found if isinstance(atom, dims.Symbol)))
