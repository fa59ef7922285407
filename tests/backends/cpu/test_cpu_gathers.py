"""Loop kernels that would gather their elements, at ragged sizes and against unmapped pages."""

from unittest import mock

import pytest
from cpu_harness import check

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
