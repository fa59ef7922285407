"""A stable merge sort, as passes that make ever longer runs.

Each key is packed with its column into one 64-bit word, so no two are equal. When only the first k
are wanted, every run keeps just its first k.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace

from tempra.backends.cuda.kernels.tactic import power_of_two_above
from tempra.lowering.formulas.lazy import Lazy, Position, pointwise, stored_in, strides_of
from tempra.lowering.kernel_graph import KernelBuilder
from tempra.lowering.kernels import Kernel, LoopKernel, Store
from tempra.lowering.serial import SortKernel, within
from tempra.symbolic import dims, scalar
from tempra.symbolic.dims import Dim
from tempra.symbolic.dtypes import I32, I64, is_float
from tempra.symbolic.scalar import Scalar, apply, select

RANKED_RUN, BITONIC_RUN, SELECTION_RUN = 256, 512, 1024  # the first runs, by method
MOST_SELECTED = 32
FAN_IN = 16  # runs that one pass merges, unless there are many keys
MANY_KEYS = 2**15
_LOW, LAST_WORD = 2**32 - 1, 2**63 - 1


@dataclass(frozen=True)
class SortPass(Kernel):
    """Reads sorted runs of `run` words from one half of its result, and writes the other half.

    The first pass, with runs of 1, reads `words` instead.
    """

    words: Lazy
    number: int
    wanted: Dim

    @property
    def selects(self) -> bool:
        return dims.at_most(self.wanted, MOST_SELECTED)

    @property
    def is_bitonic(self) -> bool:
        return not self.selects and dims.typical(dims.product(self.words.shape)) > MANY_KEYS

    @property
    def first_run(self) -> int:
        length = power_of_two_above(max(dims.typical(self.words.shape[1]), MOST_SELECTED))
        if self.selects:
            return min(length, SELECTION_RUN)
        return min(length, BITONIC_RUN) if self.is_bitonic else RANKED_RUN

    @property
    def fan_in(self) -> int:
        return 2 if self.is_bitonic else FAN_IN

    @property
    def operands(self) -> tuple[Lazy, ...]:
        return (self.words,) * (self.number == 0)

    @property
    def run(self) -> int:
        return self.first_run * self.fan_in ** (self.number - 1) if self.number else 1

    @property
    def is_needed(self) -> Dim:
        return dims.is_at_most(self.run + 1, self.words.shape[1]) if self.number else 1


def add_sorting(kernel: SortKernel, builder: KernelBuilder) -> None:
    columns = sorted_columns(
        kernel.keys, kernel.result.shape[1], kernel.descending, builder, kernel
    )
    builder.add(LoopKernel(replace(kernel.result, values=columns)))


def sorted_columns(
    keys: Lazy, wanted: Dim, descending: bool, builder: KernelBuilder, owner: Kernel
) -> Lazy:
    """For each row of keys, the columns of the first `wanted` in order."""
    length = keys.shape[1]

    def key(row: Dim, column: Dim) -> Scalar:
        ordered = _as_ordered_integer(keys[row, column])
        return apply("xor", ordered, -1) if descending else ordered

    def by(digit: Callable[[Position], Scalar], count: Dim) -> Lazy:
        words = pointwise(keys.shape, lambda at: apply("shl", digit(at), 32) + scalar.index(at[1]))
        return _sorted_words(replace(words, nodes=owner.nodes), count, builder)

    if keys.value.dtype.itemsize <= 4:
        return by(lambda at: key(*at), wanted)
    # Keys of 64 bits are sorted by their low halves, and then, stably, by their high ones.
    first = by(lambda at: apply("and", key(*at), _LOW) - 2**31, length)

    def earlier(row: Dim, place: Scalar) -> Scalar:
        return first[row, within(place, length)[1]]

    def high(at: Position) -> Scalar:
        return apply("shr", key(at[0], within(first[at], length)[1]), 32)

    second = by(high, wanted)
    return replace(
        second, value=pointwise(second.shape, lambda at: earlier(at[0], second[at])).value
    )


def _as_ordered_integer(x: Scalar) -> Scalar:
    """An int64 with the same order, within int32 if `x` has 32 bits. NaN is above all numbers."""
    bits = 64 if x.dtype.itemsize == 8 else 32
    highest = 2 ** (bits - 1) - 1
    if not is_float(x.dtype):
        is_unsigned = x.dtype.kind == "u" and x.dtype.itemsize >= 4
        return x.to(I64) + (-highest - 1) if is_unsigned else x.to(I64)
    word = scalar.bitcast(x, I64 if bits == 64 else I32).to(I64)
    magnitude = apply("and", word, highest)
    signed = select(apply("lt", word, 0), apply("neg", magnitude), magnitude)  # so -0 equals 0
    return select(apply("eq", x, x), signed, highest)


def _sorted_words(words: Lazy, wanted: Dim, builder: KernelBuilder) -> Lazy:
    """The low halves of each row's first words, in order."""
    shape = (2, *words.shape)
    buffer = builder.buffer(I64, dims.product(shape), constant=words.is_constant)
    halves = replace(stored_in(buffer, shape), nodes=words.nodes)
    result = Store.strided(buffer, strides_of(shape), halves)
    first = SortPass(result, words, 0, wanted)
    if not (first.selects or first.is_bitonic):  # Ranking reads each word many times.
        first = replace(first, words=builder.store(words, range(2)))
    later = (replace(first, number=number) for number in itertools.count(1))
    passes = [first, *itertools.takewhile(lambda each: each.run <= _LOW, later)]
    for each in passes:
        if each.is_needed != 0:
            builder.add(each)
    last = dims.total(each.is_needed for each in passes[1:]) % 2
    ranked = halves.view((words.shape[0], wanted), lambda at: (last, *at))
    return replace(ranked, value=apply("and", ranked.value, _LOW))
