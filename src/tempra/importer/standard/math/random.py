"""Random operators. Each run draws a key on the host, and kernels hash it with each position."""

from __future__ import annotations

import math

import ml_dtypes
import numpy as np

from tempra.errors import ModelError
from tempra.graph import primitives as p
from tempra.graph.graph import Graph
from tempra.graph.value import Value
from tempra.importer.flow.handover import builtin
from tempra.importer.registry import Ints, element_type, importer
from tempra.importer.standard.math.ordering import running
from tempra.symbolic import dims
from tempra.symbolic.dims import Shape
from tempra.symbolic.dtypes import F32, F64, I32, I64, DType, computed_as, is_float

_U64 = np.dtype(np.uint64)
# SplitMix64: the step between states, then each round's shift and multiplier.
_STEP, _ROUNDS = 0x9E3779B97F4A7C15, ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))


@importer("RandomUniform")
def random_uniform(
    *,
    shape: Ints,
    dtype: int = 1,
    low: float = 0,
    high: float = 1,
    seed: float | None = None,
    graph: Graph,
) -> Value:
    like = graph.constant(0, element_type(dtype)).broadcast_to(*shape)
    return random_uniform_like(like, low=low, high=high, seed=seed)


@importer("RandomUniformLike")
def random_uniform_like(
    x: Value,
    *,
    dtype: int | None = None,
    low: float = 0,
    high: float = 1,
    seed: float | None = None,
) -> Value:
    kind = _kind(x, dtype)
    return (uniform(x.graph, x.shape, kind, seed) * (high - low) + low).cast(kind)


@importer("RandomNormal")
def random_normal(
    *,
    shape: Ints,
    dtype: int = 1,
    mean: float = 0,
    scale: float = 1,
    seed: float | None = None,
    graph: Graph,
) -> Value:
    like = graph.constant(0, element_type(dtype)).broadcast_to(*shape)
    return random_normal_like(like, mean=mean, scale=scale, seed=seed)


@importer("RandomNormalLike")
def random_normal_like(
    x: Value,
    *,
    dtype: int | None = None,
    mean: float = 0,
    scale: float = 1,
    seed: float | None = None,
) -> Value:
    """By Box and Muller's transform of two uniform numbers."""
    kind = _kind(x, dtype)
    pairs = uniform(x.graph, (2, *x.shape), computed_as(kind), seed)
    radius, angle = (pairs.slice(0, n, 1).reshape(*x.shape) for n in (0, 1))
    normal = ((1 - radius).map("log") * -2).map("sqrt") * (angle * math.tau).map("cos")
    return (normal * scale + mean).cast(kind)


@importer("Bernoulli", since=15)
def bernoulli(x: Value, *, dtype: int | None = None, seed: float | None = None) -> Value:
    drawn = uniform(x.graph, x.shape, computed_as(x.dtype), seed)
    return (drawn < x.cast(drawn.dtype)).cast(_kind(x, dtype))


@importer("Multinomial")
def multinomial(
    logits: Value, *, dtype: int | None = None, sample_size: int = 1, seed: float | None = None
) -> Value:
    """The number of classes whose cumulative share does not reach a uniform number."""
    rows, classes = logits.shape[logits.axis(-2)], logits.shape[-1]
    shares = running(logits.cast(F32).apply(p.Softmax(1)), "add", 1).reshape(rows, 1, classes)
    drawn = uniform(logits.graph, (rows, sample_size, 1), F32, seed) * shares.reduce("max", [2])
    picked = shares.map("le", drawn).cast(I64).reduce("add", [2]).map("min", classes - 1)
    return picked.without([2]).cast(I32 if dtype is None else element_type(dtype))


def uniform(graph: Graph, shape: Shape, wanted: DType, seed: float | None) -> Value:
    """Numbers from 0 up to but excluding 1, with as many digits as the wanted type has."""
    if not is_float(wanted):
        raise ModelError(f"expected floating-point numbers, not {wanted}")
    entropy = [] if seed is None else [int(np.float32(seed).view(np.uint32))]
    key = builtin("draw", [], entropy, (graph, _U64, ()))
    bits = graph.iota(dims.product(shape)).reshape(*shape).cast(_U64) * _STEP + key
    for shift, multiplier in _ROUNDS:
        bits = bits.map("xor", bits / 2**shift) * multiplier
    dtype, digits = computed_as(wanted), ml_dtypes.finfo(wanted).nmant + 1
    return (bits / 2 ** (64 - digits)).cast(I64 if dtype == F64 else I32).cast(dtype) * 2.0**-digits


def _kind(x: Value, dtype: int | None) -> DType:
    return x.dtype if dtype is None else element_type(dtype)
