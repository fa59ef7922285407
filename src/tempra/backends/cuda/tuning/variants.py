"""The launches of one step: specialized at each optimum, then general ones by amount of work."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from tempra.backends.cuda.generation import Generator, Point, size_at
from tempra.backends.cuda.kernels.matmul import Tiled
from tempra.backends.cuda.kernels.tactic import Tactic
from tempra.lowering.kernels import Kernel
from tempra.symbolic import dims
from tempra.symbolic.dims import Dim, Symbol

# Away from the optima, tactics are picked for these multiples of the first one's work.
SCALES = (1 / 32, 1 / 4, 4, 32)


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
    formulas = (*kernel.formulas, *(store.offsets for store in kernel.results))
    used = frozenset().union(
        *(x.value.variables.union(*map(dims.variables, x.shape)) for x in formulas)
    )
    symbols = [symbol for symbol in tuned[0][0] if symbol in used]
    if not symbols:
        return [Variant(tuned[0][1], tuned[0][0], 1)]
    special = [
        Variant(tactics, point, dims.product(dims.is_equal(s.dim, point[s]) for s in symbols))
        for point, tactics in (tuned if specializes else ())
    ]
    work = dims.product(kernel.result.shape)
    ranked = {size_at(work, point): tactics for point, tactics in reversed(tuned)}
    for point in (
        _scaled(tuned[0][0], symbols, scale) for scale in (SCALES if specializes else ())
    ):
        if all(not size / 2 < size_at(work, point) < size * 2 for size in ranked):
            ranked[size_at(work, point)] = generator.tactics(kernel, point)
    sizes = sorted(ranked)
    general = [
        Variant(ranked[size], {}, dims.is_at_most(work, math.isqrt(size * larger)))
        for size, larger in itertools.pairwise(sizes)
        if ranked[size][0] != ranked[larger][0]
    ]
    # Splitting a product's depth needs few tiles, so the last resort cannot.
    unsplit = [t for t in ranked[sizes[-1]] if not isinstance(t, Tiled) or t.split == 1]
    return [*special, *general, Variant(unsplit, {}, 1)]


def _scaled(point: Point, symbols: Sequence[Symbol], scale: float) -> Point:
    """A point with about `scale` times the work, changing the first dimensions first."""
    moved = dict(point)
    for symbol in symbols:
        size = max(point[symbol], 1)
        moved[symbol] = int(min(max(round(size * scale), symbol.low, 1), symbol.high))
        scale *= size / max(moved[symbol], 1)
    return moved
