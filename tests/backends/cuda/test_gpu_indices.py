"""A kernel with 32-bit offsets either gets an index right, or its guards refuse the sizes."""

import math

import numpy as np
import pytest

from tempra.backends.cuda.targets import architecture_of
from tempra.backends.cuda.triton.writer import NARROW_LIMIT, Writer
from tempra.symbolic import dims
from tempra.symbolic.dims import Axis, Symbol

N, M = (Symbol(name, 1, math.inf, 8) for name in "nm")
INDICES = {
    "a ratio of constants": lambda i: 44_101 * i // 44_100,
    "a ratio of sizes": lambda i: i * M.dim // N.dim,
    "counted from the end": lambda i: (N.dim - 1 - i // 2) * 44_101 // 44_100,
    "far below zero": lambda i: i * -44_101 % 65_537,
    "clamped": lambda i: dims.minimum(i * 44_101, M.dim),
}


class Language:
    """What the writer's index arithmetic needs of `triton.language`."""

    int32, int64, minimum = np.int32, np.int64, np.minimum

    class Tile(np.ndarray):
        to = np.ndarray.astype

    @classmethod
    def cast(cls, x, dtype):
        return np.array(x, dtype, ndmin=1).view(cls.Tile)


@pytest.mark.parametrize("channels", [1, 2**14])
@pytest.mark.parametrize("formula", INDICES.values(), ids=INDICES)
def test_an_index_is_right_or_refused(formula, channels):
    out = Writer(architecture_of("sm_80"), {}, [], wide=False, warps=4, is_gluon=False)
    out.bind("flat", channels * N.dim)
    index = formula(out.bind("i", N.dim))
    out.line(f"return {out.dim(index)}")
    refusals = []
    for size in (8, 100_003):
        point = {N: size, M: size - 1}
        refusals.append(any(dims.substitute(x, point) > NARROW_LIMIT for x in out.magnitudes))
        scope = {"tl": Language, "i": Language.cast(size - 1, np.int32)}
        exec(out.source(), scope)
        sizes = [Language.cast(dims.substitute(x, point), np.int32) for x in out.parameters]
        expected = dims.substitute(index, point | {Axis("i", N.dim): size - 1})
        assert refusals[-1] or scope["kernel"](*sizes) == expected
    assert not refusals[0]
