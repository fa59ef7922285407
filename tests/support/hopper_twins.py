"""Portable twins of `tempra.backends.cuda.triton.hopper`, for Triton's interpreter.

A block's partitions are threads, of which one runs until it has to wait. Copies are instant.
"""

import contextvars
import threading
from concurrent.futures import ThreadPoolExecutor

import triton.language as tl

from support import twins

_RUNNING = threading.Condition()
_PARTITION = contextvars.ContextVar("partition")
_waits = {}  # for each partition that has not ended, whether it can go on


def warp_specialize(partitions, warps, registers):
    def run(number, function, arguments):
        _PARTITION.set(number)
        with _RUNNING:
            try:
                function(*arguments)
            finally:
                del _waits[number]
                _RUNNING.notify_all()

    _waits.update(dict.fromkeys(range(len(partitions)), lambda: True))
    with ThreadPoolExecutor(len(partitions)) as pool:
        jobs = [
            pool.submit(contextvars.copy_context().run, run, number, *partition)
            for number, partition in enumerate(partitions)
        ]
    for job in reversed(jobs):  # If the producer failed, the others have only waited in vain.
        job.result()


def _number(x):
    return x.handle.data.item() if isinstance(x, tl.tensor) else x


class _Barrier:
    phases = pending_bytes = 0


def barriers(count):
    return [_Barrier() for _ in range(count)]


def wait(ring, use):
    """As in the hardware, only the parity of a phase is compared."""
    rounds, slot = divmod(_number(use), len(ring))
    is_complete = _waits[_PARTITION.get()] = lambda: (ring[slot].phases - rounds) % 2 == 1
    _RUNNING.notify_all()
    _RUNNING.wait_for(lambda: is_complete() or not any(x() for x in _waits.values()))
    assert ring[slot].phases == rounds + 1, "a deadlock, or a wait for the wrong phase"


def signal(ring, use, condition):
    ring[_number(use) % len(ring)].phases += bool(_number(condition))


def expect(ring, use, size):
    ring[_number(use) % len(ring)].pending_bytes += size


def tiles(descriptor, count):
    return [None] * count


def fetch(descriptor, place, ring, slot, arrivals, use):
    tile = descriptor.load(place)
    ring[_number(slot) % len(ring)] = tile.reshape(tile.numel // tile.shape[-1], tile.shape[-1])
    barrier = arrivals[_number(use) % len(arrivals)]
    barrier.pending_bytes -= tile.handle.data.nbytes
    signal(arrivals, use, barrier.pending_bytes == 0)


def read(ring, slot, like):
    return ring[_number(slot) % len(ring)]


def store(descriptor, place, ring, slot, tile):
    ring[_number(slot)] = tile
    descriptor.store(place, tile.reshape(descriptor.block_shape))


def wait_for_stores():
    """They have finished."""


def zeros(rows, columns, dtype, operands):
    return tl.zeros((rows, columns), dtype)


def multiply(lefts, rights, use, sums):
    left, right = (read(ring, use, None) for ring in (lefts, rights))
    return dot(left, [tl.trans(right)], 0, sums)


def finished(sums, pending):
    return sums if len(sums) > 1 else sums[0]


def weights(dtype, count, depth, columns):
    return [None] * count


def keep(ring, slot, tile, widens):
    ring[slot] = tile


def dot(tile, ring, slot, sums):
    if tile.dtype == tl.uint8:
        return twins.dot_unsigned(tile, ring[slot], sums)
    return tl.dot(tile, ring[slot], sums, out_dtype=sums.dtype)


def start(tile):
    """There are no layouts."""
    return tile


row_major = widened = start
multiply_unsigned, dot_unsigned = multiply, dot
