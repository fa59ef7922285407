"""Random models of nested branches and loops, whose row counts come from data.

TEMPRA_RANDOM_SCRIPTS sets how many there are, for a long run.
"""

import itertools
import os
import random

import pytest

from support.cases import f32
from support.flow import Flow

CONSTANTS = {"zero": 0.0, "go": True, "first": [0], "one": [1], "two": 2, "axis": 0}


class Author:
    """Writes lines over matrices of three columns. Any name in sight may be used again."""

    def __init__(self, seed):
        self.random, self.numbers = random.Random(seed), itertools.count()

    def block(self, names, count, depth):
        """Some lines, and the name of the last matrix."""
        names, lines = list(names), []
        for _ in range(count):
            a, b = self.random.choice(names[-2:]), self.random.choice(names)
            names.append(y := f"v{next(self.numbers)}")
            ways = [self.plain, self.sized, *[self.branch, self.loop] * (depth > 0)]
            lines.append(self.random.choice(ways)(y, a, b, names[:-1], depth - 1))
        return " ".join(lines), names[-1]

    def plain(self, y, a, b, names, depth):
        return self.random.choice(
            [
                f"{y} = Sin({a})",
                f"{y} = MatMul({a}, w)",
                f"{y} = Concat<axis=0>({a}, {b})",
                f"{y} = CumSum({a}, axis)",
                f"{y}s = ReduceSum({b}, first) {y}t = Sin({y}s) {y} = Add({a}, {y}t)",
                f"{y}t = Transpose({b}) {y}m = MatMul({y}t, {b}) {y} = Tanh({y}m)",
            ]
        )

    def sized(self, y, a, b, names, depth):
        """One row is always added, since ONNX Runtime mishandles some empty tensors."""
        kept = f"{y}s = ReduceSum<keepdims=0>({a}, one) {y}c = Greater({y}s, zero)"
        count = f"{y}n = NonZero({y}c) {y}k = Shape<start=1>({y}n)"
        rows = self.random.choice(
            [
                f"{kept} {y}r = Compress<axis=0>({a}, {y}c)",
                f"{kept} {count} {y}r = Slice({b}, first, {y}k)",
                f"{kept} {count} {y}r, {y}i = TopK<axis=0>({a}, {y}k)",
            ]
        )
        return f"{rows} {y} = Concat<axis=0>({y}r, row)"

    def branch(self, y, a, b, names, depth):
        ways = (self.block(names, self.random.randint(1, 2), depth) for _ in range(2))
        then, otherwise = (f"() => ({last}) {{ {lines} }}" for lines, last in ways)
        test = self.random.choice(
            [
                f"{y}s = ReduceSum<keepdims=0>({a}) {y}c = Greater({y}s, zero)",
                f"{y}n = Size({a}) {y}m = Size({b}) {y}c = Less({y}n, {y}m)",
            ]
        )
        return f"{test} {y} = If({y}c) <then_branch = t {then}, else_branch = e {otherwise}>"

    def loop(self, y, a, b, names, depth):
        lines, last = self.block([*names, f"{y}v"], self.random.randint(1, 2), depth)
        takes, gives = f"int64 {y}i, bool {y}c, float[] {y}v", f"bool {y}d, float[] {last}"
        body = f"({takes}) => ({gives}) {{ {y}d = Identity({y}c) {lines} }}"
        return f"{y} = Loop(two, go, {a}) <body = b {body}>"


@pytest.mark.parametrize("seed", range(int(os.environ.get("TEMPRA_RANDOM_SCRIPTS", 6))))
@pytest.mark.parametrize("backend", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_matches_onnx_runtime(seed, backend):
    lines, last = Author(seed).block(["x", "z"], 4, depth=2)
    tensors = {"x": f32["N", 3], "z": f32["S", 3], "row": f32[1, 3], "w": f32[3, 3].weight}
    Flow(f"{lines} y = Identity({last})", **tensors, **CONSTANTS).check(backend)
