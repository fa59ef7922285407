"""Prefetching activations that overflow the cache.

A product touches short pieces of many rows, or a block of rows all at once and then none for a long
time. The processor's own prefetcher follows neither.
"""

from __future__ import annotations

from collections.abc import Sequence

from tempra.backends.cpu.kernels.tiles import LINE_BYTES
from tempra.backends.cpu.llvm.emitter import Emitter
from tempra.lowering.formulas.lazy import Lazy
from tempra.lowering.kernels import Store
from tempra.symbolic import dims
from tempra.symbolic.buffer import Buffer, Role
from tempra.symbolic.dims import Dim, Shape

_MOST_AT_ONCE = 256  # More elements would fill the queue of cache misses, and stall.


def prefetch_epilogue(f: Emitter, result: Store, position: Sequence[Dim], count: int) -> None:
    """`count` elements of the result from a position, and of any residual laid out alike."""
    if _exceeds(result.shape, f.machine.cache):
        alike = (x.buffer for x in result.values.loads if x.position is result.offsets.value)
        for buffer in dict.fromkeys([result.buffer, *alike]):
            _prefetch(f, buffer, result.at(position)[0], count)


def prefetch_left(f: Emitter, left: Lazy, b: Dim, row: Dim, part: Dim, parts: Dim) -> None:
    """One of the equal parts of a row of left[b, row, k], if its rows are contiguous."""
    if len(left.shape) != 3 or not _exceeds(left.shape, 4 * f.machine.cache):
        return
    count = min(-(-dims.typical(left.shape[2]) // max(dims.typical(parts), 1)), _MOST_AT_ONCE)
    _, rows, k = left.axes
    for load in left.loads:
        is_plain = not load.position.operands and dims.stride(load.offset, k) == 1
        if is_plain and dims.stride(load.offset, rows) != 0:
            at = dict(zip(left.axes, (b, row, part * count), strict=True))
            _prefetch(f, load.buffer, dims.substitute(load.offset, dict(at.items())), count)


def _exceeds(shape: Shape, size: int) -> bool:
    return 4 * dims.typical(dims.product(shape)) > size


def _prefetch(f: Emitter, buffer: Buffer, offset: Dim, count: int) -> None:
    if buffer.role is not Role.STATE:  # Scratch memory is in the cache already.
        start = f.address(buffer, offset)
        for line in range(0, count * buffer.dtype.itemsize, LINE_BYTES):
            f.prefetch(f.advanced(start, line, "i8"))
