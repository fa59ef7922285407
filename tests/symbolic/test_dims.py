"""The symbolic algebra against Python's own integers."""

import math
import operator

from hypothesis import given, settings
from hypothesis import strategies as st

from tempra.backends.cuda.triton.reach import reach_of
from tempra.lowering.formulas.lazy import flatten, position_in, unflatten
from tempra.symbolic import dims
from tempra.symbolic.dims import Axis, Symbol

N, S = Symbol("n", 0, math.inf, 1), Symbol("s", 1, 40, 8)
ROW, COLUMN = Axis("row", 6), Axis("column", S.dim)
OPERATIONS = {
    "+": (operator.add, operator.add),
    "-": (operator.sub, operator.sub),
    "*": (operator.mul, operator.mul),
    "//": (operator.floordiv, operator.floordiv),
    "%": (operator.mod, operator.mod),
    "min": (dims.minimum, min),
    "max": (dims.maximum, max),
    "<=": (dims.is_at_most, lambda a, b: int(a <= b)),
    "==": (dims.is_equal, lambda a, b: int(a == b)),
}
PADDED = ("*", ("+", S, N), 6)
divisors = st.sampled_from([1, 2, 3, 4, 6, 12, S, ("+", S, 1), ("*", S, 6), ("+", N, 2), PADDED])
trees = st.recursive(
    st.sampled_from([N, S, ROW, COLUMN]) | st.integers(-7, 12),
    lambda inner: (
        st.tuples(st.sampled_from(["+", "+", "-", "*", "min", "max", "<=", "=="]), inner, inner)
        | st.tuples(st.sampled_from(["//", "%"]), inner, divisors)
    ),
    max_leaves=7,
)
points = st.builds(
    lambda n, s, row, column: {N: n, S: s, ROW: row, COLUMN: column % s},
    *(st.integers(low, high) for low, high in [(0, 9), (1, 40), (0, 5), (0, 39)]),
)
seeded = settings(max_examples=600, derandomize=True, deadline=None, database=None)


def compute(tree, point=None):
    """Symbolically, or with plain integers at a point."""
    if isinstance(tree, tuple):
        name, left, right = tree
        return OPERATIONS[name][point is not None](compute(left, point), compute(right, point))
    return tree if isinstance(tree, int) else tree.dim if point is None else point[tree]


@seeded
@given(trees, points)
def test_simplifying_keeps_the_value_within_its_bounds(tree, point):
    dim, value = compute(tree), compute(tree, point)
    low, high = dims.bounds(dim)
    assert dims.substitute(dim, point) == value
    assert low <= value <= high
    assert value <= dims.substitute(dims.ceiling(dim), point)
    assert abs(value) <= dims.evaluate(reach_of(dim), point.__getitem__)
    assert value % (dims.multiple(dim) or math.inf) == 0


@seeded
@given(trees, trees, points)
def test_what_is_proved_is_true(a, b, point):
    if dims.at_most(compute(a), compute(b)):
        assert compute(a, point) <= compute(b, point)


@seeded
@given(
    st.lists(st.sampled_from([1, 2, 7, 64, N.dim, S.dim, (S.dim + 1) // 2, S.dim + 3]), max_size=4)
)
def test_flattening_and_unflattening_cancel(sizes):
    shape = tuple(sizes)
    flat = 0 if dims.product(shape) == 1 else Axis("flat", dims.product(shape)).dim
    for point in ({N: 3, S: 5}, {N: 1, S: 1}):
        size = dims.substitute(dims.product(shape), point)
        again = flatten(unflatten(flat, shape), shape)
        for index in {0, size // 3, size - 1}:
            assert dims.substitute(again, point | dict.fromkeys(dims.atoms(flat), index)) == index


@settings(seeded, max_examples=60)
@given(st.lists(st.sampled_from([2, 3, 5, 6]), max_size=6), st.sampled_from([39, S.dim]))
def test_no_part_of_a_transposed_index_outgrows_its_tensor(rows, length):
    index = (flat := Axis("flat", 30 * length)).dim
    for count in rows:
        shape = (count, 30 * length // count)
        index = flatten(unflatten(index, shape)[::-1], shape[::-1])
    for start in (0, 611, 30 * 39 - 1):
        parts = {flat: start, S: 39}
        dims.evaluate(index, parts.__getitem__, parts)
        assert all(0 <= value <= 30 * 39 for value in parts.values())


def test_the_usual_views_simplify_completely():
    shape = (N.dim, S.dim, 12, 64)
    assert unflatten(flatten(position_in(shape), shape), shape) == position_in(shape)
    flat = Axis("flat", dims.product(shape)).dim
    assert flatten(unflatten(flat, shape), shape) == flat
    assert N.dim * S.dim * 768 // (N.dim * S.dim * 64) == 12
    assert ((S.dim - 1) // 2 + 1 - 1) // 2 + 1 == (S.dim + 3) // 4


@seeded
@given(trees, points)
def test_channels_drop_out_of_a_division_by_a_padded_row(pixel, point):
    flat = ("+", ("*", pixel, 6), ROW)
    quotient, rest = (compute((name, flat, PADDED)) for name in ("//", "%"))
    expected = divmod(compute(flat, point), compute(PADDED, point))
    assert (dims.substitute(quotient, point), dims.substitute(rest, point)) == expected
    assert ROW not in dims.variables(compute(("//", ("+", ("*", COLUMN, 6), ROW), PADDED)))


def test_a_formula_that_doubles_at_each_step_stays_cheap():
    size, point, value = N.dim, {N: 7, S: 3}, 7
    for step in range(400):
        size = dims.minimum(dims.maximum(size, S.dim + step % 5), size * S.dim + 1)
        value = min(max(value, 3 + step % 5), value * 3 + 1)
    assert len(str(size)) < 200
    assert dims.evaluate(size, point.__getitem__) == dims.substitute(size, point) == value


def test_a_proof_gives_up_in_time_but_not_on_a_few_cases():
    sizes = [Symbol(f"n{number}", 0, math.inf, 1).dim for number in range(90)]
    kept = [dims.minimum(size, 300) for size in sizes]
    assert not dims.at_most(dims.total(kept), 0)
    assert dims.at_most(dims.total(kept[:8]), dims.total(sizes[:8]))
    assert dims.at_most(dims.maximum(N.dim - 1, 0), N.dim)
    assert dims.as_atom(dims.short_size(dims.total(kept)))
