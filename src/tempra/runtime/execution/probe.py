"""Looking inside the runs of an unchanged engine, for timing and debugging."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tempra.runtime.execution.arguments import StageLayout
from tempra.runtime.execution.runner import Runner, Start
from tempra.runtime.execution.shapes import Sizes
from tempra.symbolic.buffer import Buffer
from tempra.symbolic.dtypes import Array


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
    """Adds up a runner's time in kernels. With `after_step`, each step runs alone instead."""

    after_step: Callable[[Finished], None] | None = None
    seconds: float = 0

    def bind(self, runner: Runner, layout: StageLayout, rounds: int) -> Start:
        table, sizes, after_step = layout.table, layout.sizes, self.after_step
        if after_step is None:
            return functools.partial(self._time, runner, runner.bind(layout, rounds))
        numbers = (table.step_of[launch] for launch in layout.launches)
        starts = {number: runner.bind(layout, 1, slice(number, number + 1)) for number in numbers}
        ports, offsets = table.ports, layout.offsets

        def read(places: Sequence[int], buffer: Buffer) -> Array:
            is_port = buffer in ports
            address = places[ports.index(buffer)] if is_port else runner.arena + offsets[buffer]
            copy = runner.empty(buffer.dtype, (sizes(buffer.size),))
            runner.copy(copy.address, address, sizes.bytes(buffer))
            return runner.download(copy, sizes)

        def start(addresses: Sequence[int]) -> None:
            for first in range(0, rounds * len(ports), len(ports)):
                places = addresses[first : first + len(ports)]
                for number, step in starts.items():
                    seconds = runner.timed(step, places)
                    reader = functools.partial(read, places)
                    after_step(Finished(table.stage, number, sizes, seconds, reader))

        return start

    def _time(self, runner: Runner, start: Start, addresses: Sequence[int]) -> None:
        self.seconds += runner.timed(start, addresses)
