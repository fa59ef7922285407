"""Products of free height call one subroutine for the rows that do not fill a tile."""

import pytest
from cpu_harness import check

from support.cases import Case, f32


@pytest.mark.parametrize("target", ["avx2", "avx512"])
def test_products_share_their_short_tiles(target):
    """The first is deep enough to be taken in slices, and each has a last panel that is narrow."""
    case = Case(
        "a = MatMul(x, u); b = Relu(a); c = MatMul(b, v); d = Tanh(c); MatMul(d, w)",
        sizes=[{"S": rows} for rows in (301, *range(14))],
        x=f32["S", 3001],
        u=f32[3001, 107].weight,
        v=f32[107, 107].weight,
        w=f32[107, 107].weight,
    )
    binaries = check(case, target)._program.code.binaries
    assert sum(b"shared_" in binary for binary in binaries) == 3
