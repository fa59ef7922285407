"""Seeded random graphs of views, broadcasts, reductions and products, with shared values."""

import random

import pytest

from support.cases import Case, f32


class Draft:
    """A model in the making. A size is a number, a dimension's name, or a product of them."""

    def __init__(self, seed):
        self.random, self.lines = random.Random(seed), []
        self.tensors = {"a": f32["N", "S", 6], "b": f32["S", 6]}
        self.values = [("a", ["N", "S", 6]), ("b", ["S", 6])]

    def constant(self, value):
        self.tensors[name := f"c{len(self.tensors)}"] = value
        return name

    def step(self):
        choose = self.random.choice
        x, shape = choose(self.values[-3:] * 3 + self.values)
        axis = self.random.randrange(len(shape))
        before, size, after = shape[:axis], shape[axis], shape[axis + 1 :]
        match choose(["unary", "binary", "binary", "reduce", "norm", "move", "move", "product"]):
            case "binary":
                fits = [name for name, other in self.values if _broadcasts(other, shape)]
                return f"{choose(['Add', 'Mul', 'Sub', 'Max'])}({x}, {choose(fits)})", shape
            case "reduce":
                operator = choose(["ReduceMean", "ReduceMax"])
                return f"{operator}({x}, {self.constant([axis])})", [*before, 1, *after]
            case "norm":
                return f"Softmax<axis={axis}>({x})", shape
            case "product" if isinstance(shape[-1], int):
                width = choose([3, 6, 17])
                return f"MatMul({x}, {self.constant(f32[shape[-1], width].weight)})", [
                    *shape[:-1],
                    width,
                ]
            case "move":
                return self.move(x, before, size, after)
        return f"{choose(['Relu', 'Tanh', 'Neg', 'Sigmoid'])}({x})", shape

    def move(self, x, before, size, after):
        shape, axis, same = [*before, size, *after], len(before), [0] * len(before)
        match self.random.choice(
            ["transpose", "transpose", "merge", "split", "flip", "concat", "pad"]
        ):
            case "merge" if len(after) == 1:
                return f"Reshape({x}, {self.constant([*same, -1])})", [
                    *before,
                    _times(size, *after),
                ]
            case "split" if not after and size == 6:
                return f"Reshape({x}, {self.constant([*same, 2, 3])})", [*before, 2, 3]
            case "flip":
                bounds = ", ".join(self.constant([n]) for n in (-1, -(2**63), axis, -1))
                return f"Slice({x}, {bounds})", shape
            case "concat":
                other = self.random.choice([name for name, s in self.values if s == shape])
                return f"Concat<axis={axis}>({x}, {other})", [*before, _times(2, size), *after]
            case "pad" if isinstance(size, int):
                pads, axes = self.constant([1, 2]), self.constant([axis])
                return f"Pad({x}, {pads}, , {axes})", [*before, size + 3, *after]
        perm = self.random.sample(range(len(shape)), len(shape))
        return f"Transpose<perm={perm}>({x})", [shape[n] for n in perm]


def _times(a, b):
    return a * b if isinstance(a, int) and isinstance(b, int) else f"{a}*{b}"


def _broadcasts(small, large):
    pairs = zip(reversed(small), reversed(large), strict=False)
    return len(small) <= len(large) and all(a in (1, b) for a, b in pairs)


def random_case(seed, steps=12):
    draft = Draft(seed)
    for number in range(steps):
        text, shape = draft.step()
        name = f"y{number}" if number >= steps - 2 or draft.random.random() < 0.1 else f"t{number}"
        draft.lines.append(f"{name} = {text}")
        draft.values.append((name, shape))
    sizes = [{"N": 2, "S": 5}, {"N": 1, "S": 1}, {"N": 3, "S": 9}]
    return Case("\n".join(draft.lines), sizes=sizes, **draft.tensors)


@pytest.mark.parametrize("seed", range(12))
def test_engines_match_onnx_runtime(seed, backend):
    random_case(seed).check(backend)


@pytest.mark.parametrize("seed", range(100, 160))
def test_rewritten_graphs_keep_their_meaning(seed):
    random_case(seed, steps=20).check_meaning()
