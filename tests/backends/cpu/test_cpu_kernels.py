"""Each family of kernels at ragged sizes, with every target's tiles and any number of threads."""

from unittest import mock

import numpy as np
import pytest
from cpu_harness import TARGETS, build_like, check, kinds_of_steps

import tempra
from support.cases import Case, boolean, f16, f32, f64, i8, i64
from tempra.backends.cpu.kernels import loops
from tempra.backends.cpu.kernels.loops import Loops
from tempra.lowering.loops import loop_nest
from tempra.symbolic import dims

PADDED = "Conv<pads=[1,1,1,1]>"
IMAGES = [{"N": 2, "H": 17, "W": 22}, {"N": 1, "H": 3, "W": 5}, {"N": 3, "H": 8, "W": 31}]
LENGTHS = [{"N": 2, "S": 53, "T": 70}, {"N": 1, "S": 1, "T": 1}, {"N": 3, "S": 26, "T": 17}]
ATTEND = """
    t = Transpose<perm=[0,1,3,2]>(k); s = MatMul(q, t); m = Add(s, mask); p = Softmax(m)
    MatMul(p, v)
"""


def heads(length, size):
    return f32["N", 3, length, size]


# The kind of step that must be among those that run, and the case.
FAMILIES = {
    "matmul with an epilogue": (
        "matmul",
        Case(
            "p = MatMul(x, w); q = Add(p, r); Gelu(q)",
            sizes=[{"S": 301}, {"S": 1}, {"S": 7}, {"S": 0}],
            x=f32["S", 37],
            w=f32[37, 107].weight,
            r=f32["S", 107],
        ),
    ),
    "strided convolution": (
        "convolution",
        Case(
            "Conv<pads=[1,2,0,1], strides=[2,1], dilations=[1,2]>(x, w, b)",
            sizes=IMAGES,
            x=f32["N", 11, "H", "W"],
            w=f32[29, 11, 3, 2].weight,
            b=f32[29].weight,
        ),
    ),
    "winograd": (
        "winograd",
        Case(
            f"c = {PADDED}(x, w); Relu(c)",
            sizes=IMAGES,
            x=f32["N", 19, "H", "W"],
            w=f32[43, 19, 3, 3].weight,
        ),
    ),
    "depthwise": (
        "depthwise",
        Case(
            "Conv<group=21, pads=[2,2,2,2], strides=[2,2]>(x, w)",
            sizes=IMAGES,
            x=f32["N", 21, "H", "W"],
            w=f32[21, 1, 5, 5].weight,
        ),
    ),
    "inverted residual": (
        "depthwise chain",
        Case(
            "e = Conv(x, u); s = Sigmoid(e); d = Conv<group=100, pads=[1,1,1,1]>(s, v)"
            "; p = Conv(d, w); Add(p, x)",
            sizes=[{"N": 3, "H": 40, "W": 27}, *IMAGES],
            x=f32["N", 10, "H", "W"],
            u=f32[100, 10, 1, 1].weight,
            v=f32[100, 1, 3, 3].weight,
            w=f32[10, 100, 1, 1].weight,
        ),
    ),
    "attention": (
        "attention",
        Case(
            ATTEND,
            sizes=LENGTHS,
            q=heads("S", 12),
            k=heads("T", 12),
            v=heads("T", 27),
            mask=f32["S", "T"],
        ),
    ),
    "reductions and gathers": (
        "loop",
        Case(
            "g = Gather(x, i); y = Softmax(g); y1 = Softmax<axis=0>(x); y2 = Transpose(x)",
            sizes=LENGTHS,
            x=f32["S", "T"],
            i=i64["N"].between(-1, 1),
        ),
    ),
}

EDGES = {
    "every size of a batched product is free": (
        "matmul",
        Case(
            "MatMul(a, b)",
            sizes=[*LENGTHS, {"N": 2, "S": 3, "T": 0}, {"N": 1, "S": 9, "T": 3001}],
            a=f32["N", "S", "T"],
            b=f32["N", "T", "S"],
        ),
    ),
    "a deep product is taken in slices": (
        "matmul",
        Case("MatMul(x, w)", x=f32["S", 4099], w=f32[4099, 50].weight),
    ),
    "a scaled operand is staged": (
        "matmul",
        Case(
            "z = Mul(x, s); MatMul(z, w)",
            sizes=[{"N": 3}, {"N": 1}],
            x=f32["N", 99, 45],
            s=f32["N", 1, 45],
            w=f32[45, 30].weight,
        ),
    ),
    "transposed half-precision operands": (
        "matmul",
        Case("Gemm<transA=1, transB=1>(a, b)", a=f16[35, "S"], b=f16[26, 35].weight),
    ),
    "a matrix by a vector": ("loop", Case("MatMul(a, b)", a=f32["S", "T"], b=f32["T", 1])),
    "a stem reads planes in place": (
        "convolution",
        Case(
            "Conv<strides=[2,2]>(x, w)",
            sizes=IMAGES,
            x=f32["N", 3, "H", "W"],
            w=f32[10, 3, 3, 3].weight,
        ),
    ),
    "pads follow the size": (
        "convolution",
        Case(
            'Conv<auto_pad="SAME_UPPER", strides=[2,3]>(x, w)',
            sizes=IMAGES,
            x=f32["N", 3, "H", "W"],
            w=f32[16, 3, 7, 4].weight,
        ),
    ),
    "groups in three dimensions": (
        "convolution",
        Case(
            "Conv<group=3, pads=[1,0,1,0,1,1]>(x, w)",
            x=f32["N", 12, 4, "H", "W"],
            w=f32[15, 4, 2, 3, 2],
        ),
    ),
    "a deep window is taken in slices": (
        "convolution",
        Case("Conv<pads=[2,2]>(x, w)", x=f32["N", 700, "S"], w=f32[24, 700, 5].weight),
    ),
    "a widely dilated window in groups, taken in slices": (
        "convolution",
        Case(
            "Conv<group=2, pads=[12,9,12,18], dilations=[12,9], strides=[1,2]>(x, w)",
            sizes=IMAGES,
            x=f32["N", 330, "H", "W"],
            w=f32[58, 165, 3, 4].weight,
        ),
    ),
    "a widely dilated causal window": (
        "convolution",
        Case(
            "Conv<pads=[64,0], dilations=[32]>(x, w)",
            sizes=LENGTHS,
            x=f16["N", 33, "S"],
            w=f16[9, 33, 3].weight,
        ),
    ),
    "volumes take winograd in their last two axes": (
        "winograd",
        Case(
            "c = Conv<pads=[1,1,1,1,1,1]>(x, w); r = Add(c, x)"
            "; Conv<pads=[2,0,1,1,1,0], strides=[2,1,1], dilations=[2,1,1]>(r, v)",
            sizes=IMAGES,
            x=f32["N", 16, "H", "W", 12],
            w=f32[16, 16, 3, 3, 3].weight,
            v=f32[21, 16, 2, 3, 3].weight,
        ),
    ),
    "dilated patches interleave, three outputs to a side": (
        "winograd",
        Case(
            "Conv<pads=[3,2,1,2], dilations=[3,2]>(x, w)",
            sizes=[{"N": 2, "H": 20, "W": 18}, *IMAGES],
            x=f32["N", 48, "H", "W"],
            w=f32[40, 48, 3, 3].weight,
        ),
    ),
    "large images transform their patches a block at a time": (
        "winograd",
        Case(
            f"c = {PADDED}(x, w); d = {PADDED}(c, w); Add(c, d)",
            sizes=[{"N": 2, "H": 70, "W": 61}, *IMAGES],
            x=f32["N", 20, "H", "W"],
            w=f32[20, 20, 3, 3].weight,
        ),
    ),
    "a chain from a stem to a strided, dilated window": (
        "depthwise chain",
        Case(
            f"e = {PADDED}(x, u)"
            "; Conv<group=64, pads=[4,1,3,2], strides=[2,3], dilations=[2,1]>(e, v)",
            sizes=[{"N": 2, "H": 50, "W": 41}, *IMAGES],
            x=f32["N", 3, "H", "W"],
            u=f32[64, 3, 3, 3].weight,
            v=f32[64, 1, 5, 3].weight,
        ),
    ),
    "a chain with no expansion": (
        "depthwise chain",
        Case(
            "d = Conv<group=40, pads=[1,1,1,1]>(x, v); Conv(d, w)",
            sizes=[{"N": 2, "H": 50, "W": 41}, *IMAGES],
            x=f32["N", 40, "H", "W"],
            v=f32[40, 1, 3, 3].weight,
            w=f32[9, 40, 1, 1].weight,
        ),
    ),
    "a wide tensor with another reader is stored": (
        "depthwise",
        Case(
            "e = Conv(x, u); d = Conv<group=64, pads=[1,1,1,1]>(e, v); Add(d, e)",
            x=f32[1, 8, 48, 48],
            u=f32[64, 8, 1, 1].weight,
            v=f32[64, 1, 3, 3].weight,
        ),
    ),
    "causal dilated depthwise": (
        "depthwise",
        Case(
            "t = Transpose<perm=[0,2,1]>(x); Conv<group=16, pads=[6,0], dilations=[2]>(t, w)",
            x=f32["N", "T", 16],
            w=f32[16, 1, 4].weight,
        ),
    ),
    "depthwise pads follow the size": (
        "depthwise",
        Case(
            "t = Transpose<perm=[0,3,1,2]>(x)"
            '; Conv<group=8, auto_pad="SAME_LOWER", strides=[2,2]>(t, w)',
            sizes=IMAGES,
            x=f32["N", "H", "W", 8],
            w=f32[8, 1, 3, 3],
        ),
    ),
    "attention over many keys": (
        "attention",
        Case(
            ATTEND,
            sizes=[
                {"N": 1, "S": 5, "T": 3003},
                {"N": 2, "S": 30, "T": 48},
                {"N": 2, "S": 2, "T": 99},
            ],
            q=heads("S", 8),
            k=heads("T", 8),
            v=heads("T", 24),
            mask=f32["T"],
        ),
    ),
    "pooling reads no padding": (
        "loop",
        Case(
            "y = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1], strides=[2,2]>(x)"
            "; y1 = AveragePool<kernel_shape=[4,5], pads=[1,2,2,1]>(x)",
            x=f32["N", 5, "H", "W"],
        ),
    ),
    "narrow and wide elements": (
        "loop",
        Case(
            "y = Concat<axis=1>(a, a); y1 = Where(c, d, e); y2 = Not(c); y3 = ReduceMax(a)",
            a=i8["S", "T"],
            c=boolean["S", "T"],
            d=f64["T"],
            e=f64["S", 1],
        ),
    ),
    "a concatenation goes piece by piece": (
        "loop",
        Case(
            "c = Concat<axis=1>(a, b, a, d); Relu(c)",
            a=f32["S", 19],
            b=f32["S", 1],
            d=f32["S", "T"],
        ),
    ),
    "a result in planes is transposed afterwards": (
        "loop",
        Case("Conv(x, w)", sizes=IMAGES, x=f32["N", 4, "H", "W"], w=f32[21, 4, 1, 1].weight),
    ),
    "negative indices wrap around": (
        "loop",
        Case('Pad<mode="wrap">(x, pads)', x=f32["H", "W"], pads=[2, 4, 1, 3]),
    ),
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("kind", "case"), FAMILIES.values(), ids=FAMILIES)
def test_every_targets_tiles(kind, case, target):
    assert kind in kinds_of_steps(check(case, target))


@pytest.mark.parametrize("symbolic", [False, True], ids=["fixed", "symbolic"])
@pytest.mark.parametrize(("kind", "case"), EDGES.values(), ids=EDGES)
def test_edges(kind, case, symbolic):
    assert kind in kinds_of_steps(check(case, symbolic=symbolic, threads=3))


@pytest.mark.parametrize(("kind", "case"), FAMILIES.values(), ids=FAMILIES)
def test_fixed_sizes(kind, case):
    assert kind in kinds_of_steps(check(case, symbolic=False))


@pytest.mark.parametrize(("kind", "case"), FAMILIES.values(), ids=FAMILIES)
def test_results_do_not_depend_on_the_number_of_threads(kind, case, tmp_path):
    rng, sizes = np.random.default_rng(0), {"N": 5, "S": 1000, "T": 90, "H": 45, "W": 38}
    feeds = {name: x.draw(rng, sizes) for name, x in case.inputs.items()}
    profile = {dim: (0, size, None) for dim, size in case.sizes[0].items() if dim in sizes}
    alone = build_like(None, case.model(), threads=1, profiles=[profile])
    alone.save(tmp_path / "engine")
    for threads in (2, 7, 64):
        results = tempra.load(tmp_path / "engine", threads=threads).run(feeds)
        np.testing.assert_equal(results, alone.run(feeds))


@pytest.mark.parametrize(("target", "elf_machine"), [("avx512", 62), ("neon", 183)])
@pytest.mark.parametrize(("kind", "case"), FAMILIES.values(), ids=FAMILIES)
def test_cross_compiles(kind, case, target, elf_machine):
    binaries = tempra.build(case.model(symbolic=False), target=target)._program.code.binaries
    assert {int.from_bytes(binary[18:20], "little") for binary in binaries} == {elf_machine}


def test_an_unknown_target_is_named():
    with pytest.raises(tempra.Error, match="did you mean 'avx512'"):
        tempra.build(Case("Relu(x)", x=f32[3]).model(), target="avx-512")


def test_a_normalization_before_a_product_reduces_each_plane_once():
    tensors = {"x": f32["N", 20, 9, 7], "s": f32[20].weight, "w": f32[5, 20, 1, 1].weight}
    with mock.patch.object(Loops, "emit", autospec=True, side_effect=Loops.emit) as emit:
        check(Case("n = InstanceNormalization(x, s, s); Conv(n, w)", **tensors))
    formulas = [call.args[0].result.values for call in emit.call_args_list]
    assert any(values.reductions for values in formulas)
    assert not any(values.repeats_reductions for values in formulas)


def test_a_padded_copy_is_named_after_its_convolution():
    case = Case(
        "Conv<pads=[1,1,1,1], strides=[2,2]>(x, w)",
        x=f32[1, 16, 9, 9],
        w=f32[16, 16, 3, 3].weight,
    )
    steps = check(case)._program.code.steps
    assert steps[0].kind == "loop"
    assert {step.nodes for step in steps} == {("Conv 'node0'",)}


@pytest.mark.parametrize(
    ("target", "side", "tactic"),
    [("avx2", 6, "patches of 2"), ("avx512", 6, "6x64"), ("avx512", 10, "patches of 2")],
)
def test_winograd_pays_for_its_larger_weights_only_with_enough_patches(target, side, tactic):
    case = Case("Conv<pads=[0,1,2,1]>(x, w)", x=f32[1, 48, side, side], w=f32[64, 48, 3, 3].weight)
    steps = check(case, target)._program.code.steps
    assert any(step.launches[0].tactic.startswith(tactic) for step in steps)


@pytest.mark.parametrize("colours", [2, 3])
def test_few_planes_are_interleaved(colours):
    check(
        Case(
            "t = Transpose<perm=[0,2,3,1]>(x); Neg(t)", sizes=IMAGES, x=f32["N", colours, "H", "W"]
        )
    )


@pytest.mark.parametrize("target", ["avx512", "sse4"])
def test_a_widely_dilated_convolution_neither_copies_nor_multiplies_its_padding(target):
    case = Case(
        "e = Conv(x, u); Conv<pads=[12,12,12,12], dilations=[12,12]>(e, w)",
        sizes=[{"N": 1, "H": 96, "W": 96}, *IMAGES],  # The optimum has little padding.
        x=f32["N", 3, "H", "W"],
        u=f32[40, 3, 1, 1].weight,
        w=f32[17, 40, 3, 3].weight,
    )
    first, second, *_ = check(case, target)._program.code.steps
    assert first.kind == "matmul"
    assert "padding skipped" in second.launches[0].tactic


@pytest.mark.parametrize("symbolic", [False, True], ids=["fixed", "symbolic"])
def test_a_group_normalization_with_channels_last_gathers_no_pixels(symbolic):
    case = Case(
        "c = Conv(x, u); r = Reshape(c, groups); n = InstanceNormalization(r, s, b)"
        "; shape = Shape(c); m = Reshape(n, shape); t = Sigmoid(m); Conv(t, w)",
        sizes=[{"N": 2, "H": 40, "W": 37}, *IMAGES],
        x=f32["N", 4, "H", "W"],
        u=f32[30, 4, 1, 1].weight,
        groups=[0, 6, -1],
        s=f32[6].weight,
        b=f32[6].weight,
        w=f32[5, 30, 1, 1].weight,
    )
    with mock.patch.object(Loops, "emit", autospec=True, side_effect=Loops.emit) as emit:
        check(case, symbolic=symbolic, threads=3)
    formulas = [loop_nest(call.args[0].result).store.values for call in emit.call_args_list]
    first = next(values for values in formulas if values.reductions)
    assert {dims.stride(load.offset, first.axes[-1]) for load in first.loads} == {1}


def test_a_gather_that_every_row_repeats():
    case = Case(
        "e = Expand(s, wide); r = Reshape(e, flat); Mul(x, r)",
        sizes=[{"N": 3, "S": 900}, {"N": 1, "S": 1}, {"N": 2, "S": 0}],
        x=f32["N", "S", 35],
        s=f32["N", 7, 1],
        wide=[1, 7, 5],
        flat=[0, 1, 35],
    )
    with mock.patch.object(loops, "_with_tables", side_effect=loops._with_tables) as with_tables:
        check(case, threads=3)
    assert with_tables.called
