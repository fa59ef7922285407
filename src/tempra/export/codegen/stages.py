"""A stage as a function that makes its plan: guards, shapes, memory offsets and launches."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from tempra.export.codegen.function import CFunction, Numbering, applied
from tempra.export.codegen.syntax import CFile, array, spelled, string, type_code
from tempra.program.records import (
    STATUS,
    EntryPoint,
    Launch,
    Placement,
    Port,
    Stage,
    Step,
    TensorMap,
    buffers_of,
)
from tempra.symbolic.buffer import Buffer
from tempra.symbolic.dims import Dim


@dataclass(frozen=True)
class ProgramNumbers:
    """What all the functions of one program refer to by number."""

    symbols: Numbering[str]
    kernels: Numbering[EntryPoint]
    buffers: Numbering[Buffer]  # those of a fixed size, which the runtime allocates


def has_fixed_rank(port: Port) -> bool:
    """An output whose rank depends on a branch has the one dimension "..."."""
    return [*map(str, port.shape)] != ["..."]


def port_fields(port: Port) -> dict[str, Any]:
    return {
        "name": string(port.buffer.name),
        "type": type_code(port.buffer.dtype),
        "rank": len(port.shape) if has_fixed_rank(port) else -1,
        "shape": array("int64_t", (dim if isinstance(dim, int) else -1 for dim in port.shape)),
        "shape_text": string(str(list(port.shape))),
    }


def write_stage(file: CFile, name: str, stage: Stage, numbers: ProgramNumbers) -> dict[str, Any]:
    """Define `NAME_guards` and `NAME_plan`, and give the fields of the `TempraStage`."""
    guards = CFunction(f"{name}_guards", numbers.symbols)
    guards.check(stage.guards)
    file.add(str(guards))

    ports = [port.buffer for port in stage.ports]
    activations = [placement.buffer for placement in stage.placements]
    own = {*ports, STATUS, *activations}
    fixed = [buffer for buffer in buffers_of(stage.steps) if buffer not in own]
    planner = _Planner(name, numbers, [*ports, STATUS, *fixed, *activations])
    f = planner.function
    f.line(f"TRY({guards.name}(context));")
    for number, dim in enumerate(dim for port in stage.outputs for dim in port.shape):
        f.line(f"plan->shapes[{number}] = {f.word(dim)};")
    planner.place(stage.placements)
    for step in stage.steps:
        planner.add(step)

    # Each launch refers to this table, even one that has no arguments.
    file.table("int32_t", f"{name}_picks", planner.picks or [0] * bool(stage.steps))
    file.add(str(f))
    return {
        "input_count": len(stage.inputs),
        "output_count": len(stage.outputs),
        "symbol_count": len(stage.symbols),
        "buffer_count": len(fixed),
        "cell_count": len(planner.cells),
        "step_count": len(stage.steps),
        "outputs": file.table("TempraPort", f"{name}_outputs", map(port_fields, stage.outputs)),
        "symbols": array("int32_t", (numbers.symbols[symbol] for symbol in stage.symbols)),
        "buffers": file.table("int32_t", f"{name}_buffers", (numbers.buffers[x] for x in fixed)),
        "maps": file.table("TempraTensorMap", f"{name}_maps", planner.maps),
        "plan": f.name,
    }


class _Planner:
    """Writes a stage's plan function. A cell is one argument's value, and a pick its number."""

    def __init__(self, name: str, numbers: ProgramNumbers, buffers: Sequence[Buffer]) -> None:
        self._name, self._kernels = name, numbers.kernels
        self.function = CFunction(f"{name}_plan", numbers.symbols, "TempraPlan *plan")
        self.cells: Numbering[Buffer | Dim] = Numbering(
            {buffer: n for n, buffer in enumerate(buffers)}
        )
        self.picks: list[int] = []
        self.maps: list[dict[str, Any]] = []

    def place(self, placements: Sequence[Placement]) -> None:
        """Each activation starts where the highest of those that it lies above ends."""
        f, starts, ends = self.function, [], list[str]()
        for placement in placements:
            starts.append(self._highest(ends[number] for number in placement.above))
            ends.append(f.variable(applied("end_of", starts[-1], f.size(placement.buffer.bytes))))
        covered = {number for placement in placements for number in placement.above}
        size = self._highest(end for number, end in enumerate(ends) if number not in covered)
        f.line("int64_t arena;")
        f.call("reserve_arena", "plan", size, "&arena")
        for placement, start in zip(placements, starts, strict=True):
            f.line(f"plan->cells[{self.cells[placement.buffer]}] = arena + (int64_t){start};")

    def _highest(self, ends: Iterable[str]) -> str:
        highest, *others = list(ends) or ["0"]
        for end in others:
            highest = self.function.variable(applied("max", highest, end))
        return highest

    def add(self, step: Step) -> None:
        """The first launch that applies does the step, and the last applies at every shape."""
        f, picked = self.function, [(launch, self._pick(launch)) for launch in step.launches]
        with ExitStack() as otherwise:
            for launch, picks in picked[:-1]:
                with f.block(f"if ({f.size(launch.when)})"):
                    self._launch(launch, picks)
                otherwise.enter_context(f.block("else"))
            self._launch(*picked[-1])

    def _launch(self, launch: Launch, picks: Sequence[int]) -> None:
        f = self.function
        blocks = [f.word(dim) for dim in (launch.blocks, *launch.layers)]
        start = f"{self._name}_picks + {len(self.picks)}"
        fields = self._kernels[launch.function], len(picks), start, blocks, f.word(launch.workspace)
        f.line(f"tempra_add_launch(plan, (TempraLaunch){spelled(fields)});")
        self.picks += picks

    def _pick(self, launch: Launch) -> list[int]:
        """Triton expects a tensor map's shape and strides after it, and null pointers last."""
        picks = []
        for argument in (*launch.arguments, *[0] * launch.function.scratch_pointers):
            if isinstance(argument, TensorMap):
                picks += [~len(self.maps), *map(self._cell, (*argument.shape, *argument.strides))]
                self.maps.append(self._map(argument))
            else:
                picks.append(self._cell(argument))
        return picks

    def _map(self, tensor: TensorMap) -> dict[str, Any]:
        return {
            "base": self._cell(tensor.buffer),
            "offset": self._cell(tensor.offset),
            "item_bytes": tensor.buffer.dtype.itemsize,
            "rank": len(tensor.shape),
            "swizzle": tensor.swizzle,
            "box": tensor.box,
        }

    def _cell(self, argument: Buffer | Dim) -> int:
        if not isinstance(argument, Buffer) and argument not in self.cells:
            value = self.function.word(argument)
            self.function.line(f"plan->cells[{self.cells[argument]}] = {value};")
        return self.cells[argument]
