"""Operators that sort, scatter or select, and sizes that come from data."""

import numpy as np
import pytest

import tempra
from support.cases import (
    Case,
    assert_close,
    boolean,
    build,
    f16,
    f32,
    f64,
    i8,
    i32,
    i64,
    onnx_runtime,
)
from tempra.backends.cuda.kernels import sorting

LONG = [{"N": 2, "S": 700}, {"N": 1, "S": 257}, {"N": 1, "S": 3}]
FEW = [{"N": 2, "S": 3, "T": 9}]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
NMS = {"boxes": f32["N", "T", 4].between(10, 40), "scores": f32["N", 2, "T"].between(0, 1)}

CASES = {
    "top k with ties": Case("y, y1 = TopK<axis=0>(x, k)", x=i32["T", 3].between(0, 4), k=[4]),
    "smallest k, chosen at run time": Case(
        "y, y1 = TopK<largest=0>(x, k)", x=f32["N", "T"], k=i64[1].between(1, 6)
    ),
    "top k of old": Case("y, y1 = TopK<k=2>(x)", opset=9, x=f32["N", 5]),
    "a whole long row is sorted": Case(
        "k = Shape<start=1>(x); y, y1 = TopK(x, k)", sizes=LONG, x=i64["N", "S"]
    ),
    "running sums": Case(
        "y = CumSum(x, last); y1 = CumSum<exclusive=1, reverse=1>(x, first)",
        x=f64["N", "T"], last=-1, first=0,
    ),
    "a long running sum is exact": Case(
        "CumSum(x, last)", sizes=[{"S": 40}, {"S": 3000}], x=i64[2, "S"].between(0, 2**50), last=1
    ),
    "running sums along a run-time axis": Case(
        "CumSum<reverse=1>(x, axis)", x=f16["N", 3, 4], axis=i32.between(-3, 3)
    ),
    "scatter with repeats": Case(
        """y = ScatterElements<axis=1, reduction="add">(x, at, new)
        y1 = ScatterElements<axis=1, reduction="mul">(x, at, new)""",
        x=f32["N", 5], at=i64["N", "S"].between(-5, 5), new=f32["N", "S"],
    ),
    "scatter of whole rows": Case(
        'y = ScatterND<reduction="max">(x, at, new); y1 = ScatterND(x, once, few)',
        x=i8[4, 3, "T"], at=i64["S", 2].between(-3, 3), new=i8["S", "T"],
        once=[[3], [0]], few=i8[2, 3, "T"],
    ),
    "unpooling": Case(
        "MaxUnpool<kernel_shape=[2, 2], strides=[2, 2]>(x, at)",
        x=f32[1, 1, 2, 2], at=[[[[5, 7], [13, 10]]]],
    ),
    "non-zero places": Case("y = NonZero(x); y1 = Transpose(y)", x=boolean["N", 3, "S"]),
    "no non-zero places": Case(
        "at = NonZero(x); y = Transpose(at); y1 = GatherND(x, y)", x=i32["N", 3].between(0, 1)
    ),
    "compress": Case(
        "y = Compress<axis=1>(x, keep); y1 = Compress(x, keep); y2 = Softmax(y1)",
        x=f32["N", "T"], keep=boolean["T"],
    ),
    "unique elements": Case("y, y1, y2, y3 = Unique(x)", x=i64["N", "S"].between(0, 9)),
    "unique slices as they come": Case(
        "y, y1, y2, y3 = Unique<axis=1, sorted=0>(x)", x=i8[3, "T"].between(-1, 1)
    ),
    "suppression": Case(
        "NonMaxSuppression(boxes, scores, most, overlap, least)",
        **NMS, most=i64[1].between(3, 30), overlap=[0.2], least=[0.3],
    ),
    "suppression with no limits": Case(
        "NonMaxSuppression<center_point_box=1>(boxes, scores, most, overlap)",
        **NMS, most=[2**63 - 1], overlap=f32[1].between(0.3, 0.6),
    ),
    "suppression of more than a tile": Case(
        "NonMaxSuppression(boxes, scores, most, overlap)",
        sizes=[{"N": 1, "T": 1100}], **NMS, most=[300], overlap=[0.02],
    ),
    "nothing passes": Case(
        "NonMaxSuppression(boxes, scores, most, overlap, least)",
        **NMS, most=[5], overlap=[0.5], least=[2.0],
    ),
}  # fmt: skip


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_matches_onnx_runtime(case, backend, monkeypatch):
    if backend == "interpreted":
        monkeypatch.setattr(case, "sizes", FEW)
        monkeypatch.setattr(sorting, "RANKED_RUN", 32)  # Short rows then take several passes.
        monkeypatch.setattr(sorting, "FAN_IN", 4)
    case.check(backend)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_with_fixed_shapes(case):
    case.check("cpu", symbolic=False)


@pytest.mark.parametrize(
    "name",
    ["top k with ties", "running sums", "scatter with repeats", "suppression with no limits"],
)
def test_constants_fold_to_the_same(name):
    model, feeds = CASES[name].model(symbolic=False), CASES[name].feeds()
    folded = Case(";".join(CASES[name].lines), **CASES[name].tensors | feeds)
    assert_close(build(folded.model(), "cpu").run({}), onnx_runtime(model, feeds))


@pytest.mark.parametrize("device", DEVICES)
def test_rows_of_a_million_are_sorted_with_nan_on_top(device):
    x = np.random.default_rng(0).integers(0, 10**5, (2, 2**20 + 77)).astype(np.float32)
    x[:, [5, 999_999]] = np.nan
    engine = build(Case("y, y1 = TopK(x, k)", x=f32[2, "S"], k=[3000]).model(), device)
    expected = np.argsort(-np.nan_to_num(x, nan=np.inf), kind="stable")[:, :3000]
    np.testing.assert_array_equal(engine.run({"x": x})["y1"], expected)


def test_bad_values_name_their_node_and_spoil_nothing(backend):
    case = Case(
        "y, y1 = TopK(x, k); y2 = ScatterND(x, at, new)",
        x=f32[4],
        k=i64[1],
        at=i64[1, 1],
        new=f32[1],
    )
    engine = build(case.model(), backend)
    good = case.feeds() | {"k": np.array([2]), "at": np.array([[1]])}
    for change, message in [
        ({"k": [5]}, r"TopK 'node0': cannot take the top \[5\]"),
        ({"k": [-1]}, r"TopK 'node0': k\(0\) is -1"),
        ({"at": [[4]]}, r"ScatterND 'node1': index 4 in 'at' is out of range"),
    ]:
        with pytest.raises(tempra.Error, match=message):
            engine.run(good | change)
        assert_close(engine.run(good), onnx_runtime(case.model(), good))


def test_profiles_limit_the_values_of_an_input():
    case = Case("y, y1 = TopK(x, k)", x=f32[20], k=i64[1].between(2, 4))
    engine = build(case.model(), "cpu", profiles=[{"k": (1, 2, 4)}, {"k": ([9], [9], [12])}])
    assert engine.profiles == ({"k(0)": (1, 2, 4)}, {"k(0)": (9, 9, 12)})
    assert engine.run(case.feeds() | {"k": [10]})["y"].shape == (10,)
    with pytest.raises(tempra.Error, match=r"k\(0\) = 6, but profile 0 was built for 1 to 4"):
        engine.run(case.feeds() | {"k": [6]})
    with pytest.raises(tempra.Error, match=r"profile=1"):
        engine.context().run(case.feeds() | {"k": [10]})


RANDOM = {
    "RandomUniform<shape=[200, 100], low=2.0, high=6.0, SEED>()": (4, 4 / 12**0.5),
    "RandomUniformLike<dtype=11, SEED>(x)": (0.5, 1 / 12**0.5),
    "RandomNormal<shape=[200, 100], mean=1.0, scale=3.0, SEED>()": (1, 3),
    "RandomNormalLike<dtype=10, SEED>(x)": (0, 1),
    "Bernoulli<dtype=6, SEED>(x)": (0.2, 0.4),
    "Multinomial<sample_size=100, SEED>(logits)": (1.5, 0.45**0.5),
}


@pytest.mark.parametrize("backend", DEVICES)
@pytest.mark.parametrize("line", RANDOM)
def test_random_numbers_have_their_distribution_and_follow_their_seed(line, backend):
    feeds = {"x": np.full((200, 100), 0.2, "f4"), "logits": np.log([[1, 3, 6]] * 200, dtype="f4")}

    def runs(engine):
        return [engine.run(feeds)["y"].astype(float) for _ in range(2)]

    def engine_for(text):
        return build(Case(text, x=f32["N", 100], logits=f32["N", 3]).model(), backend)

    first, second = runs(engine_for(line.replace("SEED", "seed=7.0")))
    mean, deviation = RANDOM[line]
    assert abs(first.mean() - mean) < 0.03 * deviation
    assert abs(first.std() - deviation) < 0.03 * deviation
    for a, b in [(first, second), (first[1:], first[:-1]), (first[:, 1:], first[:, :-1])]:
        assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 0.03
    np.testing.assert_array_equal(
        runs(engine_for(line.replace("SEED", "seed=7.0"))), [first, second]
    )
    if backend == "cpu":
        unseeded = [runs(engine_for(line.replace(", SEED", ""))) for _ in range(2)]
        assert not np.array_equal(*unseeded)


def test_rare_events_keep_their_odds_in_half_precision():
    case = Case("y0 = Bernoulli<seed=1.0>(x); y1 = RandomNormalLike<seed=1.0>(x)", x=f16["N"])
    outputs = build(case.model(), "cpu").run({"x": np.full(10**6, 1e-4, np.float16)})
    assert 60 < outputs["y0"].sum() < 140
    assert 30 < (abs(outputs["y1"]) > 4).sum() < 100  # 63 are expected


@pytest.mark.parametrize("backend", ["interpreted", *DEVICES[1:]])
def test_a_seed_gives_the_same_numbers_on_every_device(backend):
    model = Case("RandomNormal<shape=[5, 9], seed=3.0>()").model()
    assert_close(build(model, backend).run({}), build(model, "cpu").run({}))
