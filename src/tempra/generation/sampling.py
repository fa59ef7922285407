"""Choosing the next token from the logits, with a small engine on the decoder's own device."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from tempra.api import Engine, build
from tempra.errors import InputError
from tempra.symbolic.dtypes import Array, DType

_OPSET, _CHUNK = 21, 1024
_LEAST_TEMPERATURE = 1e-37  # A smaller one may be 0 in float32.

# Each part is in ONNX's text syntax. Logits with a NaN give a token beyond the vocabulary.
_LAST_POSITION = """
    last = Slice(logits, minus_one, far, one)
    row = Squeeze(last, one)
    scores = Cast<to=1>(row)
"""
# Finding the best chunk first reads the logits once, where an ArgMax would read them twice.
_GREEDY = """
    padded = Pad(scores, padding, lowest)
    chunks = Reshape(padded, chunked)
    peaks = ReduceMax<keepdims=0>(chunks, two)
    best = ArgMax<axis=1>(peaks)
    chunk = GatherND<batch_dims=1>(chunks, best)
    peak = ReduceMax(chunk, one)
    is_peak = Equal(chunk, peak)
    places = Range(first, chunk_size, step)
    found = Where(is_peak, places, vocabulary)
    place = ReduceMin(found, one)
    number = Cast<to=6>(best)
    start = Mul(number, chunk_size)
    sum = Add(start, place)
    token = Min(sum, vocabulary)
"""
# The sums are in float64, since a float32 sum would drop the many tokens of tiny weight.
_DRAW = """
    draw, temperature, top_p = Split<axis=1, num_outputs=3>(settings)
    peak = ReduceMax(scores, one)
    gaps = Sub(candidates, peak)
    divisor = Cast<to=1>(temperature)
    tempered = Div(gaps, divisor)
    narrow_weights = Exp(tempered)
    weights = Cast<to=11>(narrow_weights)
    running = CumSum(weights, step)
    total = Slice(running, minus_one, far, one)
    {nucleus}
    target = Mul(draw, mass)
    is_passed = LessOrEqual(running, target)
    passed = Cast<to=6>(is_passed)
    count = ReduceSum(passed, one)
    place = Min(count, last_place)
    {lookup}
    is_broken = IsNaN(total)
    token = Where(is_broken, vocabulary, chosen)
"""
_NUCLEUS = """
    wanted = Mul(top_p, total)
    is_enough = GreaterOrEqual(running, wanted)
    ends = Where(is_enough, running, total)
    mass = ReduceMin(ends, one)
"""
_LOOKUP = """
    wide = GatherElements<axis=1>(order, place)
    chosen = Cast<to=6>(wide)
"""


@dataclass(frozen=True)
class Sampling:
    """How tokens are chosen. A temperature of 0 takes the likeliest one."""

    temperature: float
    top_k: int | None
    top_p: float
    seed: Any

    @staticmethod
    def checked(temperature: Any, top_k: Any, top_p: Any, seed: Any) -> Sampling:
        if temperature is None:
            temperature = 0.0 if top_k is None and top_p is None else 1.0
        if not isinstance(temperature, Real) or not 0 <= float(temperature) < math.inf:
            raise InputError(f"temperature must be a number from 0 up, not {temperature!r}")
        if top_k is not None and not (isinstance(top_k, Integral) and int(top_k) > 0):
            raise InputError(f"top_k must be a whole number from 1 up, or None, not {top_k!r}")
        if top_p is not None and not (isinstance(top_p, Real) and 0 < float(top_p) <= 1):
            raise InputError(f"top_p must be above 0 and at most 1, or None, not {top_p!r}")
        is_number = isinstance(seed, Integral) and int(seed) >= 0
        if not (seed is None or is_number or isinstance(seed, np.random.Generator)):
            raise InputError(f"seed must be a whole number from 0 up, not {seed!r}")
        most = None if top_k is None else int(top_k)
        return Sampling(float(temperature), most, float(top_p or 1), seed)

    @functools.cached_property
    def _random(self) -> np.random.Generator:
        return np.random.default_rng(self.seed)

    @property
    def is_greedy(self) -> bool:
        return self.temperature < _LEAST_TEMPERATURE or self.top_k == 1

    def engine(self, device: str, logits: DType, vocabulary: int, tokens: DType) -> Engine:
        """It takes `logits` and this object's `feeds`, and gives `tokens` of shape [batch, 1]."""
        candidates = 1 if self.is_greedy else min(self.top_k or vocabulary, vocabulary)
        has_nucleus = self.top_p < 1 and not self.is_greedy
        return _sampler(device, logits, vocabulary, tokens, self.is_greedy, candidates, has_nucleus)

    def feeds(self, batch: int) -> dict[str, Array]:
        """The next step's random numbers, one for each row, beside the settings."""
        if self.is_greedy:
            return {}
        settings = np.empty((batch, 3))
        settings[:, 0], settings[:, 1:] = self._random.random(batch), (self.temperature, self.top_p)
        return {"settings": settings}


@functools.lru_cache(maxsize=16)
def _sampler(
    device: str,
    logits: DType,
    vocabulary: int,
    tokens: DType,
    is_greedy: bool,
    candidates: int,
    has_nucleus: bool,
) -> Engine:
    """The temperature and `top_p` are inputs, so that a new value needs no new build."""
    import onnx.parser

    is_sorted = has_nucleus or candidates < vocabulary
    sort = "candidates, order = TopK(scores, k)" if is_sorted else "candidates = Identity(scores)"
    draw = _DRAW.format(
        nucleus=_NUCLEUS if has_nucleus else "mass = Identity(total)",
        lookup=_LOOKUP if is_sorted else "chosen = Identity(place)",
    )
    spare = -vocabulary % _CHUNK
    code_of = onnx.helper.np_dtype_to_tensor_dtype
    logits_type = onnx.TensorProto.DataType.Name(code_of(logits)).lower()
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": {_OPSET}]>
        sampler ({logits_type}[batch, sequence, {vocabulary}] logits
                 {"" if is_greedy else ", double[batch, 3] settings"}) => (tokens)
        <int64[1] one = {{1}}, int64[1] minus_one = {{-1}}, int64[1] far = {{{2**63 - 1}}},
         int64[1] k = {{{candidates}}}, int32 first = {{0}}, int32 step = {{1}},
         int64[1] two = {{2}}, int64[4] padding = {{0, 0, 0, {spare}}}, float lowest = {{-inf}},
         int64[3] chunked = {{0, -1, {_CHUNK}}}, int32 chunk_size = {{{_CHUNK}}},
         int32 vocabulary = {{{vocabulary}}}, int32 last_place = {{{candidates - 1}}}>
        {{
            {_LAST_POSITION}
            {_GREEDY if is_greedy else sort + draw}
            tokens = Cast<to={code_of(tokens)}>(token)
        }}""")
    sizes = (1, 1, 2**16), (1, 1, 2**24)
    profile = dict(zip(("batch", "sequence"), sizes, strict=True))
    return build(model, device=device, threads=1, profiles=[profile], optimization_level=0)
