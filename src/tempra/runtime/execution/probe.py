"""Looking inside the runs of an unchanged engine, for timing and debugging."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tempra.runtime.execution.shapes import Sizes
from tempra.symbolic.buffer import Buffer
from tempra.symbolic.dtypes import Array

if TYPE_CHECKING:
    from tempra.runtime.execution.runner import Runner, Start


@dataclass(frozen=True)
class Finished:
    """A step that has just run. `read` copies one of its stage's activations or ports."""

    stage: int
    number: int
    sizes: Sizes
    seconds: float
    read: Callable[[Buffer], Array]


@dataclass
class Probe:
    """A new runner's `probe` adds up its time in kernels. With `after_step`, each runs alone."""

    after_step: Callable[[Finished], None] | None = None
    seconds: float = 0

    def bound(
        self, runner: Runner, stage: int, sizes: Sizes, offsets: dict[Buffer, int], rounds: int
    ) -> Start:
        steps, after_step = runner.program.stages[stage], self.after_step
        if after_step is None:
            return functools.partial(
                self._time, runner, runner._bound(stage, sizes, offsets, rounds)
            )
        starts = {
            number: runner._bound(stage, sizes, offsets, 1, slice(number, number + 1))
            for number, step in enumerate(steps.steps)
            if sizes.launch(step)
        }
        ports = [port.buffer for port in steps.ports]

        def read(places: Sequence[int], buffer: Buffer) -> Array:
            is_port, size = buffer in ports, sizes.bytes(buffer)
            address = places[ports.index(buffer)] if is_port else runner.arena + offsets[buffer]
            copy = runner.empty(buffer.dtype, (sizes(buffer.size),))
            runner.copy_rows((copy.address, size), (address, size), 1, size)
            return runner.download(copy, sizes)

        def start(addresses: Sequence[int]) -> None:
            for first in range(0, rounds * len(ports), len(ports)):
                places = addresses[first : first + len(ports)]
                for number, step in starts.items():
                    seconds = runner.timed(step, places)
                    reader = functools.partial(read, places)
                    after_step(Finished(stage, number, sizes, seconds, reader))

        return start

    def _time(self, runner: Runner, start: Start, addresses: Sequence[int]) -> None:
        self.seconds += runner.timed(start, addresses)
