"""Where a program keeps its buffers of fixed size, and the stages that prepare its weights."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from tempra.program.records import STATUS, Program, Stage, Step, buffers_of
from tempra.runtime.execution.shapes import Sizes
from tempra.runtime.execution.streaming import side_by_side, size_of
from tempra.symbolic.buffer import Buffer, Role

# Preparing stages are cut at this many bytes of buffers that no run needs. A large model is then
# never on the device twice, once as it is stored and once as it is prepared.
MOST_TEMPORARY_BYTES = 2**28

_STORED = (Role.WEIGHT, Role.LITERAL)


class BufferLayout:
    def __init__(self, program: Program) -> None:
        self._is_on_host, code = program.target.device == "cpu", program.code
        resident = [buffer for buffer in buffers_of(code.steps) if buffer.is_constant]
        everything = buffers_of((*code.steps, *code.prepare))
        persistent = [x for x in everything if x.role is Role.STATE and x != STATUS]
        self._resident, self.resident_bytes = side_by_side(resident)
        self._persistent, self.persistent_bytes = side_by_side(persistent)
        self.preparing = [Stage((), (), (), (), tuple(x), (), ()) for x in self._cut(code.prepare)]
        self._last_stages = {
            buffer: number
            for number, stage in enumerate(self.preparing, len(program.stages))
            for buffer in buffers_of(stage.steps)
        }

    def fields(self, buffer: Buffer, file_offset: Callable[[Buffer], int]) -> dict[str, Any]:
        """The fields of the buffer's `TempraBuffer`."""
        return {
            "storage": f"TEMPRA_{self._storage(buffer).upper()}",
            "last_stage": self._last_stages.get(buffer, -1),
            "bytes": Sizes({}).bytes(buffer),
            "offset": self._persistent.get(buffer) or self._resident.get(buffer, 0),
            "file_offset": file_offset(buffer) if buffer.role in _STORED else -1,
        }

    def _storage(self, buffer: Buffer) -> str:
        if buffer in self._persistent:
            return "persistent"
        if buffer in self._resident:
            return "resident"
        return "mapped" if self._is_on_host and buffer.role in _STORED else "temporary"

    def _cut(self, steps: Iterable[Step]) -> list[list[Step]]:
        """Group the preparing steps into stages of at most `MOST_TEMPORARY_BYTES`."""
        stages: list[list[Step]] = []
        room = 0
        for step in steps:
            needed = sum(size_of(x) for x in step.buffers if self._storage(x) == "temporary")
            if needed > room or not stages:
                stages.append([])
                room = MOST_TEMPORARY_BYTES
            stages[-1].append(step)
            room -= needed
        return stages
