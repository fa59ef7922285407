"""Device memory, which is a `tempra.Tensor` of bytes, and copies to and from it."""

from __future__ import annotations

from typing import Any

import numpy as np

import tempra
from tempra.compat.topsinference.devices import claimed_device
from tempra.errors import InputError, located


def mem_alloc(size: int) -> tempra.Tensor:
    return tempra.Tensor(size, "uint8", claimed_device())


def mem_free(memory: tempra.Tensor) -> None:
    """Nothing to do: memory is freed with its last reference, so queued work keeps it alive."""


def create_tensor(shape: Any, dtype: Any) -> tempra.Tensor:
    return tempra.Tensor(shape, dtype, claimed_device())


def _start_of(name: str, memory: Any, size: int) -> tempra.Tensor:
    """The first `size` bytes of any contiguous tensor, without a copy."""
    with located(name):
        return tempra.Tensor.from_dlpack(memory).view(size, "uint8")


def copy(src: Any, dst: Any, size: int) -> None:
    source = np.ascontiguousarray(src) if isinstance(src, np.ndarray) else src
    tempra.copy(_start_of("the target", dst, size), _start_of("the source", source, size))


def copy_async(src: Any, dst: Any, size: int, stream: tempra.Stream) -> Any:
    # Few clients look at the future, so a size that cannot fit is refused now.
    if size > min(src.nbytes, dst.nbytes):
        raise InputError(f"cannot copy {size} bytes from {src.nbytes} bytes to {dst.nbytes}")
    return stream.submit(copy, src, dst, size)
