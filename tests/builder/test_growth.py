"""A build's work grows about as fast as the graph, for each kind that once made it explode.

Work is the number of Python calls, which is the same on any machine.
"""

import cProfile
import itertools
import pstats

import numpy as np
import pytest

import tempra
from support.cases import Case, assert_close, f32, onnx_runtime

CONSTANTS = {"zero": [0], "one": [1], "most": [3], "last": [-1], "end": [2**63 - 1], "none": 0}
_builds = itertools.count()


def many_inputs(count, shape):
    return {f"x{n}": f32[shape(n)] for n in range(count)}


def chain(count, rng, steps, x):
    """Random steps, each of which makes the tensor $new from $old."""
    picked = (steps[n] for n in rng.permutation(np.resize(range(len(steps)), count)))
    lines = (
        step.replace("$old", f"x{n}").replace("$new", f"x{n + 1}").replace("$", f"t{n}")
        for n, step in enumerate(picked)
    )
    return f"{';'.join(lines)}; Neg(x{count})", {"x0": x}


def broadcasts(count, rng, tag):
    inputs = many_inputs(count, lambda n: (f"{tag}{n}", 4))
    return f"Sum({', '.join(rng.permutation([*inputs]))})", inputs


def sum_of_minima(count, rng, tag):
    lines = [f"s{n} = Slice(x{n}, zero, most)" for n in range(count)]
    lines.append(f"y = Concat<axis=0>({', '.join(f's{n}' for n in rng.permutation(count))})")
    lines.append("n = Size(y); y1 = Equal(n, none)")
    return ";".join(lines), many_inputs(count, lambda n: (f"{tag}{n}", 4))


def wide_concat(count, rng, tag):
    widths = rng.integers(1, 20, count).tolist()
    inputs = many_inputs(count, lambda n: (tag, widths[n]))
    return f"Concat<axis=1>({', '.join(inputs)})", inputs


def slices(count, rng, tag):
    steps = ["$new = Slice($old, one, end)", "$new = Slice($old, zero, last)"]
    steps.append("$new = Slice($old, last, none_left, zero, last)")
    text, inputs = chain(count, rng, steps, f32[f"{tag}long", 2])
    return text, inputs | {"none_left": [-(2**63)]}


def views(count, rng, tag):
    steps = [f"$ = Reshape($old, by{n}); $new = Transpose($)" for n in (2, 3, 5)]
    text, inputs = chain(count, rng, steps, f32[tag, 30])
    return text, inputs | {f"by{n}": [n, -1] for n in (2, 3, 5)}


def sizes_from_data(count, rng, tag):
    step = "$a = Greater($old, low); $b = Compress($old, $a); $new = {}($b)"
    text, inputs = chain(count, rng, [step.format("Abs"), step.format("Sin")], f32[tag])
    return text, inputs | {"low": -1.0}


def arithmetic_on_sizes(count, rng, tag):
    steps = ["$ = Mul($old, $old); $new = Mod($, most)", "$ = Sub(n, $old); $new = Abs($)"]
    steps.append("$ = Less($old, n); $a = Add($old, n); $new = Where($, $a, $old)")
    text, _ = chain(count, rng, steps, None)
    return f"n = Shape(x); x0 = Shape(z); {text}", {"x": f32[tag], "z": f32[f"{tag}z"]}


def many_outputs(count, rng, tag):
    lines = (f"w{n} = Mul(x, k); t{n} = Add(w{n}, k{n}); y{n} = Relu(t{n})" for n in range(count))
    constants = {f"k{n}": float(rng.integers(4)) for n in range(count)}
    return ";".join(lines), {"x": f32[tag], "k": 2.0, **constants}


KINDS = [
    broadcasts, sum_of_minima, wide_concat, slices, views, sizes_from_data, arithmetic_on_sizes,
    many_outputs,
]  # fmt: skip


def work_for(kind, count):
    """Fresh names for the dimensions keep an earlier build's proofs from being reused."""
    text, tensors = kind(count, np.random.default_rng(count), f"d{next(_builds)}_")
    names = {x for tensor in tensors.values() for x in getattr(tensor, "shape", ())}
    sizes = {x: 3 * count if x.endswith("long") else 4 for x in names if isinstance(x, str)}
    case = Case(text, sizes=[sizes], **CONSTANTS, **tensors)
    with cProfile.Profile() as profile:
        engine = tempra.build(model := case.model(), device="cpu", cache=False)
    assert_close(engine.run(case.feeds()), onnx_runtime(model, case.feeds()))
    return pstats.Stats(profile)


@pytest.mark.parametrize("kind", KINDS)
def test_three_times_the_graph_takes_at_most_five_times_the_work(kind):
    work_for(kind, 2)  # This imports whatever the build needs.
    count = 6 if kind is sizes_from_data else 18  # Each step of that kind is a whole stage.
    small, large = (work_for(kind, n).total_calls for n in (count, 3 * count))
    assert large <= 5 * small


def test_sizes_may_nest_more_deeply_than_python_recurses():
    text, tensors = arithmetic_on_sizes(600, np.random.default_rng(0), "n")
    case = Case(text, sizes=[{"n": 5, "nz": 3}], **CONSTANTS, **tensors)
    engine = tempra.load(tempra.build(case.model(), device="cpu").to_bytes())
    assert_close(engine.run(case.feeds()), onnx_runtime(case.model(), case.feeds()))


@pytest.mark.parametrize("inputs", [0, 3], ids=["weights", "weights and inputs"])
def test_a_concat_of_many_pieces_is_stored_in_groups(inputs, backend):
    pieces = {f"w{n}": f32[2, n % 3].weight for n in range(17)}
    pieces |= {f"x{n}": f32[2, "S"] for n in range(inputs)}
    text = f"c = Concat<axis=1>({', '.join(pieces)}); Mul(c, k)"
    Case(text, k=f32[2, 1], **pieces).check(backend)
