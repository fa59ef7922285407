"""A packing made at the optimum keeps live buffers apart at every other size."""

import itertools
import math
import random

import pytest

from tempra.program.records import EntryPoint, Launch, Step
from tempra.runtime.execution.shapes import Sizes, arrange
from tempra.scheduling.memory import place_activations
from tempra.symbolic.buffer import Buffer, Role
from tempra.symbolic.dims import Symbol
from tempra.symbolic.dtypes import F32

N = Symbol("n", 0, math.inf, 8).dim


def steps_using(uses):
    return [Step("loop", (), (Launch(EntryPoint(0, "f"), tuple(buffers), 1),)) for buffers in uses]


def activation(number, size):
    return Buffer(Role.ACTIVATION, f"t{number}", F32, size)


@pytest.mark.parametrize("seed", range(20))
def test_live_buffers_never_overlap(seed):
    rng = random.Random(seed)
    buffers = [activation(n, rng.choice([64 * N, N * N, 700, 3 * N + 1])) for n in range(25)]
    uses = [
        [buffer, *rng.sample(buffers[max(n - 6, 0) : n], min(n, 2))]
        for n, buffer in enumerate(buffers)
    ]
    last = {buffer: time for time, used in enumerate(uses) for buffer in used}
    placements = place_activations(steps_using(uses))
    for n in (0, 1, 8, 300):
        sizes = Sizes({"n": n})
        offsets, total = arrange(placements, sizes)
        spans = {b: range(offsets[b], offsets[b] + sizes.bytes(b)) for b in buffers}
        assert max(span.stop for span in spans.values()) <= total
        for (_, early), (born, late) in itertools.combinations(enumerate(buffers), 2):
            if last[early] >= born and spans[early] and spans[late]:
                assert (
                    spans[early].stop <= spans[late].start or spans[late].stop <= spans[early].start
                )


def test_a_chain_takes_two_buffers():
    buffers = [activation(n, 64 * N) for n in range(30)]
    placements = place_activations(steps_using(itertools.pairwise(buffers)))
    assert arrange(placements, Sizes({"n": 5}))[1] == 2 * 64 * 5 * 4
