"""Producers write straight into a Concat's slices, and a scatter changes its input in place."""

import pytest

import tempra
from support.cases import Case, f32, i64
from support.kernels import scheduled
from tempra.lowering.kernels import LoopKernel
from tempra.symbolic.buffer import Role

IMAGE, SIZES = f32["N", 16, "H", "W"], [{"N": 2, "H": 4, "W": 6}, {"N": 1, "H": 2, "W": 2}]
SAME, ROWS = "<pads=[1,1,1,1]>", [{"S": 5}, {"S": 0}]


def pointwise(filters, channels):
    return f32[filters, channels, 1, 1].weight


# Each case, with the number of copies that are left after its first product.
CASES = {
    "two branches": (
        0,
        Case(
            "a = Conv(x, u); b = Conv(x, v); c = Concat<axis=1>(a, b); y = Conv(c, w)",
            x=IMAGE,
            u=pointwise(8, 16),
            v=pointwise(24, 16),
            w=pointwise(4, 32),
            sizes=SIZES,
        ),
    ),
    "halves of one tensor, then a residual of the second": (
        0,
        Case(
            "t = Conv(x, u); a, b = Split<axis=1, num_outputs=2>(t); h = Conv(b, v)\n"
            "r = Add(h, b); c = Concat<axis=1>(a, b, r); y = Conv(c, w)",
            x=IMAGE,
            u=pointwise(16, 16),
            v=pointwise(8, 8),
            w=pointwise(4, 24),
            sizes=SIZES,
        ),
    ),
    "halves in the other order are copied": (
        2,
        Case(
            "t = Conv(x, u); a, b = Split<axis=1, num_outputs=2>(t); r = Conv(b, v)\n"
            "c = Concat<axis=1>(b, a, r); y = Conv(c, w)",
            x=IMAGE,
            u=pointwise(16, 16),
            v=pointwise(8, 8),
            w=pointwise(4, 24),
            sizes=SIZES,
        ),
    ),
    "a dense block": (
        0,
        Case(
            "a = Conv(x, u); b = Conv(a, v); c = Concat<axis=1>(a, b); d = Conv(c, u)\n"
            "e = Concat<axis=1>(a, b, d); y = Conv(e, w)",
            x=IMAGE,
            u=pointwise(8, 16),
            v=pointwise(8, 8),
            w=pointwise(4, 24),
            sizes=SIZES,
        ),
    ),
    "a skip connection beside an upsampled tensor": (
        1,
        Case(
            "s = Conv(x, u); d = Conv<strides=[2,2]>(s, v); r = Resize(d, , twice)\n"
            "c = Concat<axis=1>(r, s); y = Conv(c, w)",
            x=f32["N", 16, 4, 6],
            u=pointwise(16, 16),
            v=f32[8, 16, 2, 2].weight,
            twice=[1.0, 1.0, 2.0, 2.0],
            w=pointwise(4, 24),
            sizes=SIZES,
        ),
    ),
    "one tensor twice": (
        1,
        Case(
            "a = MatMul(x, u); c = Concat<axis=1>(a, a); y = MatMul(c, w)",
            x=f32["S", 16],
            u=f32[16, 8].weight,
            w=f32[16, 4].weight,
            sizes=ROWS,
        ),
    ),
    "along a free axis": (
        0,
        Case(
            "a = MatMul(x, u); b = MatMul(a, v); c = Concat<axis=0>(a, b); y = MatMul(c, v)",
            x=f32["S", 16],
            u=f32[16, 8].weight,
            v=f32[8, 8].weight,
            sizes=ROWS,
        ),
    ),
}
SCATTER = "a = MatMul(x, w); s = ScatterND(a, at, new)\n"
TENSORS = {"x": f32[6, 8], "w": f32[8, 8].weight, "at": i64[1, 1].between(0, 6), "new": f32[1, 8]}
cases = pytest.mark.parametrize(("copies", "case"), CASES.values(), ids=CASES)


def _has_activation(buffers):
    return any(buffer.role is Role.ACTIVATION for buffer in buffers)


def copies_in(kernels):
    loops = (kernel for kernel in kernels if isinstance(kernel, LoopKernel))
    return sum(_has_activation(loop.reads) and _has_activation(loop.writes) for loop in loops)


@cases
@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("symbolic", [False, True])
def test_pieces_are_not_copied(copies, case, device, symbolic):
    assert copies_in(scheduled(case, device, symbolic=symbolic)) == copies


@cases
def test_matches_onnx_runtime(copies, case, backend):
    case.check(backend, precision="fp32" if backend == "cpu" else "fp16")


def test_windows_read_and_write_slices(backend):
    Case(
        f"a = Conv{SAME}(x, u); b = Conv{SAME}(a, u); d = Conv<group=16, pads=[1,1,1,1]>(b, v)\n"
        f"c = Concat<axis=1>(a, b, d); y = Conv{SAME}(c, w)",
        x=IMAGE,
        u=f32[16, 16, 3, 3].weight,
        v=f32[16, 1, 3, 3].weight,
        w=f32[16, 48, 3, 3].weight,
        sizes=[{"N": 1, "H": 8, "W": 9}],
    ).check(backend)


@pytest.mark.parametrize(
    ("rest", "copies"), [("y = MatMul(s, w)", 0), ("t = MatMul(s, w); y = Add(t, a)", 1)]
)
def test_a_scatter_is_in_place_unless_its_input_is_needed_later(rest, copies, backend):
    case = Case(SCATTER + rest, **TENSORS)
    assert copies_in(scheduled(case, "cpu")) == copies
    case.check(backend)


def test_the_pass_can_be_skipped():
    _, case = CASES["two branches"]
    assert len(scheduled(case, "cuda", skip=["write_in_place"])[-1].a.loads) == 2
    assert len(scheduled(case, "cuda")[-1].a.loads) == 1
    with pytest.raises(tempra.Error, match="there is no rewrite 'stage_operands'"):
        scheduled(case, "cuda", skip=["stage_operands"])
