"""Products that would leave most lanes of a tile idle: narrow groups, and few filters."""

import numpy as np
import pytest
from cpu_harness import build_like, check, kinds_of_steps
from test_cpu_kernels import IMAGES

from support.cases import Case, f16, f32, onnx_runtime
from tempra.api.view import EngineView

CHANNELS_LAST = "t = Transpose<perm=[0,3,1,2]>(x)"

# The tactic that must be among those that run on any machine, and the case.
FEW_CHANNELS = {
    "groups that end inside a vector": (
        "groups of 2",
        Case(
            "c = Conv<group=11, pads=[1,2,0,1], strides=[1,2]>(x, w, b); Relu(c)",
            sizes=IMAGES,
            x=f32["N", 22, "H", "W"],
            w=f32[22, 2, 3, 3].weight,
            b=f32[22].weight,
        ),
    ),
    "dilated groups whose weights are an input": (
        "groups of 4",
        Case(
            "Conv<group=5, pads=[4,0], dilations=[2]>(x, w)", x=f16["N", 20, "S"], w=f16[20, 4, 3]
        ),
    ),
    "two filters for each channel": (
        "depthwise",
        Case(
            "Conv<group=11, pads=[2,2,2,2], strides=[2,2]>(x, w)",
            sizes=IMAGES,
            x=f32["N", 11, "H", "W"],
            w=f32[22, 1, 5, 5].weight,
        ),
    ),
    "two filters into planes": (
        "dot products",
        Case(
            "c = Conv<pads=[1,1,1,1]>(x, w, b); Tanh(c)",
            sizes=IMAGES,
            x=f32["N", 37, "H", "W"],
            w=f32[2, 37, 3, 3].weight,
            b=f32[2].weight,
        ),
    ),
    "one filter for each group": (
        "dot products",
        Case(
            f"{CHANNELS_LAST}; Conv<group=3, pads=[0,1,2,0], strides=[2,1]>(t, w)",
            sizes=IMAGES,
            x=f32["N", "H", "W", 81],
            w=f32[3, 27, 3, 2],
        ),
    ),
    "two columns of a free depth": (
        "dot products",
        Case(
            "p = MatMul(a, b); Add(p, r)",
            sizes=[{"N": n, "S": s, "T": t} for n, s, t in [(2, 101, 203), (1, 1, 1), (3, 5, 0)]],
            a=f32["N", "S", "T"],
            b=f32["N", "T", 2],
            r=f32["S", 2],
        ),
    ),
    "queries against a corpus": (
        "dot products",
        Case(
            "p = Gemm<transB=1>(q, corpus); Sigmoid(p)",
            sizes=[{"S": 150}, {"S": 1}],
            q=f32[2, 99],
            corpus=f32["S", 99],
        ),
    ),
}


def tactics_of(engine):
    return {
        x.tactic or step.kind
        for step in EngineView(engine).program.code.steps
        for x in step.launches
    }


@pytest.mark.parametrize(
    ("target", "symbolic"), [("avx512", True), ("avx2", False), ("sse4", True)]
)
@pytest.mark.parametrize(("tactic", "case"), FEW_CHANNELS.values(), ids=FEW_CHANNELS)
def test_matches_onnx_runtime(tactic, case, target, symbolic):
    assert tactic in tactics_of(check(case, target, symbolic, threads=3))


@pytest.mark.parametrize(("target", "group"), [("avx512", 16), ("avx512", 8), ("avx2", 8)])
def test_a_bottleneck_of_groups_is_one_chain(target, group):
    case = Case(
        f"e = Conv(x, u); g = Conv<group={96 // group}, pads=[1,1,1,1]>(e, v); Conv(g, w)",
        sizes=[{"N": 2, "H": 40, "W": 27}, *IMAGES],
        x=f32["N", 10, "H", "W"],
        u=f32[96, 10, 1, 1].weight,
        v=f32[96, group, 3, 3].weight,
        w=f32[20, 96, 1, 1].weight,
    )
    steps = EngineView(check(case, target)).program.code.steps
    assert [step.kind for step in steps if step.kind != "loop"] == ["depthwise chain"]


@pytest.mark.parametrize("target", ["avx512", "avx2"])
@pytest.mark.parametrize("columns", [3, 4, 7])
def test_any_few_columns(columns, target):
    check(Case("MatMul(a, w)", a=f32["S", 301], w=f32[301, columns].weight), target)


@pytest.mark.parametrize(("channels", "filters"), [(1, 3), (2, 4), (2, 6)])
def test_groups_with_more_filters_than_channels(channels, filters):
    x, w = f32["N", 5 * channels, "H", "W"], f32[5 * filters, channels, 3, 3].weight
    case = Case("Conv<group=5, pads=[1,1,1,1]>(x, w)", sizes=IMAGES, x=x, w=w)
    assert "depthwise" in kinds_of_steps(check(case, "avx512"))


def test_free_queries_leave_a_corpus_unpacked():
    sizes = [{"S": 9, "T": 300}, {"S": 70, "T": 3}, {"S": 0, "T": 5}]
    case = Case("Gemm<transB=1>(q, corpus)", sizes=sizes, q=f32["S", 67], corpus=f32["T", 67])
    steps = EngineView(check(case)).program.code.steps
    readers = [x.kind for x in steps if "name='corpus'" in repr(x.launches[0].arguments)]
    assert readers == ["matmul"]


def test_a_nan_stays_in_its_group():
    case = Case(
        "Conv<group=8, pads=[1,1,1,1]>(x, w)", x=f32[1, 32, 9, 9], w=f32[32, 4, 3, 3].weight
    )
    model, feeds = case.model(), case.feeds(0)
    feeds["x"][0, 5, 4, 4] = np.nan
    (actual,) = build_like(None, model).run(feeds).values()
    spoiled = np.zeros(actual.shape, bool)
    spoiled[0, 4:8, 3:6, 3:6] = True
    np.testing.assert_array_equal(np.isnan(actual), spoiled)
    (expected,) = onnx_runtime(model, feeds).values()
    np.testing.assert_allclose(actual[~spoiled], expected[~spoiled], atol=1e-4)
