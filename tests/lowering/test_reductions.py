"""Long reductions are split into chunks that follow the layout in memory."""

import numpy as np
import pytest

from support.cases import Case, assert_close, build, f32, i64, onnx_runtime
from support.kernels import scheduled
from support.marks import on_gpus

pytestmark = pytest.mark.usefixtures("short_rows")
IMAGES, ROWS = [{"N": 2, "H": 7, "W": 11}, {"N": 1, "H": 1, "W": 2}], [{"S": 2100}, {"S": 3}]
CONV = {"x": f32["N", 8, "H", "W"], "w": f32[24, 8, 1, 1].weight, "sizes": IMAGES}
AFFINE = {"g": f32[24].between(0.5, 2).weight, "b": f32[24].weight}

# Each case, with how many kernels run beside its products.
CASES = {
    "group norm of channels that lie last": (
        3,
        Case("c = Conv(x, w); y = GroupNormalization<num_groups=4>(c, g, b)", **CONV, **AFFINE),
    ),
    "instance norm": (
        3,
        Case("c = Conv(x, w); y = InstanceNormalization(c, g, b)", **CONV, **AFFINE),
    ),
    "mean of an image": (2, Case("c = Conv(x, w); y = GlobalAveragePool(c)", **CONV)),
    "layer norm under a large mean": (
        3,
        Case("LayerNormalization(x, g)", x=f32[2, "S"].between(20, 24), g=1.5, sizes=ROWS),
    ),
    "RMS norm": (3, Case("RMSNormalization(x, g)", opset=23, x=f32[2, "S"], g=[1.5], sizes=ROWS)),
    "softmax": (3, Case("Softmax(x)", x=f32[2, "S"].between(-50, 50), sizes=ROWS)),
    "sum of integers": (2, Case("ReduceSum(x)", x=i64[2, "S"], sizes=[*ROWS, {"S": 0}])),
    "maximum over axes that lie apart, of a transposed tensor": (
        2,
        Case(
            "t = Transpose<perm=[3,2,0,1,4]>(x); y = ReduceMax(t, axes)",
            x=f32[2, "S", 3, 4, 5],
            axes=[3, 4],
            sizes=[{"S": 40}],
        ),
    ),
}
cases = pytest.mark.parametrize(("loops", "case"), CASES.values(), ids=CASES)


@pytest.fixture
def short_rows(monkeypatch):
    monkeypatch.setattr("tempra.lowering.reductions.LONGEST_ROW", 256)
    monkeypatch.setattr("tempra.lowering.reductions.LONGEST_COLUMN", 32)


@cases
def test_takes_the_expected_kernels(loops, case):
    kernels = scheduled(case, "cuda", symbolic=True)
    assert sum(not kernel.operands for kernel in kernels) == loops


@cases
@on_gpus
def test_matches_onnx_runtime(loops, case, backend):
    case.check(backend)


LONG = [{"S": 70001}, {"S": 3}]
ON_THE_CPU = {
    "a few long sums": Case("ReduceMean(x, axes)", x=f32[2, "S"], axes=[1], sizes=LONG),
    "a few long norms": Case("LayerNormalization(x, g)", x=f32[2, "S"], g=1.5, sizes=LONG),
    "the range of a tensor": Case("y, s, z = DynamicQuantizeLinear(x)", x=f32["S"], sizes=LONG),
    "one group of channels that lie last": Case(
        "c = Conv(x, w); y = GroupNormalization<num_groups=1>(c, g, b)", **CONV, **AFFINE
    ),
}


@pytest.mark.parametrize("case", ON_THE_CPU.values(), ids=ON_THE_CPU)
def test_the_cpu_splits_what_one_kernel_would_do_slowly(case):
    assert sum(not kernel.operands for kernel in scheduled(case, "cpu", symbolic=True)) > 1
    case.check("cpu")


@on_gpus
def test_a_chunk_of_masked_scores_adds_nothing_to_a_softmax(backend):
    _, case = CASES["softmax"]
    model, feeds = case.model(symbolic=False), case.feeds()
    feeds["x"][0, :2000] = -np.inf
    assert_close(build(model, backend).run(feeds), onnx_runtime(model, feeds))


def test_a_layer_norm_of_merged_patches_stays_one_kernel():
    case = Case(
        "t = Transpose<perm=[0,2,1,3]>(x); r = Reshape(t, rows); y = LayerNormalization(r, g)",
        x=f32[8, 2, 8, 64],
        rows=[64, 128],
        g=f32[128].weight,
    )
    assert len(scheduled(case, "cuda")) == 1


def test_a_layer_norm_before_a_strided_convolution_is_computed_once():
    case = Case(
        "n = LayerNormalization(x, g); t = Transpose<perm=[0,3,1,2]>(n)\n"
        "y = Conv<strides=[2,2]>(t, w)",
        x=f32[2, 8, 8, 24],
        g=f32[24].weight,
        w=f32[8, 24, 2, 2].weight,
    )
    assert not any(x.repeats_reductions for k in scheduled(case, "cuda") for x in k.formulas)
