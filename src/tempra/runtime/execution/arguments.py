"""The table of every value that a stage's launches take, and its contents at given sizes.

Launches point into the table, so a new shape costs one call of a compiled function and one copy,
and no work for each argument.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tempra.errors import ShapeError
from tempra.program.records import (
    ALIGNMENT,
    Launch,
    Placement,
    Port,
    Program,
    Step,
    TensorMap,
    buffers_of,
)
from tempra.runtime.execution.formulas import FormulaCompiler, Operand, tuple_of
from tempra.runtime.execution.shapes import MOST_BYTES, Sizes, listed_sizes
from tempra.symbolic.buffer import Buffer
from tempra.symbolic.dims import Dim
from tempra.symbolic.dtypes import Array
from tempra.symbolic.types import Guard

WHOLE = slice(None)


@dataclass(slots=True)
class StageLayout:
    """Everything about a stage that follows from its sizes."""

    table: ArgumentTable
    sizes: Sizes
    arena_bytes: int
    workspace_bytes: int  # for each CPU thread
    output_shapes: tuple[tuple[int, ...], ...]
    port_bytes: tuple[int, ...]
    launches: tuple[int, ...]  # those that run, by their places in `table.launches`
    values: bytes  # the cells that depend on sizes, with each activation as an offset

    @property
    def output_bytes(self) -> int:
        return sum(self.port_bytes[len(self.port_bytes) - len(self.output_shapes) :])

    def inner_bytes(self, threads: int) -> int:
        """The memory of the activations, and of the threads' scratch space."""
        return self.arena_bytes + threads * self.workspace_bytes

    @property
    def offsets(self) -> dict[Buffer, int]:
        """Where each activation lies in the arena."""
        table, values = self.table, memoryview(self.values).cast("q")
        return {x: values[table.cell_of[x] - table.first_value] for x in table.activations}

    def launches_in(self, part: slice) -> tuple[int, ...]:
        """Those of a part of the stage's steps."""
        if part == WHOLE:
            return self.launches
        steps = range(len(self.table.steps))[part]
        return tuple(number for number in self.launches if self.table.step_of[number] in steps)

    def without(self, outputs: Collection[int]) -> StageLayout:
        """Less the last launches, which only these outputs need. An unused output is then empty."""
        table, launches, first = self.table, [*self.launches], -len(self.output_shapes)
        unwanted = {table.ports[first + number] for number in outputs}
        wanted = {*table.ports[first:]} - unwanted
        while launches and wanted.isdisjoint(table.steps[table.step_of[launches[-1]]].buffers):
            launches.pop()
        unused = unwanted.difference(buffers_of(table.steps[table.step_of[n]] for n in launches))
        shapes = zip(table.ports[first:], self.output_shapes, strict=True)
        sizes = zip(table.ports, self.port_bytes, strict=True)
        return replace(
            self,
            launches=tuple(launches),
            output_shapes=tuple((0,) if x in unused else shape for x, shape in shapes),
            port_bytes=tuple(0 if x in unused else size for x, size in sizes),
        )

    def fill(self, cells: Array, arena: int) -> None:
        """Write the sizes, and the addresses in an arena, to a table's cells."""
        first = self.table.first_value
        cells[first:] = np.frombuffer(self.values, np.int64)
        cells[first : first + self.table.offset_count] += arena


class ArgumentTable:
    """Gives each buffer and each size that some steps use the number of a 64-bit cell.

    The ports come first, then the buffers that never move, the constant sizes, the activations and
    the other sizes. Activations or sizes that are always equal share a cell. The table never
    changes, so contexts share it.
    """

    def __init__(
        self,
        steps: Sequence[Step],
        *,
        inputs: Sequence[Port] = (),
        outputs: Sequence[Port] = (),
        placements: Sequence[Placement] = (),
        guards: Sequence[Guard] = (),
        stage: int = 0,
    ) -> None:
        self.steps, self.stage = steps, stage
        self.launches = [launch for step in steps for launch in step.launches]
        self.step_of = [number for number, step in enumerate(steps) for _ in step.launches]
        self.ports = [port.buffer for port in (*inputs, *outputs)]
        self.activations = [placement.buffer for placement in placements]
        moving = {*self.ports, *self.activations}
        self.fixed = [buffer for buffer in buffers_of(steps) if buffer not in moving]

        code = FormulaCompiler()
        sizes = {dim: code.value(dim) for launch in self.launches for dim in _sizes_in(launch)}
        offsets, arena = _stacked(code, placements)
        self._constants = [*dict.fromkeys(x for x in sizes.values() if _is_constant(x))]
        variables = [*dict.fromkeys(x for x in sizes.values() if not _is_constant(x))]
        distinct_offsets = [*dict.fromkeys(offsets)]
        self._first_constant = len(self.ports) + len(self.fixed)
        self.first_value = self._first_constant + len(self._constants)
        self.offset_count = len(distinct_offsets)
        offset_cells = _numbered(distinct_offsets, self.first_value)
        size_cells = _numbered(self._constants, self._first_constant)
        size_cells |= _numbered(variables, self.first_value + self.offset_count)
        self.cell_of: dict[Buffer | Dim, int] = {
            **{buffer: number for number, buffer in enumerate(self.ports + self.fixed)},
            **{x: offset_cells[at] for x, at in zip(self.activations, offsets, strict=True)},
            **{dim: size_cells[operand] for dim, operand in sizes.items()},
        }
        values = distinct_offsets + variables
        self._pack = struct.Struct(f"{len(values)}q").pack

        conditions: dict[Operand, int] = {}
        workspaces: dict[Operand, int] = {}

        def condition(template: str, dim: Dim) -> int:
            return conditions.setdefault(code.apply(template, code.value(dim)), len(conditions))

        choices = [
            _Choice(
                step,
                condition("{} != 0", launch.when),
                condition("{} > 0", launch.blocks),
                workspaces.setdefault(sizes[launch.workspace], len(workspaces)),
            )
            for step, launch in zip(self.step_of, self.launches, strict=True)
        ]
        self._chosen = functools.lru_cache(256)(functools.partial(_chosen, choices))
        results = [
            tuple_of(code.value(guard.holds) for guard in guards),
            arena,
            tuple_of(code.let(tuple_of(map(code.value, port.shape))) for port in outputs),
            tuple_of(_bytes(code, buffer) for buffer in self.ports),
            tuple_of(conditions),
            tuple_of(workspaces),
            tuple_of(values),
        ]
        self._evaluate = code.function(tuple_of(results))

    def cells(self, address_of: Callable[[Buffer], int]) -> Array:
        """A new table, with the addresses and the sizes that never change."""
        cells = np.zeros(max(self.cell_of.values(), default=-1) + 1, np.int64)
        cells[len(self.ports) : self._first_constant] = [*map(address_of, self.fixed)]
        cells[self._first_constant : self.first_value] = self._constants
        return cells

    def layout(self, sizes: Sizes, explain: Callable[[], None] = lambda: None) -> StageLayout:
        """If a guard fails or something is too large, `explain` can raise a more exact error."""
        results = self._evaluate(sizes.symbols)
        guards, arena, shapes, port_bytes, conditions, workspaces, values = results
        if not all(guards) or max(port_bytes, default=0) > MOST_BYTES or arena > MOST_BYTES:
            explain()
            raise ShapeError(f"the activations are too large with {listed_sizes(sizes)}")
        try:
            packed = self._pack(*values)
        except struct.error as error:
            raise ShapeError(f"a size is too large with {listed_sizes(sizes)}") from error
        launches, needed = self._chosen(conditions)
        workspace = max(map(workspaces.__getitem__, needed), default=0)
        return StageLayout(self, sizes, arena, workspace, shapes, port_bytes, launches, packed)


def tables_of(program: Program) -> list[ArgumentTable]:
    return [
        ArgumentTable(
            stage.steps,
            inputs=stage.inputs,
            outputs=stage.outputs,
            placements=stage.placements,
            guards=stage.guards,
            stage=number,
        )
        for number, stage in enumerate(program.stages)
    ]


def _stacked(
    code: FormulaCompiler, placements: Sequence[Placement]
) -> tuple[list[Operand], Operand]:
    """What `shapes.arrange` computes, as code."""
    offsets: list[Operand] = []
    ends: list[Operand] = []
    for placement in placements:
        offsets.append(code.largest(ends[number] for number in placement.above))
        size = code.apply(f"{{}} + {ALIGNMENT - 1} & {-ALIGNMENT}", _bytes(code, placement.buffer))
        ends.append(code.apply("{} + {}", offsets[-1], size))
    return offsets, code.largest(ends)


def _bytes(code: FormulaCompiler, buffer: Buffer) -> Operand:
    return code.apply("{} * {}", code.value(buffer.size), buffer.dtype.itemsize)


def _sizes_in(launch: Launch) -> Iterator[Dim]:
    yield from (launch.blocks, launch.workspace, *launch.layers)
    for argument in launch.arguments:
        if isinstance(argument, TensorMap):
            yield from (argument.offset, *argument.shape, *argument.strides)
        elif not isinstance(argument, Buffer):
            yield argument


def _is_constant(size: Operand) -> bool:
    """One that no cell can hold is left to the run, which explains why it is too large."""
    return isinstance(size, int) and size.bit_length() < 64


def _numbered(operands: Sequence[Operand], first: int) -> dict[Operand, int]:
    return {operand: number for number, operand in enumerate(operands, first)}


class _Choice(NamedTuple):
    """A launch's step, and its places among the table's conditions and sizes of workspace."""

    step: int
    applies: int
    has_blocks: int
    workspace: int


def _chosen(
    choices: Sequence[_Choice], conditions: Sequence[int]
) -> tuple[tuple[int, ...], Collection[int]]:
    """Of each step the first launch that applies, unless it has no blocks; and their workspaces."""
    chosen, decided = [], -1
    for number, (step, applies, has_blocks, _) in enumerate(choices):
        if step != decided and conditions[applies]:
            decided = step
            if conditions[has_blocks]:
                chosen.append(number)
    return tuple(chosen), {choices[number].workspace for number in chosen}
