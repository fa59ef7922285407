"""Seeded random graphs of views, broadcasts, reductions, products and windows, with shared values.

For a long run, set RANDOM_GRAPHS to the number of engines to build on each back end.
"""

import os
import random

import pytest

from support.cases import Case, f32, i64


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
        kinds = ["unary", "binary", "binary", "reduce", "norm", "move", "move", "product"]
        match choose([*kinds, "pick", "line", "window", "contract"]):
            case "binary":
                fits = [name for name, other in self.values if _broadcasts(other, shape)]
                return f"{choose(['Add', 'Mul', 'Sub', 'Max'])}({x}, {choose(fits)})", shape
            case "reduce":
                operator = choose(["ReduceMean", "ReduceMax"])
                return f"{operator}({x}, {self.constant([axis])})", [*before, 1, *after]
            case "norm":
                return f"{choose(['Softmax', 'LogSoftmax'])}<axis={axis}>({x})", shape
            case "product" if isinstance(shape[-1], int):
                width = choose([3, 6, 17])
                return f"MatMul({x}, {self.constant(f32[shape[-1], width].weight)})", [
                    *shape[:-1],
                    width,
                ]
            case "move":
                return self.move(x, before, size, after)
            case "pick":
                text, new = self.pick(x, axis, size)
                return text, [*before, new, *after]
            case "line":
                return self.line(x, axis, len(shape)), shape
            case "window" if len(shape) in (3, 4):
                return self.window(x, shape)
            case "contract":
                return self.contract(x, shape)
        return f"{choose(['Relu', 'Tanh', 'Neg', 'Sigmoid', 'Atan', 'Gelu'])}({x})", shape

    def pick(self, x, axis, size):
        """Some of the elements along an axis, and how many."""
        match self.random.choice(["gather", "stride", "wrap", "top", "resize"]):
            case "gather":  # by data, which is valid at every size
                self.tensors["at"] = i64["T"].between(-1, 1)
                return f"Gather<axis={axis}>({x}, at)", "T"
            case "stride":
                bounds = ", ".join(self.constant([n]) for n in (0, 2**63 - 1, axis, 2))
                half = (size + 1) // 2 if isinstance(size, int) else f"half({size})"
                return f"Slice({x}, {bounds})", half
            case "wrap":
                pads, axes = self.constant([1, 0]), self.constant([axis])
                mode = self.random.choice(["edge", "wrap"])
                return f'Pad<mode="{mode}">({x}, {pads}, , {axes})', _plus(size, 1)
            case "top":
                return f"TopK<axis={axis}>({x}, {self.constant([1])})", 1
        return f"Resize<axes=[{axis}]>({x}, , {self.constant([2.0])})", _times(2, size)

    def line(self, x, axis, rank):
        """Each element depends on its place along an axis, or on those before it."""
        if rank > 1 and self.random.random() < 0.5:
            return f"Trilu<upper={axis % 2}>({x})"
        return f"CumSum<reverse={self.random.randrange(2)}>({x}, {self.constant(axis)})"

    def window(self, x, shape):
        batch, channels, *space = shape
        ones, twos, threes = ([n] * len(space) for n in (1, 2, 3))
        match self.random.choice(["MaxPool", "AveragePool", "Conv", "ConvTranspose"]):
            case "Conv" if isinstance(channels, int):
                weights = self.constant(f32[(4, channels, *threes)].weight)
                return f"Conv<pads={ones * 2}>({x}, {weights})", [batch, 4, *space]
            case "ConvTranspose" if isinstance(channels, int):
                weights = self.constant(f32[(channels, 3, *threes)].weight)
                text = f'ConvTranspose<auto_pad="SAME_UPPER", strides={twos}>({x}, {weights})'
                return text, [batch, 3, *(_times(2, size) for size in space)]
            case "MaxPool":
                return f"MaxPool<kernel_shape={threes}, pads={ones * 2}>({x})", shape
        return f"AveragePool<kernel_shape={threes}, pads={ones * 2}>({x})", shape

    def contract(self, x, shape):
        if len(shape) == 3 and isinstance(shape[2], int) and self.random.random() < 0.5:
            keys = self.random.choice([name for name, other in self.values if other == shape])
            heads = f"q_num_heads=1, kv_num_heads=1, is_causal={self.random.randrange(2)}"
            return f"Attention<{heads}>({x}, {keys}, {x})", shape
        other, sizes = self.random.choice(self.values)
        labels = dict(zip("abcdefgh", shape, strict=False))
        left, right = "".join(labels), ""
        for spare, size in zip("stuvwxyz", sizes, strict=False):
            shared = [c for c in left if labels[c] == size and c not in right]
            right += self.random.choice([*shared, *shared, spare])
            labels[right[-1]] = size
        kept = self.random.sample(list(labels), min(len(labels), self.random.randint(2, 3)))
        equation = f"{left},{right}->{''.join(kept)}"
        return f'Einsum<equation="{equation}">({x}, {other})', [labels[c] for c in kept]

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


def _plus(size, more):
    return size + more if isinstance(size, int) else f"({size}+{more})"


def _broadcasts(small, large):
    pairs = zip(reversed(small), reversed(large), strict=False)
    return len(small) <= len(large) and all(a in (1, b) for a, b in pairs)


def random_case(seed, steps=12):
    draft = Draft(seed)
    for number in range(steps):
        text, shape = draft.step()
        name = f"y{number}" if number >= steps - 2 or draft.random.random() < 0.1 else f"t{number}"
        unused = f", where{number}" if text.startswith("TopK") else ""
        draft.lines.append(f"{name}{unused} = {text}")
        draft.values.append((name, shape))
    sizes = [{"N": 2, "S": 5, "T": 3}, {"N": 1, "S": 1, "T": 1}, {"N": 3, "S": 9, "T": 2}]
    return Case("\n".join(draft.lines), opset=23, sizes=sizes, **draft.tensors)


@pytest.mark.parametrize("seed", range(int(os.environ.get("RANDOM_GRAPHS", 12))))
def test_engines_match_onnx_runtime(seed, backend):
    random_case(seed).check(backend)


@pytest.mark.parametrize("seed", range(100, 160))
def test_rewritten_graphs_keep_their_meaning(seed):
    random_case(seed, steps=20).check_meaning()
