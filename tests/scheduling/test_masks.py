"""Attention skips the keys that a mask hides, and gives the same results."""

import numpy as np
import pytest

from support.cases import Case, assert_close, boolean, build, f32, onnx_runtime
from support.kernels import scheduled

S = 50
ROW, KEY = np.ogrid[:S, :S]
LOWEST = np.finfo(np.float32).min
MASKS = {
    "causal": KEY <= ROW,
    "window": (KEY <= ROW) & (KEY > ROW - 12),
    "padded on the right": np.broadcast_to(KEY < 21, (S, S)),
    "padded on the left, with rows that see nothing": (KEY <= ROW) & (KEY >= 33),
    "nothing hidden": np.ones((S, S), bool),
}
SPELLINGS = {
    "where": "m = Where(keep, t, low)",
    "bias": "b = Where(keep, zero, low); m = Add(t, b)",
}


@pytest.fixture(autouse=True)
def short_sequences(monkeypatch):
    monkeypatch.setattr("tempra.scheduling.masks.LEAST_KEYS", 32)


def attention(spelling, heads=2):
    return Case(
        f"kt = Transpose<perm=[0,1,3,2]>(k); s = MatMul(q, kt); t = Mul(s, scale); {spelling}\n"
        "p = Softmax(m); y = MatMul(p, v)",
        **dict.fromkeys("qkv", f32[1, heads, "S", 8]),
        keep=boolean["S", "S"],
        scale=0.3,
        low=LOWEST,
        zero=0.0,
        sizes=[{"S": S}],
    )


@pytest.mark.parametrize("spelling", SPELLINGS.values(), ids=SPELLINGS)
def test_masks_of_every_form_match_onnx_runtime(spelling, backend):
    case = attention(spelling)
    model, profile = case.model(), {"S": (1, S, None)}
    engine = build(model, backend, profiles=[profile])
    for keep in MASKS.values():
        feeds = case.feeds() | {"keep": np.ascontiguousarray(keep)}
        assert_close(engine.run(feeds), onnx_runtime(model, feeds))


def test_one_kernel_finds_the_ranges_for_all_heads():
    ranges, fused = scheduled(attention(SPELLINGS["bias"], heads=4), "cuda")
    assert [x.buffer.size for x in ranges.results] == [S] * 3
    assert set(ranges.writes) <= set(fused.reads)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_causal_operator_with_shared_heads(precision, backend):
    case = Case(
        "y = Attention<is_causal=1>(q, k, v)",
        opset=23,
        q=f32[1, 2, "S", 24],
        k=f32[1, 1, "S", 24],
        v=f32[1, 1, "S", 24],
        sizes=[{"S": 70}, {"S": 3}],
    )
    assert scheduled(case, "cpu", symbolic=True)[-1].ranges
    case.check(backend, precision=precision)


@pytest.mark.parametrize("is_causal", [0, 1])
@pytest.mark.parametrize(("size", "root"), [(1, 0.6), (1, -0.6), (1, 0), (2**14, 0.6)])
def test_scores_that_are_scaled_by_a_square_of_any_size(size, root, is_causal, backend):
    """Small integers times a power of two have exact products, so huge scores tie exactly."""
    case = Case(
        "kt = Transpose<perm=[0,1,3,2]>(k); a = Mul(q, root); b = Mul(kt, root); s = MatMul(a, b)\n"
        f"{'m = Where(keep, s, low)' if is_causal else 'm = Identity(s)'}\n"
        "p = Softmax(m); y = MatMul(p, v)",
        **dict.fromkeys("qkv", f32[1, 1, "S", 16]),
        keep=boolean["S", "S"],
        root=[float(root)],
        low=LOWEST,
        sizes=[{"S": 300}],
    )
    rng, model = np.random.default_rng(0), case.model(symbolic=False)
    q, k = rng.integers(-3, 4, (2, 1, 1, 300, 16)).astype(np.float32)
    keep = np.tri(300, dtype=bool) | (not is_causal)
    feeds = case.feeds() | {"q": q * size, "k": k * size, "keep": keep}
    scores = np.where(keep, q @ k.mT * (float(size) * root) ** 2, -np.inf).astype(np.float64)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    want = (weights / weights.sum(-1, keepdims=True) @ feeds["v"]).astype(np.float32)
    assert_close(build(model, backend, precision="fp16").run(feeds), {"y": want}, is_rough=True)
