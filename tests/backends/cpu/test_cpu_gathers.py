"""Loop kernels that would gather their elements, at ragged sizes and against unmapped pages."""

from unittest import mock

import numpy as np
import pytest
from cpu_harness import build_like, check

from support.cases import Case, f16, f32, i32, i64
from tempra.backends.cpu.llvm import access

IMAGES = [{"N": 2, "H": 19, "W": 37}, {"N": 1, "H": 4, "W": 5}, {"N": 1, "H": 33, "W": 16}]
TRANSPOSED = Case("Transpose(x)", sizes=IMAGES, x=i32["H", "W"])

# With these, no vector is loaded an element at a time.
IN_ORDER = {
    "a transposition": TRANSPOSED,
    "a formula is transposed after it is computed": Case(
        "s = Mul(x, g); t = Transpose<perm=[0,3,1,2]>(s); Tanh(t)",
        sizes=IMAGES,
        x=f32["N", "H", "W", 21],
        g=f32[21].weight,
    ),
    "a long axis takes long tiles": Case(
        "y = Transpose(x); y1 = Transpose(z)",
        sizes=[{"W": 1100}, {"W": 3}],
        x=f32[9, "W"],
        z=f32["W", 9],
    ),
    "short and reversed steps": Case(
        "y = Slice(x, one, far, last, three); y1 = Slice(x, last, back, last, last)",
        sizes=IMAGES,
        x=f32["H", "W"],
        one=[1],
        far=[99],
        back=[-99],
        last=[-1],
        three=[3],
    ),
    "a row is repeated": Case("Tile(x, times)", sizes=IMAGES, x=f32["H", 19], times=[2, 3]),
    "a depthwise convolution from planes to planes": Case(
        "c = Conv<group=11, pads=[1,1,1,1], strides=[1,2]>(x, w, b); Relu(c)",
        sizes=IMAGES,
        x=f32["N", 11, "H", "W"],
        w=f32[11, 1, 3, 3].weight,
        b=f32[11].weight,
    ),
    "a strided pool": Case(
        "MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(x)",
        sizes=IMAGES,
        x=f32["N", 3, "H", "W"],
    ),
    "a running total down the columns": Case(
        "CumSum(x, axis)", sizes=[{"H": 3, "W": 1100}, *IMAGES], x=f32["H", "W"], axis=0
    ),
    "planes are sampled with their channels last": Case(
        "s = GridSample(x, g); Reshape(s, flat)",
        flat=[-1],
        sizes=IMAGES,
        x=f32["N", 11, "H", "W"],
        g=f32["N", 5, 9, 2].between(-1.2, 1.2),
    ),
}

OTHERS = {
    "rows share a table of reflected columns": Case(
        'Pad<mode="reflect">(x, pads)', sizes=IMAGES, x=f32["N", "H", "W"], pads=[0, 1, 3, 0, 2, 2]
    ),
    "a long row is gathered only at its ends": Case(
        'y = Pad<mode="reflect">(x, pads); y1 = Pad<mode="edge">(x, pads)',
        x=f32["N", 17001],
        pads=[0, 200, 0, 31],
    ),
    "rows share a table of checked indices": Case(
        "Gather<axis=1>(x, i)", sizes=IMAGES, x=f16["H", 9], i=i64["W"].between(-9, 9)
    ),
    "one filter over one channel": Case(
        "c = Conv<pads=[2,1,0,3], strides=[1,2]>(x, w); Relu(c)",
        sizes=IMAGES,
        x=f32["N", 1, "H", "W"],
        w=f32[1, 1, 3, 5].weight,
    ),
    "pixels are shuffled after their product": Case(
        "ConvTranspose<strides=[2,2]>(x, w)",
        sizes=IMAGES,
        x=f32["N", 1, "H", "W"],
        w=f32[1, 12, 2, 2].weight,
    ),
    "each row computes its own piece of a concatenation": Case(
        "t = Tanh(b); Concat<axis=0>(a, t)", sizes=IMAGES, a=f32["N", "W"], b=f32["H", "W"]
    ),
    "threads share the columns of a wide scatter": Case(
        'ScatterND<reduction="add">(x, i, u)',
        sizes=[{"W": 300}, {"W": 256}, {"W": 5}],
        x=f32[7, "W"],
        i=i64[3000, 1].between(0, 7),
        u=f32[3000, "W"],
    ),
    "attention's bias is looked up by relative position": Case(
        "t = Gather(table, i); b = Transpose<perm=[2,0,1]>(t); u = Transpose<perm=[0,1,3,2]>(q)"
        "; s = MatMul(q, u); m = Add(s, b); p = Softmax(m); MatMul(p, q)",
        sizes=[*IMAGES, {"N": 2, "W": 1}],
        q=f32["N", 3, "W", 8],
        table=f32[9, 3].weight,
        i=i64["W", "W"].between(-9, 9),
    ),
    "a diagonal shift divides by a free size": Case(
        "p = Pad(x, pads); s = Shape(x); f = Reshape(p, flat); n = Size(x); e = Reshape(n, one)"
        "; c = Slice(f, zero, e); Reshape(c, s)",
        sizes=IMAGES,
        x=f32["H", "W"],
        pads=[0, 1, 0, 0],
        flat=[-1],
        one=[1],
        zero=[0],
    ),
    "a few regions of planes": Case(
        "RoiAlign<output_height=3, output_width=2>(x, r, n)",
        sizes=IMAGES,
        x=f32["N", 9, "H", "W"],
        r=[[0.5, 1, 4, 3.5], [2, 0, 30, 9]],
        n=[0, 0],
    ),
    "a running total along a middle axis": Case(
        "CumSum(x, axis)", sizes=IMAGES, x=f32["H", "W", 24], axis=1
    ),
}


@pytest.mark.parametrize("symbolic", [False, True], ids=["fixed", "symbolic"])
@pytest.mark.parametrize("case", IN_ORDER.values(), ids=IN_ORDER)
def test_loads_are_whole_vectors(case, symbolic):
    with mock.patch.object(access, "load", side_effect=access.load) as load:
        check(case, "avx2", symbolic, threads=3)
    places = [call.args[1] for call in load.call_args_list]
    assert {x.stride for x in places if x.offsets} <= {*access._SHORT_STRIDES}


@pytest.mark.parametrize("symbolic", [False, True], ids=["fixed", "symbolic"])
@pytest.mark.parametrize("case", OTHERS.values(), ids=OTHERS)
def test_gathers(case, symbolic):
    check(case, symbolic=symbolic, threads=3)


@pytest.mark.parametrize("target", ["avx512", "sse4"])
def test_vectors_of_other_widths_are_transposed(target):
    check(TRANSPOSED, target)


@pytest.mark.parametrize("depth", [3, 7, 8])
def test_the_half_of_a_wide_load_that_is_masked_off_is_not_read(depth):
    """Packing w transposes 16 lanes at a time, under a mask for its rows and one for its depth."""
    check(Case("Gemm<transB=1>(a, w)", a=f32[50, depth], w=f32[9, depth]), "avx2")


def test_positions_beyond_the_integers_of_a_double_are_divided_exactly():
    """A slice of a huge tensor, which is never stored, and whose elements are their columns."""
    case = Case(
        "s = Shape(x); t = Concat<axis=0>(rows, s); e = Expand(x, t); f = Reshape(e, flat)"
        "; Slice(f, start, end)",
        x=f32["W"],
        rows=[2**50],
        flat=[-1],
        start=[2**55],
        end=[2**55 + 100],
    )
    x = np.arange(37, dtype=np.float32)
    (y,) = build_like(None, case.model()).run({"x": x}).values()
    np.testing.assert_array_equal(y, (2**55 + np.arange(100)) % 37)
