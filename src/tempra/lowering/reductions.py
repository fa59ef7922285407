"""Long reductions, split across a device that needs many independent pieces of work.

One kernel reduces chunks, walking memory in order. A second, small one combines the chunks. A
normalization or a softmax is then pointwise work on its input and those statistics, so it fuses
into whatever uses it. Chunks are combined in a fixed order, and so results repeat exactly.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tempra.graph import primitives as p
from tempra.graph.value import Value
from tempra.lowering.formulas.bodies import reduced
from tempra.lowering.formulas.lazy import (
    Lazy,
    Position,
    digits_of,
    inverse,
    natural_order,
    pointwise,
    position_in,
)
from tempra.lowering.kernel_graph import KernelBuilder
from tempra.symbolic import dims, scalar
from tempra.symbolic.dims import Dim, Shape
from tempra.symbolic.scalar import Scalar, apply, select

LONGEST_ROW = 8192  # of contiguous elements, which one block can keep in its registers
LONGEST_COLUMN = 512  # of strided elements, which one thread can reduce without a long wait
LANES = 64  # neighbouring results that one block takes when their elements are strided
FEW_RESULTS = 8  # Fewer cannot keep a processor's cores busy.
_WORTH_SHARING = 2**16  # One core reduces fewer elements sooner than several kernels start.


def is_slow_in_one_kernel(value: Value, x: Lazy) -> bool:
    """Whether it should be split even on a device of few cores.

    One kernel would leave cores idle if there are few results. It would gather its elements in a
    group or instance normalization of an image with channels last.
    """
    if not isinstance(value.op, (p.Reduce, p.Normalize)) or x.reductions or 0 in x.shape:
        return False
    layout = _Layout.of(x, value.op.axes)
    if isinstance(value.op, p.Normalize) and not layout.reads_rows:
        return True
    length = dims.typical(layout.length)
    return dims.typical(dims.product(layout.result_shape)) < FEW_RESULTS and length > _WORTH_SHARING


def split_reduction(value: Value, x: Lazy, builder: KernelBuilder, blocks: int) -> Lazy | None:
    """The formula of a Reduce, Softmax or Normalize of `x`, if it should be done in chunks."""
    op = value.op
    assert isinstance(op, (p.Reduce, p.Softmax, p.Normalize))
    if not blocks or x.reductions or value.is_constant or 0 in x.shape:
        return None
    layout = _Layout.of(x, (op.axis,) if isinstance(op, p.Softmax) else op.axes)
    if not (length := layout.chunk_length(blocks, is_read_again=not isinstance(op, p.Reduce))):
        return None
    chunks = _Chunks(layout, length, builder, (*x.nodes, *value.nodes))
    if isinstance(op, p.Reduce):
        partial = chunks.stored(lambda at: chunks.reduce(op.function, at, lambda item: item))
        total = chunks.combined(op.function, partial)
        return replace(layout.as_result(total), dtype=value.dtype)
    formula = _softmax(x, chunks) if isinstance(op, p.Softmax) else _normalize(op, x, chunks)
    return Lazy(value.shape, formula, value.dtype, x.nodes)


def _normalize(op: p.Normalize, x: Lazy, chunks: _Chunks) -> Scalar:
    """Each chunk is summed relative to its first element, so a large mean cancels no digits."""
    dtype, layout = x.value.dtype, chunks.layout
    count = scalar.index(layout.length).to(dtype)

    def power_sum(at: Position, power: int) -> Scalar:
        def term(item: Scalar) -> Scalar:
            item = item - chunks.first(at) if op.centred else item
            return item * item if power == 2 else item

        return chunks.reduce("add", at, term)

    def stored_scale(squares: Lazy) -> Scalar:
        variance = chunks.combined("add", squares)
        scale = apply("div", 1, apply("sqrt", variance.value / count + op.epsilon))
        return layout.broadcast(chunks.store(replace(variance, value=scale)), x.shape)

    if not op.centred:
        return x.value * stored_scale(chunks.stored(lambda at: power_sum(at, 2)))

    def drift(at: Position) -> Scalar:
        return power_sum(at, 1) / chunks.size(at).to(dtype)

    means = chunks.stored(lambda at: chunks.first(at) + drift(at))
    spreads = chunks.stored(
        lambda at: apply("max", power_sum(at, 2) - power_sum(at, 1) * drift(at), 0)
    )
    sizes = chunks.size(position_in(means.shape)).to(dtype)
    total = chunks.combined("add", replace(means, value=means.value * sizes))
    mean = replace(total, value=total.value / count)
    stored_mean = layout.broadcast(chunks.store(mean), x.shape)
    gap = means.value - mean.value
    scale = stored_scale(replace(spreads, value=spreads.value + sizes * gap * gap))
    return (x.value - stored_mean) * scale


def _softmax(x: Lazy, chunks: _Chunks) -> Scalar:
    def peak_of(at: Position) -> Scalar:
        return chunks.reduce("max", at, lambda item: item)

    def mass_of(at: Position) -> Scalar:
        # A chunk of -inf alone must add nothing, where exp(-inf + inf) would be NaN.
        peak = peak_of(at)
        shift = select(apply("eq", peak, -float("inf")), 0, peak)
        return chunks.reduce("add", at, lambda item: apply("exp", item - shift))

    peaks, masses = chunks.stored(peak_of), chunks.stored(mass_of)
    peak = chunks.combined("max", peaks)
    weighted = replace(masses, value=masses.value * apply("exp", peaks.value - peak.value))
    scale = replace(peak, value=apply("div", 1, chunks.combined("add", weighted).value))
    shift, factor = (chunks.layout.broadcast(chunks.store(y), x.shape) for y in (peak, scale))
    return apply("exp", x.value - shift) * factor


@dataclass(frozen=True)
class _Layout:
    """A tensor with its axes in the order of memory, and reduced neighbours joined into runs."""

    x: Lazy
    runs: tuple[int, ...]  # the axes of `x` that are reduced
    kept: tuple[int, ...]  # for each of its other axes, the axis of the original tensor
    result_shape: Shape
    reads_rows: bool  # whether a walk along the reduced axes, as they are, reads long runs

    @staticmethod
    def of(x: Lazy, axes: Sequence[int]) -> _Layout:
        digits = [digits_of(x, n) if n in axes else (size,) for n, size in enumerate(x.shape)]
        origins = [(n, size) for n, sizes in enumerate(digits) for size in sizes if size != 1]
        fine = x.reshaped(*(size for _, size in origins))
        order = natural_order(fine)
        shape: list[Dim] = []
        runs, kept = list[int](), list[int]()
        for is_reduced, group in itertools.groupby(order, lambda n: origins[n][0] in axes):
            members = [origins[n] for n in group]
            if is_reduced:
                runs.append(len(shape))
                shape.append(dims.product(size for _, size in members))
            else:
                kept += [axis for axis, _ in members]
                shape += [size for _, size in members]
        result_shape = tuple(1 if n in axes else size for n, size in enumerate(x.shape))
        ordered = fine.transposed(*order).reshaped(*shape)
        last = max((n for n, (axis, _) in enumerate(origins) if axis in axes), default=None)
        reads_rows = order[-1:] == (last,) and dims.typical(origins[order[-1]][1]) >= LANES // 2
        return _Layout(ordered, tuple(runs), tuple(kept), result_shape, reads_rows)

    @property
    def length(self) -> Dim:
        return dims.product(self.x.shape[axis] for axis in self.runs)

    @property
    def longest_run(self) -> int:
        return max(self.runs, key=lambda axis: dims.typical(self.x.shape[axis]))

    def chunk_length(self, blocks: int, *, is_read_again: bool) -> int:
        """How many elements of the longest run make a chunk, or 0 if one kernel does better."""
        if not self.runs:
            return 0
        size, length = dims.typical(dims.product(self.x.shape)), dims.typical(self.length)
        results, run = size // max(length, 1), dims.typical(self.x.shape[self.longest_run])
        lanes = min(dims.typical(dims.product(self.x.shape[self.longest_run + 1 :])), LANES)
        is_free_run = lanes == 1 and not isinstance(self.length, int)
        if (len(self.runs) > 1 or is_free_run) and not self.reads_rows:  # One kernel would gather.
            splits = length > LONGEST_COLUMN // 2
        elif lanes == 1 or self.reads_rows:
            overflows_cache = is_read_again and length > 4 * LONGEST_ROW
            splits = length > LONGEST_ROW and (results < blocks or overflows_cache)
        else:
            splits = length > 2 * LONGEST_COLUMN and (is_read_again or results < blocks * LANES)
        if not splits:
            return 0
        least, most = (1024, 4096) if lanes == 1 else (32, LONGEST_COLUMN)
        share = min(max(size // (2 * blocks * max(lanes, 1)), least), most, 2 * run - 1)
        return 1 << max(share.bit_length() - 1, 1)

    def as_result(self, combined: Lazy) -> Lazy:
        """A tensor with one element for each result, in the original order of axes."""
        sizes = (size for axis, size in enumerate(combined.shape) if axis not in self.runs)
        ranks = inverse(inverse(self.kept))
        return combined.reshaped(*sizes).transposed(*inverse(ranks)).reshaped(*self.result_shape)

    def broadcast(self, combined: Lazy, shape: Shape) -> Scalar:
        return self.as_result(combined).broadcast_to(*shape).value


@dataclass(frozen=True)
class _Chunks:
    """The longest run, cut into chunks. A position has a chunk's number in the run's place."""

    layout: _Layout
    length: int
    builder: KernelBuilder
    nodes: tuple[str, ...]

    @property
    def _extent(self) -> Dim:
        return self.layout.x.shape[self.layout.longest_run]

    def _start(self, at: Position) -> Dim:
        return at[self.layout.longest_run] * self.length

    def first(self, at: Position) -> Scalar:
        return self.layout.x[p.replaced(at, self.layout.longest_run, self._start(at))]

    def size(self, at: Position) -> Scalar:
        return scalar.index(dims.minimum(self._extent - self._start(at), self.length))

    def reduce(self, function: str, at: Position, body: Callable[[Scalar], Scalar]) -> Scalar:
        def item(step: Dim) -> Scalar:
            index = self._start(at) + step
            is_inside = scalar.less(index, self._extent)
            element = self.layout.x[p.replaced(at, self.layout.longest_run, index)]
            term = body(scalar.masked(element, is_inside))
            return select(is_inside, term, scalar.identity(function, term.dtype))

        return scalar.reduce(function, self.length, item)

    def stored(self, statistic: Callable[[Position], Scalar]) -> Lazy:
        """A statistic of each chunk, in memory."""
        count = dims.ceildiv(self._extent, self.length)
        shape = p.replaced(self.layout.x.shape, self.layout.longest_run, count)
        return self.store(pointwise(shape, statistic))

    def combined(self, function: str, partial: Lazy) -> Lazy:
        runs = self.layout.runs
        shape = tuple(1 if axis in runs else size for axis, size in enumerate(partial.shape))
        return Lazy(shape, reduced(function, partial, runs, lambda item: item), partial.dtype)

    def store(self, lazy: Lazy) -> Lazy:
        return self.builder.store(replace(lazy, nodes=self.nodes), range(len(lazy.shape)))
