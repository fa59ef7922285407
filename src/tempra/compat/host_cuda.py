"""The calls of the CUDA runtime that Polygraphy makes, on host memory, for machines with no GPU."""

from __future__ import annotations

import ctypes
import importlib.util
from types import SimpleNamespace
from typing import Any

from tempra.api import Tensor
from tempra.compat.devices import has_gpu
from tempra.errors import Error

_SUCCESS, _INVALID_VALUE, _OUT_OF_MEMORY = 0, 1, 2
_STREAM = 1  # Any handle will do, since all work is done before its call returns.

_blocks: dict[int, Tensor] = {}


def supply_to_polygraphy() -> None:
    """Polygraphy opens libcudart on first use, unless its wrapper has been made by then."""
    if has_gpu() or not importlib.util.find_spec("polygraphy"):
        return
    cuda: Any = importlib.import_module("polygraphy.cuda.cuda")
    cuda.G_CUDA = cuda.Cuda.__new__(cuda.Cuda)
    cuda.G_CUDA.handle = SimpleNamespace(
        cudaMalloc=_allocate,
        cudaFree=_free,
        cudaMemcpy=_copy,
        cudaMemcpyAsync=_copy,
        cudaStreamCreate=lambda result: _store(result, _STREAM),
        cudaStreamSynchronize=lambda stream: _SUCCESS,
        cudaStreamDestroy=lambda stream: _SUCCESS,
    )


def _store(result: Any, value: int) -> int:
    ctypes.cast(result, ctypes.POINTER(ctypes.c_void_p))[0] = value
    return _SUCCESS


def _allocate(result: Any, size: ctypes.c_size_t) -> int:
    try:
        block = Tensor(max(size.value, 1), "uint8")
    except (Error, MemoryError):
        return _OUT_OF_MEMORY
    _blocks[block.address] = block
    return _store(result, block.address)


def _free(address: ctypes.c_void_p) -> int:
    is_known = not address.value or _blocks.pop(address.value, None) is not None
    return _SUCCESS if is_known else _INVALID_VALUE


def _copy(target: ctypes.c_void_p, source: ctypes.c_void_p, size: ctypes.c_size_t, *_: Any) -> int:
    if size.value and not (target.value and source.value):
        return _INVALID_VALUE
    ctypes.memmove(target, source, size.value)
    return _SUCCESS
