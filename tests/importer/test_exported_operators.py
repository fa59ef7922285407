"""Operators as exporters write them, where that is not quite what the standard says."""

import numpy as np
import onnx
import pytest

import tempra
from support.cases import Case, assert_close, boolean, build, f16, f32, i64, onnx_runtime
from tempra.graph import primitives as p

X, IMAGE = f32["N", "S"], f32["N", 3, "H", "W"]
INT32_MAX, INT64_MAX = 2**31 - 1, 2**63 - 1

CASES = {
    "ties in a nearest resize": Case(
        'to = Shape(z); y0 = Resize(x, , , to); y1 = Resize<nearest_mode="round_prefer_ceil", '
        'coordinate_transformation_mode="asymmetric">(x, , , to)',
        x=f32["H", "W"],
        z=f32["S", "T"],
        sizes=[{"H": 14, "W": 20, "S": 19, "T": 26}, {"H": 22, "W": 28, "S": 13, "T": 24}],
    ),
    "sizes from scales are rounded as float32": Case(
        'y0 = Resize<mode="linear">(x, , by); y1 = Resize(x, , odd)',
        x=f32["H", "W"],
        by=[0.7, 1.3],
        odd=[1.05, 0.3183099],
        sizes=[{"H": 10, "W": 90}, {"H": 20, "W": 10}, {"H": 60, "W": 710}],
    ),
    "a backward slice to the largest integer": Case(
        "y0 = Slice(x, back, end, one, back); y1 = Slice(x, one, short, one, back)",
        x=X,
        back=[-1],
        one=[1],
        end=[INT64_MAX],
        short=[INT32_MAX],
    ),
    "a backward slice to an end from data": Case(
        "Slice(x, back, end, back, back)", x=X, back=[-1], end=i64[1].between(INT32_MAX, 2**31)
    ),
    "an empty list of axes to squeeze": Case("Squeeze(x, no)", x=f32[3, 1, 5, 1], no=np.int64([])),
    "squeezing free axes": Case(
        "rows = Squeeze(x); y = MatMul(rows, w)", x=f32["N", 1, "S", 4], w=f32[4, 3].weight
    ),
    "a squeezed batch of one before a Gemm": Case(
        "rows = Squeeze(x); y = Gemm(rows, w, b)",
        x=f32["N", 4, 1],
        w=f32[4, 3].weight,
        b=f32[3].weight,
        sizes=[{"N": 3}, {"N": 1}],
    ),
    "an empty auto_pad": Case(
        'y0 = Conv<auto_pad="">(x, w); y1 = ConvTranspose<auto_pad="">(x, w)',
        x=IMAGE,
        w=f32[3, 3, 2, 2].weight,
    ),
    "the first MeanVarianceNormalization": Case(
        "y0 = MeanVarianceNormalization(x)\n"
        "y1 = MeanVarianceNormalization<across_channels=1, normalize_variance=0>(x)",
        x=IMAGE,
        opset=8,
    ),
    "any number of axes to reduce": Case(
        "y0 = ReduceSum(x, axes); y1 = ReduceMax<noop_with_empty_axes=1>(x, axes)",
        x=f32[2, 3, 4],
        axes=i64["N"].between(-2, 2),
        sizes=[{"N": 1}, {"N": 0}, {"N": 2}],
    ),
    "no stash type": Case("LayerNormalization<stash_type=0>(x, g)", x=f32["N", 8], g=f32[8].weight),
    "a note from the exporter": Case('Relu<__origin="layer 3">(x)', x=X),
    "retired operators": Case(
        "y0 = ImageScaler<scale=0.5, bias=[-0.4,0.5,1.0]>(x); y1 = Affine<alpha=2.0, beta=1.0>(x)\n"
        "y2 = Crop<border=[1,2,0,1]>(x); y3 = Crop<border=[2,1,0,0], scale=[4,3]>(x)\n"
        "y4 = ScaledTanh<alpha=2.0, beta=0.5>(x); y5 = ParametricSoftplus<alpha=2.0, beta=0.5>(x)\n"
        "y6 = Scale<scale=3.0>(x); y7 = DynamicSlice(x, one, back, back)",
        x=IMAGE,
        one=[1],
        back=[-1],
        opset=7,
    ),
    "directions with their own activations": Case(
        'y0, y1 = RNN<hidden_size=4, direction="bidirectional", activations=["Relu","Tanh"]>'
        "(x, w, r)",
        x=f32["H", "N", 3],
        w=f32[2, 4, 3].weight,
        r=f32[2, 4, 4].weight,
    ),
}


@pytest.mark.parametrize("symbolic", [False, True], ids=["fixed", "symbolic"])
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_matches_onnx_runtime(case, symbolic, backend):
    case.check(backend, symbolic)


def atan2_as_exported(tensor):
    return Case(
        "slope = Div(im, re); a = Atan(slope); above = Greater(im, zero); up = Add(a, pi)\n"
        "down = Sub(a, pi); turned = Where(above, up, down); left = Less(re, zero)\n"
        "y = Where(left, turned, a)",
        im=tensor["N", 1],
        re=tensor["S"],
        zero=np.zeros((), tensor.dtype),
        pi=np.full(1, np.pi, tensor.dtype),
    )


@pytest.mark.parametrize("tensor", [f32, f16], ids=["float32", "float16"])
def test_an_exported_atan2_is_right_on_the_axes(tensor, backend):
    values = np.array([0, -0.0, 1, -1, 0.3, -7, np.inf, -np.inf, np.nan], tensor.dtype)
    engine = build(atan2_as_exported(tensor).model(), backend)
    found = engine.run({"im": values[:, None], "re": values})
    assert_close(found, {"y": np.arctan2(values[:, None], values)})


def test_a_formula_that_only_resembles_atan2_is_left_alone():
    case = atan2_as_exported(f32)
    case.tensors["pi"] = 3.0
    case.check_meaning()


def test_a_computed_zero_in_a_shape_is_never_misread():
    case = Case(
        "n = Shape(z); rest = Shape<start=1>(x); to = Concat<axis=0>(n, rest); y = Reshape(x, to)",
        x=f32["N", "S", 3],
        z=f32["T"],
        sizes=[{"N": 2, "S": 0, "T": 5}, {"N": 2, "S": 0, "T": 0}],
    )
    engine = build(case.model(), "cpu")
    assert_close(engine.run(case.feeds(0)), onnx_runtime(case.model(), case.feeds(0)))
    with pytest.raises(tempra.Error, match=r"'node3'.*\[2, 0, 3\] to \[0, 0, 3\] is ambiguous"):
        engine.run(case.feeds(1))


def test_a_plugin_takes_a_number_written_as_a_list_of_one():
    def detections(coding):
        case = Case(
            "y0, y1, y2, y3 = EfficientNMS_TRT<score_threshold=0.1, iou_threshold=0.5, "
            "max_output_boxes=4>(boxes, scores)",
            boxes=f32[1, 6, 4].between(1, 9),
            scores=f32[1, 6, 1].between(0, 1),
        )
        model = case.model()
        model.graph.node[0].attribute.append(onnx.helper.make_attribute("box_coding", coding))
        return build(model, "cpu").run(case.feeds())

    assert_close(detections([1]), detections(1))


def test_attention_gives_zeros_for_a_masked_row_and_nan_for_a_nan(backend):
    heads = f32[1, 2, "S", 8]
    case = Case("Attention(q, k, v, m)", q=heads, k=heads, v=heads, m=boolean["S", "S"], opset=23)
    feeds = case.feeds() | {"m": np.arange(49).reshape(7, 7) >= 7}
    feeds["k"][0, 0, 2, 1] = np.nan
    y = build(case.model(), backend).run(feeds)["y"]
    assert not y[:, :, 0].any()
    assert np.isnan(y[0, 0, 1:]).all()
    assert np.isfinite(y[0, 1]).all()


@pytest.mark.parametrize("rounding", ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])
@pytest.mark.parametrize("mode", ["half_pixel", "asymmetric", "align_corners"])
def test_a_nearest_resize_by_whole_factors(mode, rounding):
    attributes = f'coordinate_transformation_mode="{mode}", nearest_mode="{rounding}"'
    Case(f"Resize<{attributes}>(x, , by)", x=X, by=[2.0, 3.0]).check_meaning()


def test_repeating_pixels_takes_no_indices(backend):
    case = Case(
        "old = Shape(x); new = Mul(old, times); y0 = Resize(x, , , new)\n"
        'y1 = Resize<coordinate_transformation_mode="asymmetric", nearest_mode="floor">(x, , by)',
        x=IMAGE,
        times=[1, 1, 2, 3],
        by=[1.0, 1.0, 2.0, 2.0],
    )
    case.check(backend)
    assert not any(isinstance(value.op, p.Gather) for value in case.optimized_graph())


@pytest.mark.parametrize(
    "energy",
    [
        "s = Mul(x, x); m = ReduceMean(s, last)",
        "s = Pow(x, two); m = ReduceMean(s, last)",
        "s = Mul(x, x); m = AveragePool<kernel_shape=[8]>(s)",
    ],
)
def test_a_float16_models_norm_keeps_squares_beyond_its_range(energy):
    constants = {"last": [-1], "two": 2.0}
    used = {name: x for name, x in constants.items() if name in energy}
    model = Case(f"{energy}; r = Sqrt(m); Div(x, r)", x=f16[1, "S", 8], **used).model()
    x = np.random.default_rng(0).normal(0, 400, (1, 3, 8)).astype("f2")
    (y,) = build(model, "cpu").run({"x": x}).values()
    wanted = x / np.sqrt(np.square(x, dtype="f4").mean(-1, keepdims=True))
    np.testing.assert_allclose(y, wanted, rtol=2e-3)


def test_an_operator_that_is_newer_than_the_opset_is_told_its_own():
    case = Case("RMSNormalization(x, gain)", x=f32[2, 4], gain=f32[4], opset=21)
    with pytest.raises(tempra.Error, match=r"RMSNormalization.*opset 21.*from opset 23 on"):
        build(case.model(), "cpu")


def test_an_operator_that_lacks_its_domain_is_told_which():
    with pytest.raises(tempra.Error, match=r"QuickGelu.*needs the domain 'com\.microsoft'"):
        build(Case("QuickGelu(x)", x=X).model(), "cpu")
