"""A stage's compiled argument table, against evaluating each of its sizes by itself."""

import random

import numpy as np
import pytest

from tempra.program.records import EntryPoint, Launch, Placement, Port, Step
from tempra.runtime.execution.arguments import ArgumentTable
from tempra.runtime.execution.shapes import Sizes, arrange
from tempra.symbolic import dims
from tempra.symbolic.buffer import Buffer, Role
from tempra.symbolic.dtypes import F32

NAMES = ("n", "'] + __import__('os').abort() + ['")  # A name is never part of the code.
N, M = (dims.Symbol(name, 0, 1000, 8).dim for name in NAMES)
ARENA = 2**40
UNFOLDED = dims.Call("max", 2, 2).dim  # Triton's writer keeps such calls of constants.


def random_size(rng, depth=3):
    if depth == 0:
        return rng.choice([N, M, N, M, 1, 3, 64, UNFOLDED])
    a, b = random_size(rng, depth - 1), random_size(rng, rng.randrange(depth))
    calls = [dims.Call(name, a, b).dim for name in dims.FUNCTIONS]
    return rng.choice([a + b, a * b, dims.maximum(a - b - 1, 0), a, *calls])


@pytest.mark.parametrize("seed", range(20))
def test_a_table_holds_what_each_launch_takes(seed):
    rng = random.Random(seed)
    buffers = [Buffer(Role.ACTIVATION, f"t{n}", F32, random_size(rng)) for n in range(8)]
    placements = [Placement(x, tuple(rng.sample(range(n), n // 2))) for n, x in enumerate(buffers)]
    output = Port(Buffer(Role.OUTPUT, "y", F32, N * M), (N, 1, M))

    def launch(when):
        arguments = (*rng.sample(buffers, 2), random_size(rng), output.buffer, 7)
        return Launch(EntryPoint(0, "f"), arguments, random_size(rng), when, random_size(rng))

    steps = [Step("loop", (), (launch(dims.is_at_most(N, n)), launch(1))) for n in range(6)]
    table = ArgumentTable(steps, outputs=[output], placements=placements)
    for _ in range(10):
        sizes = Sizes({name: rng.choice([0, 1, 2, 5, 9]) for name in NAMES})
        layout, cells = table.layout(sizes), table.cells(lambda buffer: 0)
        layout.fill(cells, ARENA)
        offsets, arena = arrange(placements, sizes)
        launches = sizes.launches(steps)
        assert [table.launches[number] for number in layout.launches] == launches
        assert (layout.offsets, layout.arena_bytes) == (offsets, arena)
        assert layout.output_shapes == (sizes.shape(output.shape),)
        assert layout.workspace_bytes == max((sizes(x.workspace) for x in launches), default=0)
        addresses = {x: ARENA + offset for x, offset in offsets.items()} | {output.buffer: 0}
        for x in (x for launch in launches for x in (*launch.arguments, launch.blocks)):
            assert cells[table.cell_of[x]] == (addresses[x] if isinstance(x, Buffer) else sizes(x))


def test_formulas_may_be_very_deep_and_very_long():
    deep = N
    for _ in range(1500):
        deep = dims.Expr((((dims.Call("max", deep, 0),), 1), ((), 1)))
    long = dims.Expr(tuple(((dims.Call("min", N, n),), 1) for n in range(4000)))
    table = ArgumentTable([Step("loop", (), (Launch(EntryPoint(0, "f"), (deep, long), 1),))])
    table.layout(Sizes({"n": 2})).fill(cells := table.cells(lambda buffer: 0), 0)
    np.testing.assert_equal(cells[[table.cell_of[deep], table.cell_of[long]]], [1502, 7997])
