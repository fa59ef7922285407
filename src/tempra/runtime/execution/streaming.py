"""Which weights stay on the device under a budget, and how the others pass through it."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from tempra.program.records import STATUS, Program, Step, buffers_of
from tempra.runtime.execution.shapes import Sizes, aligned
from tempra.symbolic.buffer import Buffer, Role

SMALL_BYTES = 2**16  # Below this, starting a transfer costs more than its bytes do.
MOST_AHEAD_BYTES = 2**24  # The most scratch memory for weights that arrive before they are needed.
SEGMENT_BYTES = 2**23  # A CPU unmaps streamed weights each time that it has read this many bytes.
MOST_IDLE_STEPS = 4  # A weight stays in scratch memory if it is used again within this many steps.
_LOOPS = ("loop", "pointwise", "reduction")  # the kinds of step that read an element at a time


@dataclass(frozen=True)
class Transfer:
    """A copy of a weight to offset `start` of the scratch memory, for steps `first` to `last`."""

    buffer: Buffer
    first: int
    last: int
    start: int = 0
    after: int = -1  # the last step that reads what was in its place before

    @property
    def end(self) -> int:
        return self.start + size_of(self.buffer)

    def overlaps(self, other: Transfer) -> bool:
        return self.start < other.end and other.start < self.end


@dataclass(frozen=True)
class Residency:
    """Where the constants that runs read are kept."""

    program: Program
    budget: int
    resident: tuple[Buffer, ...]
    streamed: tuple[Buffer, ...]  # in order of first use
    transfers: tuple[tuple[Transfer, ...], ...]  # by stage; embedding tables need none

    @staticmethod
    def of(program: Program, budget: int | None) -> Residency:
        steps = program.code.steps
        constants = [buffer for buffer in buffers_of(steps) if buffer.is_constant]
        everything = streamable_bytes(program)
        if budget is None or budget >= everything:
            return Residency(program, everything, tuple(constants), (), ((),) * len(program.stages))
        tables = _embedding_tables(steps)
        streamed = _over_budget(_streamable(program), tables, budget)
        return Residency(
            program,
            budget,
            tuple(buffer for buffer in constants if buffer not in streamed),
            tuple(buffer for buffer in constants if buffer in streamed),
            tuple(_placed(_transfers(stage.steps, streamed - tables)) for stage in program.stages),
        )

    @property
    def scratch_bytes(self) -> int:
        """What the streamed weights take while they pass through."""
        if self.program.target.device == "cuda":
            return max((x.end for stage in self.transfers for x in stage), default=0)
        segments = itertools.chain(*map(self.segments, range(len(self.transfers))))
        return max((sum(map(size_of, weights)) for _, weights in segments), default=0)

    def segments(self, stage: int) -> list[tuple[slice, list[Buffer]]]:
        """A stage's steps in groups that read a few megabytes of streamed weights, with those."""
        moved, steps = {x.buffer for x in self.transfers[stage]}, self.program.stages[stage].steps
        segments, first, weights = [], 0, list[Buffer]()
        for time, step in enumerate(steps):
            new = [b for b in step.buffers if b in moved and b not in weights]
            if new and weights and sum(map(size_of, weights + new)) > SEGMENT_BYTES:
                segments.append((slice(first, time), weights))
                first, weights, new = time, [], [b for b in step.buffers if b in moved]
            weights += new
        return [*segments, (slice(first, None), weights)]


def size_of(constant: Buffer) -> int:
    return aligned(Sizes({}).bytes(constant))


def side_by_side(constants: Sequence[Buffer]) -> tuple[dict[Buffer, int], int]:
    """Where each starts in one block of memory, and the size of that."""
    *starts, size = itertools.accumulate(map(size_of, constants), initial=0)
    return dict(zip(constants, starts, strict=True)), size


def streamable_bytes(program: Program) -> int:
    return sum(map(size_of, _streamable(program)))


def _streamable(program: Program) -> list[Buffer]:
    return [b for b in buffers_of(program.code.steps) if b.role in (Role.WEIGHT, Role.PREPARED)]


def _embedding_tables(steps: Sequence[Step]) -> set[Buffer]:
    """Large weights that are only looked up by index, so that a run reads little of them."""
    lookups = [step for step in steps if step.kind in _LOOPS and STATUS in step.buffers]
    others = set(buffers_of(step for step in steps if step not in lookups))
    own = ([b for b in step.buffers if b.is_constant and b not in others] for step in lookups)
    largest = (max(constants, key=size_of) for constants in own if constants)
    return {table for table in largest if size_of(table) >= SMALL_BYTES}


def _over_budget(weights: Sequence[Buffer], tables: Collection[Buffer], budget: int) -> set[Buffer]:
    """The weights to stream.

    The budget goes first to small weights, and last to embedding tables. Of the others, it keeps
    some at even intervals through the program, so that each transfer overlaps some computing.
    """
    large = [b for b in weights if size_of(b) >= SMALL_BYTES and b not in tables]
    small = [b for b in weights if size_of(b) < SMALL_BYTES]
    share = (budget - sum(map(size_of, small))) / max(sum(map(size_of, large)), 1)
    spread, credit = [], 0.0
    for buffer in large:
        credit += share * size_of(buffer)
        if credit >= size_of(buffer) / 2:
            spread.append(buffer)
            credit -= size_of(buffer)
    streamed = set()
    for buffer in dict.fromkeys([*small, *spread, *large, *weights]):
        if size_of(buffer) <= budget:
            budget -= size_of(buffer)
        else:
            streamed.add(buffer)
    return streamed


def _transfers(steps: Sequence[Step], streamed: Collection[Buffer]) -> list[Transfer]:
    transfers: list[Transfer] = []
    latest: dict[Buffer, int] = {}
    for time, step in enumerate(steps):
        for buffer in (b for b in step.buffers if b in streamed):
            if buffer in latest and time - transfers[latest[buffer]].last <= MOST_IDLE_STEPS:
                transfers[latest[buffer]] = replace(transfers[latest[buffer]], last=time)
            else:
                latest[buffer] = len(transfers)
                transfers.append(Transfer(buffer, time, time))
    return transfers


def _placed(transfers: Sequence[Transfer]) -> tuple[Transfer, ...]:
    """Give each an offset in a ring buffer: after the previous one, and past any still in use."""
    in_use = (sum(x.end for x in transfers if x.first <= at.first <= x.last) for at in transfers)
    needed = max(in_use, default=0)
    ring, placed, cursor = needed + min(needed, MOST_AHEAD_BYTES), list[Transfer](), 0
    for transfer in transfers:
        transfer = replace(transfer, start=cursor if cursor + transfer.end <= ring else 0)
        while clashes := [
            x.end for x in placed if x.last >= transfer.first and x.overlaps(transfer)
        ]:
            transfer = replace(transfer, start=max(clashes))
        after = max((x.last for x in placed if x.overlaps(transfer)), default=-1)
        placed.append(replace(transfer, after=after))
        cursor = transfer.end
    return tuple(placed)
