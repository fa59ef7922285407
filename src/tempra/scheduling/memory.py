"""Pack activations into one arena, in a way that holds at every shape."""

from __future__ import annotations

from collections.abc import Sequence

from tempra.program.records import Placement, Step
from tempra.symbolic import dims
from tempra.symbolic.buffer import Buffer, Role


def place_activations(steps: Sequence[Step]) -> tuple[Placement, ...]:
    """Place buffers at their typical sizes, largest first, each in the lowest gap that fits.

    What is kept is not the offsets, but which buffers lie below which among those that are alive
    together. Stacking them in that order is right at any sizes, and is this packing at the optimum.
    """
    uses: dict[Buffer, list[int]] = {}
    for time, step in enumerate(steps):
        for buffer in step.buffers:
            if buffer.role is Role.ACTIVATION:
                uses.setdefault(buffer, []).append(time)
    alive: list[list[Buffer]] = [[] for _ in steps]
    for buffer, times in uses.items():
        for time in range(times[0], times[-1] + 1):
            alive[time].append(buffer)

    def neighbours(buffer: Buffer) -> list[Buffer]:
        times = range(uses[buffer][0], uses[buffer][-1] + 1)
        return list(dict.fromkeys(other for time in times for other in alive[time]))

    size = {buffer: max(dims.typical(buffer.bytes), 1) for buffer in uses}
    offset: dict[Buffer, int] = {}
    for buffer in sorted(uses, key=lambda buffer: -size[buffer]):
        start = 0
        for low, high in sorted(
            (offset[b], offset[b] + size[b]) for b in neighbours(buffer) if b in offset
        ):
            if start + size[buffer] <= low:
                break
            start = max(start, high)
        offset[buffer] = start

    number = {buffer: n for n, buffer in enumerate(sorted(offset, key=offset.__getitem__))}
    return tuple(
        Placement(buffer, tuple(number[b] for b in neighbours(buffer) if number[b] < n))
        for buffer, n in number.items()
    )
