"""The launches of one step: specialized at each optimum, then general ones by amount of work."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from tempra.backends.cuda.generation import Generator, Point, is_decoding, size_at
from tempra.backends.cuda.kernels.split_keys import has_few_queries
from tempra.backends.cuda.kernels.tactic import Tactic
from tempra.lowering.kernels import Kernel
from tempra.program.control import symbols_in
from tempra.program.records import CAPACITY
from tempra.scheduling.lengths import symbols_of
from tempra.symbolic import dims
from tempra.symbolic.dims import Dim, Symbol

# Away from the optima, tactics are picked for these multiples of the first one's work.
SCALES = (1 / 32, 1 / 4, 4, 32)
PROMPT_SCALE = 512  # A decoder that is tuned for one token takes prompts too.


@dataclass(frozen=True)
class Variant:
    tactics: Sequence[Tactic]  # the first that compiles is used
    fixed: Point
    when: Dim


def variants_of(
    kernel: Kernel,
    tuned: Sequence[tuple[Point, Sequence[Tactic]]],
    generator: Generator,
    specializes: bool,
) -> list[Variant]:
    """`tuned` has the ranked tactics at each optimum. The last variant takes every shape."""
    used = symbols_of(kernel)
    symbols = [symbol for symbol in tuned[0][0] if symbol in used]
    if not symbols:
        return [Variant(tuned[0][1], tuned[0][0], 1)]
    # A decoder's lengths change with each token, so no variant is made for one of them.
    moving = (CAPACITY, *(generator.lengths.symbols if generator.lengths else ()))
    symbols = [symbol for symbol in symbols if symbol not in moving]
    special = [
        Variant(
            tactics,
            {symbol: size for symbol, size in point.items() if symbol not in moving},
            dims.product(dims.is_equal(symbol.dim, point[symbol]) for symbol in symbols),
        )
        for point, tactics in (tuned if specializes and symbols else ())
        if size_at(kernel.when, point)
    ]
    if is_decoding(kernel) and not isinstance(few := has_few_queries(kernel), int):
        one_query = {**tuned[0][0], **dict.fromkeys(symbols_in(kernel.q.shape[1]), 1)}
        special.append(Variant(generator.tactics(kernel, one_query), {}, few))
    work = dims.product(kernel.result.shape)
    ranked = {size_at(work, x): tactics for x, tactics in tuned[::-1] if size_at(kernel.when, x)}
    scales = (*SCALES, *[PROMPT_SCALE] * bool(generator.lengths)) if specializes else ()
    for point in (_scaled(tuned[0][0], symbols, scale) for scale in scales):
        is_new = all(not size / 2 < size_at(work, point) < size * 2 for size in ranked)
        if is_new and size_at(kernel.when, point):
            ranked[size_at(work, point)] = generator.tactics(kernel, point)
    ranked = ranked or {0: tuned[0][1]}
    sizes = sorted(ranked)
    general = [
        Variant(ranked[size], {}, dims.is_at_most(work, math.isqrt(size * larger)))
        for size, larger in itertools.pairwise(sizes)
        if ranked[size][0] != ranked[larger][0]
    ]
    # Splitting a product's depth needs few tiles, so the last resort cannot.
    unsplit = [t for t in ranked[sizes[-1]] if getattr(t, "split", 1) == 1]
    return [*special, *general, Variant(unsplit, {}, 1)]


def _scaled(point: Point, symbols: Sequence[Symbol], scale: float) -> Point:
    """A point with about `scale` times the work, changing the first dimensions first."""
    moved = dict(point)
    for symbol in symbols:
        size = max(point[symbol], 1)
        moved[symbol] = int(min(max(round(size * scale), symbol.low, 1), symbol.high))
        scale *= size / max(moved[symbol], 1)
    return moved
