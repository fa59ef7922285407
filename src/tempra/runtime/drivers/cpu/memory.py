"""Host memory for weights, activations and scratch space."""

from __future__ import annotations

import ctypes
import mmap
from contextlib import suppress

import numpy as np

from tempra.errors import DeviceError
from tempra.symbolic.dtypes import Array

_HUGE_PAGE = 2**21
_MOST_HEADROOM = 2**28
_DATA_FIELD = object.__basicsize__  # in NumPy's ABI, the pointer follows the object's header
_word_at = ctypes.c_int64.from_address


def address_of(array: Array) -> int:
    """`array.ctypes.data`, in a tenth of the time."""
    return _word_at(id(array) + _DATA_FIELD).value


def allocate(size: int, purpose: str) -> Array:
    """Zeroed bytes that start on a page. Huge pages spare kernels most of their TLB misses."""
    slack = _HUGE_PAGE if size >= _HUGE_PAGE else 1
    try:
        pages = mmap.mmap(-1, size + slack, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise out_of_memory(size, purpose) from error
    if slack == _HUGE_PAGE:
        with suppress(AttributeError, OSError):  # not every system has them
            pages.madvise(mmap.MADV_HUGEPAGE)
    memory = np.frombuffer(pages, np.uint8)
    return memory[-address_of(memory) % slack :][:size]


def allocate_roomy(size: int, purpose: str) -> Array:
    """With room for larger shapes, which then keep the pages in use. Untouched pages are free."""
    with suppress(DeviceError):
        return allocate(size + min(3 * size, _MOST_HEADROOM), purpose)
    return allocate(size, purpose)


def out_of_memory(size: int, purpose: str) -> DeviceError:
    return DeviceError(f"there is not enough memory for {purpose}: {size:,} bytes are needed")
