"""Attention for a new token or two against a long cache, where reading the cache is the cost.

Keys and values are read where they lie, and heads that share them take turns at each piece while
it is in the first-level cache. The keys are split into spans, so that all threads have work however
few the heads are. A second kernel merges the spans' results.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from tempra.backends.cpu.kernels.tiles import LINE_BYTES
from tempra.backends.cpu.llvm.approximations import normal_exp
from tempra.backends.cpu.llvm.emitter import computed
from tempra.backends.cpu.llvm.indices import lane_among
from tempra.backends.cpu.llvm.ir import IrValue, constant
from tempra.backends.cpu.llvm.routine import Routine, Task
from tempra.backends.cpu.operands import finished
from tempra.lowering.formulas.lazy import Lazy, stored_in, strides_of
from tempra.lowering.kernel_graph import KernelBuilder
from tempra.lowering.kernels import TOTAL, AttentionKernel, Store
from tempra.symbolic import dims, scalar
from tempra.symbolic.buffer import Buffer
from tempra.symbolic.dims import Dim
from tempra.symbolic.dtypes import F32, I64
from tempra.symbolic.scalar import Scalar, apply, select

FEW_QUERIES = 4  # Up to this many, packing a head would cost more than the products.
# The spans do not depend on the number of threads, so neither do the results.
_SPAN_KEYS, _MOST_SPANS = 128, 32
_PIECE = 16  # This many values are weighted for one head before the next takes its turn.
_AHEAD = 24  # Keys and values are prefetched this many positions ahead.
_CHAINS = 8  # This many vectors of sums keep two FMA units busy.
_MOST_SHARERS = 64
_PEAK, _SUM, _VALUES = range(3)  # These are the places in a span's record.


@dataclass(frozen=True)
class SpanAttention(AttentionKernel, Task):
    """For each span of keys: its highest score, and the sums of exp(score - that) and of values.

    The result is [head of k, span, sharer, query, record]. With more than a few queries, the
    kernel has no blocks.
    """

    kind = "attention"

    sharers: int = field(default=1, kw_only=True)  # consecutive heads with the same k and v

    @property
    def tactic(self) -> str:
        return "spans of keys"

    @property
    def multiplications(self) -> Dim:
        return super().multiplications * _is_few(self.q.shape[1])

    def emit(self, f: Routine) -> None:
        (groups, spans, _, queries, _), length = self.result.shape, self.k.shape[1]
        stride = _span_length(length, spans)
        scores = f.scratch(self.sharers * FEW_QUERIES * stride)
        cycles = self.sharers * queries * stride * (self.q.shape[2] + self.v.shape[2]) // 8
        for (group,), start, stop in f.share((groups,), spans * _is_few(self.q.shape[1]), cycles):
            low, high = self._keys_seen(f, group)
            each = f.let(_span_length(high - low, spans))
            for span in f.loop(stop, start):
                first = f.let(low + span * each)
                count = f.let(dims.maximum(dims.minimum(high - first, each), 0))
                work = _Span(self, f, group, span, first, count, scores, stride)
                work.multiply_keys()
                work.exponentiate()
                work.weigh_values()

    def _keys_seen(self, f: Routine, group: Dim) -> tuple[Dim, Dim]:
        """The range of keys outside which the mask hides all, for every query of a group."""
        if self.ranges is None:
            return 0, self.k.shape[1]
        queries = self.q.shape[1]

        def extreme(function: str, bound: Lazy) -> Dim:
            def of_row(row: Dim) -> Scalar:
                return bound[group * self.sharers + row // queries, row % queries]

            return f.named(f.value(scalar.reduce(function, self.sharers * queries, of_row).to(I64)))

        return extreme("min", self.ranges.start), extreme("max", self.ranges.stop)


@dataclass(frozen=True)
class _Span:
    """`count` keys from `first` on. A row of `scores` belongs to one query of one head."""

    kernel: SpanAttention
    f: Routine
    group: Dim
    number: Dim
    first: Dim
    count: Dim
    scores: Buffer
    stride: Dim

    def multiply_keys(self) -> None:
        """A vector of scores at a time. Beyond the last key, that one is read again."""
        f, q, k, lanes = self.f, self.kernel.q, self.kernel.k, self.f.machine.lanes
        for top in f.loop(self.count, step=lanes):
            keys = [f.let(self.first + dims.minimum(top + n, self.count - 1)) for n in range(lanes)]
            for sharer, query, row in self._rows(k, top, lanes):
                sums = [f.variable(f.splat(constant(0, "float"), lanes)) for _ in keys]
                for d in f.vectors(q.shape[2]):
                    live = f.live_mask(lane_among(dims.variables(d)))
                    for key, total in zip(keys, sums, strict=True):
                        factors = q[self._head(sharer), query, d], k[self._head(), key, d]
                        more = f.intrinsic("fmuladd", *map(f.value, factors), total.get())
                        total.set(f.select(live, more, total.get()) if live else more)
                dots = _sum_of_each(f, [total.get() for total in sums])
                f.write(f.address(self.scores, row + top), dots)

    def exponentiate(self) -> None:
        for sharer, query, row in self._rows():
            self._exponentiate_row(sharer, query, row)

    def _exponentiate_row(self, sharer: Dim, query: Dim, row: Dim) -> None:
        f, kernel = self.f, self.kernel

        def stored(j: Dim, value: Scalar) -> Scalar:
            f.store(self.scores, row + j, value)
            return value

        def score(j: Dim) -> Scalar:
            formula = kernel.scores[self._head(sharer), query, self.first + j]
            return stored(j, scalar.replace(formula, {TOTAL: scalar.load(self.scores, row + j)}))

        def weight(j: Dim) -> Scalar:
            shifted = scalar.load(self.scores, row + j) - _finite_or_zero(peak)
            return stored(j, computed(normal_exp(f, f.value(shifted)), j))

        peak = computed(f.fold("max", F32, self.count, score))
        total = computed(f.fold("add", F32, self.count, weight))
        buffer, record = self._record(sharer, query)
        f.store(buffer, record + _PEAK, peak)
        f.store(buffer, record + _SUM, total)
        for e in f.vectors(kernel.v.shape[2]):
            f.store(buffer, record + _VALUES + e, scalar.const(0, F32))

    def weigh_values(self) -> None:
        f, v = self.f, self.kernel.v
        for top in f.loop(self.count, step=_PIECE):
            for sharer, query, row in self._rows(v, top, _PIECE):
                buffer, record = self._record(sharer, query)
                for e in _wide_vectors(f, v.shape[2]):
                    total = f.variable(f.value(scalar.load(buffer, record + _VALUES + e)))
                    for j in f.loop(dims.minimum(top + _PIECE, self.count), top):
                        factors = (
                            scalar.load(self.scores, row + j),
                            v[self._head(), self.first + j, e],
                        )
                        total.set(f.intrinsic("fmuladd", *map(f.value, factors), total.get()))
                    f.store(buffer, record + _VALUES + e, computed(total.get(), e))

    def _rows(
        self, cache: Lazy | None = None, top: Dim = 0, piece: int = 0
    ) -> Iterator[tuple[Dim, Dim, Dim]]:
        """Each sharer and query, with its place in `scores`.

        Each sharer prefetches its part of a later piece of the cache, so memory is never idle.
        """
        f, sharers, queries = self.f, self.kernel.sharers, self.kernel.result.shape[3]
        for sharer in f.loop(sharers):
            part = -(-piece // sharers)
            for n in range(part):
                assert cache is not None
                _prefetch(f, cache, self._head(), self.first + top + _AHEAD + sharer * part + n)
            for query in f.loop(queries):
                yield sharer, query, (sharer * queries + query) * self.stride

    def _head(self, sharer: Dim = 0) -> Dim:
        return self.group * self.kernel.sharers + sharer

    def _record(self, sharer: Dim, query: Dim) -> tuple[Buffer, Dim]:
        result = self.kernel.result
        return result.buffer, result.at((self.group, self.number, sharer, query, 0))[0]


@dataclass(frozen=True)
class MergeSpans(Task):
    """The result of attention, from the records of `SpanAttention`."""

    kind = "attention"

    records: Lazy
    zero_if_undefined: bool
    zero_if_masked: bool

    @property
    def operands(self) -> tuple[Lazy, ...]:
        return (self.records,)

    @property
    def tactic(self) -> str:
        return "merge of spans"

    def emit(self, f: Routine) -> None:
        (heads, queries, width), (_, spans, *_) = self.result.shape, self.records.shape
        factors = f.scratch(_MOST_SPANS)
        cycles = 200 + spans * width // 2
        for (head,), start, stop in f.share((heads,), queries * _is_few(queries), cycles):
            for query in f.loop(stop, start):
                self._emit_row(f, head, query, factors)

    def _emit_row(self, f: Routine, head: Dim, query: Dim, factors: Buffer) -> None:
        _, spans, sharers, _, _ = self.records.shape

        def of_span(span: Dim, place: Dim) -> Scalar:
            return self.records[head // sharers, span, head % sharers, query, place]

        peak, total = (f.variable(constant(x, "float")) for x in (-math.inf, 0))
        for span in f.loop(spans):
            peak.set(f.value(apply("max", of_span(span, _PEAK), computed(peak.get()))))
        for span in f.loop(spans):
            factor = apply("exp", of_span(span, _PEAK) - _finite_or_zero(computed(peak.get())))
            f.store(factors, span, factor)
            total.set(f.value(factor * of_span(span, _SUM) + computed(total.get())))
        divisor = computed(total.get())
        for e in _wide_vectors(f, self.result.shape[2]):
            sums = f.variable(f.value(of_span(0, _VALUES + e) * scalar.load(factors, 0)))
            for span in f.loop(spans, 1):
                part = of_span(span, _VALUES + e) * scalar.load(factors, span)
                sums.set(f.value(part + computed(sums.get(), e)))
            mean = computed(sums.get(), e) * apply("div", 1, divisor)
            if self.zero_if_undefined:
                mean = select(apply("lt", 0, divisor), mean, 0)
            elif self.zero_if_masked:
                mean = select(apply("eq", divisor, 0), 0, mean)
            f.store(*finished(self.result, (head, query, e), mean))


def add_span_attention(builder: KernelBuilder, attention: AttentionKernel) -> None:
    """Its operands must hold no reductions."""
    (heads, queries, _), (_, length, width) = attention.q.shape, attention.v.shape
    sharers = _sharers(attention.k, attention.v)
    spans = dims.maximum(dims.minimum(dims.ceildiv(length, _SPAN_KEYS), _MOST_SPANS), 1)
    shape = (heads // sharers, spans, sharers, dims.minimum(queries, FEW_QUERIES), _VALUES + width)
    buffer = builder.buffer(F32, dims.product(shape), constant=attention.runs_at_load)
    unknown = Lazy(shape, TOTAL, F32, attention.result.values.nodes)
    zeros = attention.zero_if_undefined, attention.zero_if_masked
    operands = attention.q, attention.k, attention.v, attention.scores
    records = Store.strided(buffer, strides_of(shape), unknown)
    builder.add(SpanAttention(records, *operands, *zeros, attention.ranges, sharers=sharers))
    builder.add(MergeSpans(attention.result, stored_in(buffer, shape), *zeros))


def _sharers(k: Lazy, v: Lazy) -> int:
    """The most consecutive heads that always have the same keys and values."""
    heads = k.shape[0]
    for count in range(_MOST_SHARERS, 1, -1):
        if heads != 0 and dims.multiple(heads) % count == 0:
            grouped = (x.reshaped(heads // count, count, *x.shape[1:]) for x in (k, v))
            if not any(x.axes[1] in x.value.variables for x in grouped):
                return count
    return 1


def _is_few(queries: Dim) -> Dim:
    return dims.is_at_most(queries, FEW_QUERIES)


def _span_length(keys: Dim, spans: Dim) -> Dim:
    """It is whole vectors on any machine."""
    return dims.ceildiv(keys, spans * _PIECE) * _PIECE


def _wide_vectors(f: Routine, extent: Dim) -> Iterator[Dim]:
    whole = 1 << max(dims.typical(extent) - 1, 1).bit_length()
    return f.vectors(extent, width=min(whole, _CHAINS * f.machine.lanes))


def _finite_or_zero(peak: Scalar) -> Scalar:
    """Shifted by 0, scores that are all -inf have weights of zero, not NaN."""
    return select(apply("eq", peak, -math.inf), 0, peak)


def _sum_of_each(f: Routine, vectors: list[IrValue]) -> IrValue:
    """Lane n is the sum of vector n. Each round adds pairs of lanes, and halves the vectors."""
    lanes, step = len(vectors), 1
    while len(vectors) > 1:
        own = [lane + lanes * bool(lane & step) for lane in range(lanes)]
        other = [pick ^ step for pick in own]
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [f.binary("fadd", f.shuffle(a, own, b), f.shuffle(a, other, b)) for a, b in pairs]
        step *= 2
    return vectors[0]


def _prefetch(f: Routine, cache: Lazy, head: Dim, position: Dim) -> None:
    if cache.access and cache.stride(2) == 1:
        (load,) = replace(cache, value=cache[head, position, 0]).loads
        start = f.address(load.buffer, load.offset)
        for line in range(0, dims.typical(cache.shape[2]) * load.dtype.itemsize, LINE_BYTES):
            f.prefetch(f.advanced(start, line, "i8"))
