"""Make a program's plugins ready for its device, and leave only what can be stored of them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from tempra.backends.interface import Request
from tempra.builder.plugin_tactics import fastest_tactic
from tempra.errors import located
from tempra.importer.model import import_graph
from tempra.importer.plugins.classes import ClassDraft
from tempra.importer.plugins.lookup import creator_of
from tempra.importer.plugins.nodes import FunctionDraft, KernelDraft
from tempra.importer.source import ModelSource, flat_model, serialized
from tempra.importer.walk import is_plugin
from tempra.plugins.classes import DynamicDescs
from tempra.plugins.failures import PluginError, blaming, made, tell
from tempra.plugins.functions import Fused
from tempra.plugins.tensors import dim_of
from tempra.program.control import Action, Block, Run, symbols_in
from tempra.program.plugin_call import PluginCall, Recipe, plugin_calls
from tempra.program.records import Port, Program, Stage
from tempra.runtime.devices import CPU, Device
from tempra.symbolic.buffer import Buffer, Role
from tempra.symbolic.dims import Dim


def with_expansions(source: ModelSource, sizes: Mapping[str, Dim]) -> bytes:
    """The model, with what each fused plugin does stored on its node."""
    model = source.parsed or flat_model(source)
    nodes = (x for x in model.graph.all_nodes() if is_plugin(x, model.opset_imports))
    if not any(isinstance(creator_of(node), Fused) for node in nodes):
        return source.model
    import_graph(model, source.weights, sizes)
    return serialized(model)


def with_plugins_finished(program: Program, request: Request, ordinal: int | None) -> Program:
    """`ordinal` is the device to time tactics on, if there is one."""
    if program.script is None or not any(plugin_calls(program.script)):
        return program
    finisher = _Finisher(program, request, ordinal)
    script = finisher.block(program.script)
    return replace(finisher.program, script=script)


@dataclass
class _Finisher:
    program: Program  # which gains a stage for each plugin of kernels
    request: Request
    ordinal: int | None

    def block(self, block: Block[int]) -> Block[int]:
        return replace(block, actions=tuple(map(self._action, block.actions)))

    def _action(self, action: Action[int]) -> Action[int]:
        if not isinstance(action, PluginCall):
            parts = ((field.name, getattr(action, field.name)) for field in fields(action))
            blocks: Any = {name: self.block(x) for name, x in parts if isinstance(x, Block)}
            return replace(action, **blocks)
        with located(action.node):
            match draft := action.plugin:
                case KernelDraft():
                    return Run("", action.inputs, action.outputs, self._stage(action, draft))
                case FunctionDraft():
                    recipe = replace(draft.recipe, device=self._place(draft.devices))
                case _:
                    recipe = self._configured(draft)
        return replace(action, plugin=recipe)

    def _place(self, devices: Sequence[str]) -> str:
        """An engine on a GPU can take tensors to the host and back."""
        if self.request.target.device in devices:
            return self.request.target.device
        if "cpu" not in devices:
            raise PluginError(
                "its plugin works only on a GPU",
                hint='build with device="cuda", or add "cpu" to its `devices` if it works there',
            )
        return "cpu"

    def _configured(self, draft: ClassDraft) -> Recipe:
        place, instance = self._place(draft.devices), draft.instance
        inputs, outputs = _placed(draft.inputs, place), _placed(draft.outputs, place)
        tell(instance.build, "configure_plugin", inputs, outputs)
        is_limited = all(-1 not in x.max for x in inputs + outputs)
        workspace = instance.workspace_size(inputs, outputs) if is_limited else None
        gpu = None if self.ordinal is None else Device("cuda", self.ordinal)
        timer = CPU if place == "cpu" else gpu
        tactic = fastest_tactic(draft, inputs, outputs, timer, self.request)
        with blaming("reading the plugin's fields"):
            saved = tuple(x.stored() for x in made(instance.runtime, "get_fields_to_serialize"))
        return replace(draft.recipe, fields=saved, device=place, tactic=tactic, workspace=workspace)

    def _stage(self, call: PluginCall[int], draft: KernelDraft) -> int:
        from tempra.backends.cuda.plugin_kernels import compile_launches

        self._place(["cuda"])
        ports, program, count = {}, self.program, len(call.inputs)
        for n, spec in enumerate(draft.tensors):
            role = Role.INPUT if n < count else Role.OUTPUT
            buffer = Buffer(role, f"{call.node}#{n}", spec.dtype, dim_of(spec.size))
            ports[spec] = Port(buffer, tuple(map(dim_of, spec.shape)))
        binaries = list(program.code.binaries)
        steps, guards = compile_launches(call.node, draft.launches, ports, program.target, binaries)
        ends = tuple(ports.values())
        names = tuple(sorted(symbol.name for symbol in symbols_in(ends, steps)))
        stage = Stage(ends[:count], ends[count:], names, guards, steps, (), ())
        code = replace(program.code, binaries=tuple(binaries), stages=(*program.code.stages, steps))
        self.program = replace(program, code=code, stages=(*program.stages, stage))
        return len(program.stages)


def _placed(descs: DynamicDescs, device: str) -> DynamicDescs:
    return [replace(x, desc=replace(x.desc, device=device)) for x in descs]
