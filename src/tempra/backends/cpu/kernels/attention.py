"""Fused attention."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial

from tempra.backends.cpu.kernels.single_query import FEW_QUERIES, add_span_attention
from tempra.backends.cpu.kernels.tiles import (
    Finish,
    Left,
    Right,
    RowBlocks,
    Rows,
    Tile,
    best_tile,
    multiply,
)
from tempra.backends.cpu.llvm.approximations import normal_exp
from tempra.backends.cpu.llvm.emitter import Write, computed
from tempra.backends.cpu.llvm.routine import Routine, Task
from tempra.backends.cpu.operands import depth_loops, finished, rows_in_place
from tempra.lowering.formulas.lazy import Lazy, digits_of
from tempra.lowering.kernel_graph import KernelBuilder
from tempra.lowering.kernels import TOTAL, AttentionKernel
from tempra.scheduling.staging import without_reductions
from tempra.symbolic import dims, scalar
from tempra.symbolic.dims import Dim
from tempra.symbolic.dtypes import F32, I64
from tempra.symbolic.scalar import Load, Scalar, apply, select

_QUERIES = 24  # A block is whole tiles of any height, and its scores stay in the nearest caches.
_SKEW = 16  # These floats between rows of scores put the rows into different cache sets.


@dataclass(frozen=True)
class FusedAttention(AttentionKernel, Task):
    """result[b, i, e] = epilogue(sum(softmax(scores[b, i, :])[j] * v[b, j, e] for j)).

    A thread packs one head's keys and values into its scratch memory, and takes the queries a block
    at a time: scores, their exponentials, and the weighted sum, which is divided at the very end.
    Lanes run along the keys, as masks do in memory. No scores leave the thread's cache.
    A few queries are left to `SpanAttention`, and this kernel then has no blocks.
    """

    kind = "attention"

    def emit(self, f: Routine) -> None:
        (heads, queries, depth), (_, length, width) = self.q.shape, self.v.shape
        keys, values = _Panels(f, self.k.transposed(0, 2, 1)), _Panels(f, self.v)
        weights = _Weights(f, length, self.zero_if_masked)
        count = dims.ceildiv(queries, _QUERIES) * dims.is_at_most(FEW_QUERIES + 1, queries)
        cycles = _QUERIES * length * (depth + width + 32) // (2 * f.machine.lanes)

        for (head,), start, stop in f.share((heads,), count, cycles):
            with f.unless_done(head):
                keys.pack(head)
                values.pack(head)
            for number in f.loop(stop, start):
                first = f.let(number * _QUERIES)
                height = f.let(dims.minimum(queries - first, _QUERIES))
                score, output = (
                    partial(x, weights, head, first) for x in (self._score, self._output)
                )
                rows, seen = (first, height, queries), self._keys_seen(f, head, first, height)
                keys.multiply(rows_in_place(self.q, head, first), *rows, score, seen)
                weights.exponentiate(height, length if seen is None else seen)
                values.multiply(weights.as_left(length if seen is None else seen), *rows, output)

    def _keys_seen(self, f: Routine, head: Dim, first: Dim, height: Dim) -> Dim | None:
        """How many keys a block of queries must visit, if its mask may hide the last ones."""
        if (ranges := self.ranges) is None:
            return None
        stop = scalar.reduce("max", height, lambda row: ranges.stop[head, first + row])
        return f.named(f.value(stop.to(I64)))

    def _score(
        self, weights: _Weights, head: Dim, first: Dim, row: Dim, j: Dim, total: Scalar
    ) -> Write:
        value = scalar.replace(self.scores[head, first + row, j], {TOTAL: total})
        return weights.buffer, row * weights.stride + j, value

    def _output(
        self, weights: _Weights, head: Dim, first: Dim, row: Dim, e: Dim, total: Scalar
    ) -> Write:
        scale = scalar.load(weights.scales, row)
        total *= scale
        if self.zero_if_undefined:
            total = select(apply("eq", scale, scale), total, 0)
        return finished(self.result, (head, first + row, e), total)


class _Panels:
    """One head of right[head, k, n], packed in scratch memory."""

    def __init__(self, f: Routine, right: Lazy) -> None:
        self.f, self.right = f, right
        _, self.depth, self.columns = right.shape
        self.tile: Tile = best_tile(f.machine, self.columns)
        self.size = self.depth * self.tile.columns
        self.buffer = f.scratch(self.tile.panels(self.columns) * self.size)

    def pack(self, head: Dim) -> None:
        f, columns = self.f, self.tile.columns
        for panel, width in f.pieces(self.columns, columns):
            for k in f.loop(self.depth):
                for start in range(0, columns, self.tile.lanes):
                    n = start + f.lanes()
                    value = self.right[head, k, panel * columns + n]
                    value = scalar.guarded(scalar.less(n, width), value, 0)
                    f.store(self.buffer, panel * self.size + k * columns + n, value)

    def multiply(
        self,
        left: Left,
        first: Dim,
        height: Dim,
        queries: Dim,
        finish: Finish,
        columns: Dim | None = None,
    ) -> None:
        """With `columns`, only the panels that hold that many."""
        stop = None if columns is None else self.f.let(self.tile.panels(columns))
        f, blocks = self.f, RowBlocks(queries, _QUERIES, self.tile, are_often_short=True)
        rows = Rows(first, height, blocks)
        for panel, width in f.pieces(self.columns, self.tile.columns, 0, stop):
            start = f.address(self.buffer, panel * self.size)
            right = Right(start, panel * self.tile.columns, width, is_far=False)
            multiply(f, left, rows, right, finish)


class _Weights:
    """A block's scores, and then their exponentials with the reciprocal of each row's sum."""

    def __init__(self, f: Routine, length: Dim, zero_if_masked: bool) -> None:
        self.f, self.zero_if_masked = f, zero_if_masked
        self.stride = (dims.ceildiv(length, _SKEW) + 1) * _SKEW
        self.buffer = f.scratch(_QUERIES * self.stride)
        self.peaks, self.scales = f.scratch(_QUERIES), f.scratch(_QUERIES)

    def as_left(self, length: Dim) -> Left:
        return Left(self.buffer, lambda row: row * self.stride, ((length, 1),))

    def exponentiate(self, height: Dim, length: Dim) -> None:
        """In two loops over the rows, so that no exponential waits for its row's maximum."""
        f = self.f
        for row in f.loop(height):
            peak = computed(f.fold("max", F32, length, partial(self.at, row)))
            if self.zero_if_masked:  # Shifted by 0, a row of -inf has weights of zero, not NaN.
                peak = select(apply("eq", peak, -math.inf), 0, peak)
            f.store(self.peaks, row, peak)
        for row in f.loop(height):
            total = computed(f.fold("add", F32, length, partial(self._exponential, row)))
            f.store(self.scales, row, select(apply("eq", total, 0), 0, apply("div", 1, total)))

    def at(self, row: Dim, j: Dim) -> Scalar:
        return scalar.load(self.buffer, row * self.stride + j)

    def _exponential(self, row: Dim, j: Dim) -> Scalar:
        shifted = self.at(row, j) - scalar.load(self.peaks, row)
        weight = computed(normal_exp(self.f, self.f.value(shifted)), j)
        self.f.store(self.buffer, row * self.stride + j, weight)
        return weight


def add_attention(builder: KernelBuilder, attention: AttentionKernel) -> None:
    q = attention.q if depth_loops(attention.q) else builder.store(attention.q, range(3), F32)
    k, v = (without_reductions(builder, x) for x in (attention.k, attention.v))
    zeros = attention.zero_if_undefined, attention.zero_if_masked
    scores = attention.scores.with_loads(partial(_with_keys_last, builder, attention.scores))
    fused = FusedAttention(attention.result, q, k, v, scores, *zeros, attention.ranges)
    if not dims.at_most(FEW_QUERIES + 1, q.shape[1]):
        add_span_attention(builder, fused)
    if not dims.at_most(q.shape[1], FEW_QUERIES):
        builder.add(fused)


def _with_keys_last(builder: KernelBuilder, scores: Lazy, load: Load) -> Scalar:
    """Copy a bias of relative positions that would be gathered. Layers and samples share it."""
    stride = dims.stride(load.offset, scores.axes[2])
    is_looked_up = stride is None and load.buffer.is_constant and load.position.operands
    if load.dtype != F32 or not (is_looked_up or stride not in (None, -1, 0, 1)):
        return load
    bias = Lazy(scores.shape, load, F32)
    bias = bias.reshaped(*digits_of(bias, 0), *scores.shape[1:])
    varying = tuple(axis.extent if axis in bias.value.variables else 1 for axis in bias.axes)
    copy = builder.store(replace(bias, shape=varying), range(len(varying)))
    return copy.broadcast_to(*bias.shape).reshaped(*scores.shape).value
