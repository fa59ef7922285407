"""Host memory for weights, activations and scratch space."""

from __future__ import annotations

import mmap
from contextlib import suppress

import numpy as np

from tempra.errors import DeviceError
from tempra.runtime.execution.runner import address_of, out_of_memory
from tempra.symbolic.dtypes import Array

_HUGE_PAGE = 2**21
_MOST_HEADROOM = 2**28


def allocate(size: int, purpose: str) -> Array:
    """Zeroed bytes that start on a page. Huge pages spare kernels most of their TLB misses."""
    slack = _HUGE_PAGE if size >= _HUGE_PAGE else 1
    try:
        pages = mmap.mmap(-1, size + slack, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise out_of_memory(size, purpose) from error
    if slack == _HUGE_PAGE:
        with suppress(AttributeError, OSError):  # Not every system has them.
            pages.madvise(mmap.MADV_HUGEPAGE)
    memory = np.frombuffer(pages, np.uint8)
    return memory[-address_of(memory) % slack :][:size]


def allocate_roomy(size: int, purpose: str) -> Array:
    """With room to spare, so that a larger shape reuses its pages. Untouched ones cost nothing."""
    with suppress(DeviceError):
        return allocate(size + min(3 * size, _MOST_HEADROOM), purpose)
    return allocate(size, purpose)
