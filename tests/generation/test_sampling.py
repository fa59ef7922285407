"""The sampler, against distributions that NumPy works out exactly."""

import numpy as np
import pytest

import tempra
from support.cases import build
from support.exported_decoders import RECURRENT, model_of, uncached_logits
from tempra.generation import sampling
from tempra.generation.sampling import Sampling


def distribution(logits, temperature=1.0, top_k=None, top_p=1.0):
    order = np.argsort(-logits, kind="stable")[:top_k]
    weights = np.exp((logits[order].astype("f8") - logits.max()) / temperature)
    weights[np.cumsum(weights) - weights >= top_p * weights.sum()] = 0
    return np.bincount(order, weights / weights.sum(), len(logits))


def sampled(device, logits, draws, temperature=1.0, top_k=None, top_p=None):
    """The token for each draw. Every position but the last has NaN, and must not be read."""
    settings = Sampling.checked(temperature, top_k, top_p, 0)
    engine = settings.engine(device, logits.dtype, len(logits), np.dtype("i8"))
    feeds = settings.feeds(len(draws))
    feeds["settings"][:, 0] = draws
    feeds["logits"] = np.tile([logits * np.nan, logits], (len(draws), 1, 1))
    return engine.run(feeds)["tokens"][:, 0]


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.7},
        {"temperature": 1e-30},
        {"temperature": 3.0, "top_k": 5},
        {"top_k": 1000},
        {"top_p": 0.8},
        {"top_p": 1e-9},
        {"temperature": 2.0, "top_k": 5, "top_p": 0.6},
    ],
)
def test_evenly_spread_draws_give_each_token_its_share(device, options):
    logits, count = np.random.default_rng(0).normal(0, 2, 23).astype("f4"), 2000
    logits[[0, 11, 22]] = -np.inf
    draws = np.append(np.arange(count) / count, np.nextafter(1, 0))
    shares = np.bincount(sampled(device, logits, draws, **options), minlength=23) / count
    expected = distribution(logits, **options)
    np.testing.assert_allclose(shares, expected, atol=2.1 / count)
    assert not shares[expected == 0].any()


def test_a_long_tail_of_unlikely_tokens_keeps_its_share(device):
    logits = np.full(50_000, -17, "f2")
    logits[0] = 0
    tail = 1 - distribution(logits)[0]
    tokens = sampled(device, logits, 1 - tail * np.array([1.01, 0.75, 0.25]))
    np.testing.assert_allclose(tokens, [0, 12_500, 37_500], atol=1)


def test_greedy_takes_the_first_of_the_best_or_reports_a_nan(backend, monkeypatch):
    if backend == "interpreted":  # This goes around the cache, which other tests share.
        monkeypatch.setattr(sampling, "_sampler", sampling._sampler.__wrapped__)
        monkeypatch.setattr(sampling, "build", lambda model, **_: build(model, backend))
    logits = np.full((5, 2, 2500), -5, "f2")
    logits[:, 0] = np.nan
    logits[0, 1, [2499, 1025, 1024]] = logits[1, 1, 2499] = -4
    logits[2, 1], logits[3, 1, 2100], logits[4, 1, 7] = -np.inf, np.nan, np.inf
    engine = Sampling.checked(0, None, None, 0).engine(backend, logits.dtype, 2500, np.dtype("i4"))
    assert engine.run({"logits": logits})["tokens"].T.tolist() == [[1024, 2499, 0, 2500, 7]]


def test_rows_are_drawn_apart_and_a_seed_repeats_them(device):
    engine = tempra.build(model_of(RECURRENT), device=device, optimization_level=0)

    def drawn(seed):
        options = {"max_new_tokens": 3, "temperature": 2, "top_k": 5, "seed": seed}
        return np.array([*tempra.generate(engine, [[1, 2]] * 4000, **options)])

    tokens = drawn(1)
    assert np.array_equal(tokens, drawn(1))
    assert not np.array_equal(tokens, drawn(2))
    first, likeliest = tokens[0], np.bincount(tokens[0]).argmax()
    for text, found in ([1, 2], first), ([1, 2, likeliest], tokens[1, first == likeliest]):
        expected = distribution(uncached_logits("recurrent", text), 2, 5)
        np.testing.assert_allclose(
            np.bincount(found, minlength=23) / len(found), expected, atol=0.04
        )
