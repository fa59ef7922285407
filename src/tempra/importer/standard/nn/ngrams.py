"""TfIdfVectorizer, for tokens that are integers."""

from __future__ import annotations

import itertools

import numpy as np

from tempra.errors import ModelError
from tempra.graph.value import Value
from tempra.importer.registry import Floats, Ints, importer, one_of
from tempra.symbolic import dims
from tempra.symbolic.dtypes import F32, I64


@importer("TfIdfVectorizer", since=9)
def tf_idf(
    x: Value,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: str,
    ngram_counts: Ints,
    ngram_indexes: Ints,
    pool_int64s: Ints,
    weights: Floats = (),
) -> Value:
    x.require_rank(1, 2)
    most = one_of("mode", mode, {"TF": np.inf, "IDF": 1, "TFIDF": np.inf})
    bounds = itertools.pairwise([*ngram_counts, len(pool_int64s)])
    pools = {n: pool_int64s[start:end] for n, (start, end) in enumerate(bounds, 1)}
    width, count = max(ngram_indexes, default=-1) + 1, len(ngram_indexes)
    if sum(len(pool) / n for n, pool in pools.items()) != count or len(weights) not in (0, count):
        raise ModelError("ngram_indexes and weights must have one element for each n-gram")
    if any(len(pool) % n for n, pool in pools.items()) or not count:
        raise ModelError("ngram_counts must cut the pool into whole n-grams")
    if len(set(ngram_indexes)) < count or min(ngram_indexes) < 0:
        raise ModelError("ngram_indexes must be distinct, and not negative")
    tallies = []
    for n, pool in pools.items():
        grams = x.graph.constant(np.reshape(pool, (-1, n)), I64)
        gaps = range(1, 2 if n == 1 else max_skip_count + 2)
        tally = x.graph.constant(0, F32).stretched(*x.shape[:-1], len(pool) // n)
        for gap in gaps if min_gram_length <= n <= max_gram_length else ():
            tally += _occurrences(x.cast(I64), grams, gap)
        tallies.append(tally)
    found = tallies[0].concat(-1, *tallies[1:]).map("min", most)
    if weights and mode != "TF":
        found *= x.graph.constant(weights, F32)
    sources = np.full(width, count)
    sources[list(ngram_indexes)] = np.arange(count)
    return found.padded(-1, 0, 1).gather(-1, x.graph.constant(sources, I64))


def _occurrences(tokens: Value, grams: Value, gap: int) -> Value:
    """How often each row of `grams` appears with its tokens that far apart."""
    length = dims.typical(grams.shape[1])
    starts = dims.maximum(tokens.shape[-1] - (length - 1) * gap, 0)
    matches = tokens.graph.constant(True)
    for n, column in enumerate(grams.unstacked(1, length)):
        window = tokens.slice(-1, n * gap, starts).unflattened(-1, starts, 1)
        matches &= window.map("eq", column)
    return matches.cast(F32).reduce("add", [-2]).without([-2])
