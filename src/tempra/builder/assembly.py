"""Put a model's compiled stages together as a program."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tempra.builder.state import state_pairs
from tempra.graph.graph import Graph
from tempra.graph.value import Value
from tempra.lowering.accounts import tensor_locations
from tempra.lowering.fusion import interface_buffer
from tempra.lowering.kernel_graph import KernelGraph
from tempra.passes.staging import Staged
from tempra.program.control import symbols_in
from tempra.program.records import Code, Port, Program, Stage, Step, Target, buffers_of
from tempra.program.settings import BuildSettings
from tempra.scheduling.memory import place_activations
from tempra.symbolic.buffer import Role
from tempra.symbolic.dtypes import Array
from tempra.symbolic.types import Guard


def assemble(
    model: Staged,
    stages: Sequence[KernelGraph],
    literals: Mapping[str, Array],
    code: Code,
    settings: BuildSettings,
    target: Target,
) -> Program:
    whole, code = model.whole, replace(code, stages=tuple(map(_all_named, code.stages)))
    caches = tuple(cache for kernels in stages for cache in kernels.caches)
    own_layouts = {(x.buffer.role, x.buffer.name): x for c in caches for x in (c.past, c.present)}

    def ports(role: Role, values: Mapping[str, Value]) -> tuple[Port, ...]:
        return tuple(
            own_layouts.get((role, name)) or Port(interface_buffer(role, name, x), x.shape)
            for name, x in values.items()
        )

    def stage(
        graph: Graph, kernels: KernelGraph, steps: tuple[Step, ...], limits: tuple[Guard, ...]
    ) -> Stage:
        inputs, outputs = ports(Role.INPUT, graph.inputs), ports(Role.OUTPUT, graph.outputs)
        symbols = symbols_in(inputs, outputs, (steps, limits) if model.script else ())
        guards = (*(() if model.script else graph.guards), *limits)  # a script checks its own
        names = tuple(sorted(symbol.name for symbol in symbols))
        used = set(buffers_of(steps))
        views = tuple(x for x in tensor_locations(kernels.tensors) if x.buffer in used)
        return Stage(inputs, outputs, names, guards, steps, place_activations(steps), views)

    return Program(
        target=target,
        inputs=ports(Role.INPUT, whole.inputs),
        outputs=ports(Role.OUTPUT, whole.outputs),
        profiles=tuple(
            {name: span for name, span in profile.items() if name in whole.symbols}
            for profile in settings.profiles
        ),
        literals=literals,
        code=code,
        stages=tuple(map(stage, model.stages, stages, code.stages, code.guards)),
        script=model.script,
        pinned=tuple(sorted(whole.pinned)),
        state=state_pairs(whole, settings.state),
        caches=caches,
    )


def _all_named(steps: tuple[Step, ...]) -> tuple[Step, ...]:
    """A bare copy, such as a padded one, is work for the node of the step that it comes before."""
    named: list[Step] = []
    for step in reversed(steps):
        named.append(step if step.nodes or not named else replace(step, nodes=named[-1].nodes[:1]))
    return tuple(reversed(named))
