"""The device that a facade works on. Its clients name none, so it is CUDA's current one."""

from __future__ import annotations

import ctypes
import functools
from typing import Any

import tempra
from tempra.errors import DeviceError
from tempra.tools.facades.machine import check_gpu


@functools.cache
def has_gpu() -> bool:
    """Whether the client's own CUDA calls see a GPU, even one that Tempra cannot use."""
    try:
        return bool(ctypes.CDLL("libcuda.so.1").cuInit(0) == 0)
    except OSError:
        return False


def current_device() -> str:
    """The GPU that `cudaSetDevice` chose for this thread, or with no GPU the CPU."""
    if not has_gpu():
        return "cpu"
    try:
        check_gpu()
    except DeviceError as error:
        hint = f"{error.hint}; here, CUDA_VISIBLE_DEVICES= chooses the CPU"
        raise DeviceError(error.message, hint=hint) from error
    status, device = _cuda().cuCtxGetDevice()
    return f"cuda:{0 if status else int(device)}"


def device_memory_bytes() -> int:
    device = current_device()
    return next(x.memory_bytes for x in tempra.devices() if x.name == device)


def has_other_context(device: str) -> bool:
    """Whether this thread's CUDA context is one that the client made, as PyCUDA's `autoinit` does.

    Tempra works in the device's primary context, which cannot use the other's streams.
    """
    if device == "cpu":
        return False
    return int(_cuda().cuCtxGetCurrent()[1]) not in (0, _primary_context(device))


def wait_in_client_context(stream: int) -> None:
    _call(_cuda().cuStreamSynchronize, stream)


def record_event(event: int, stream: int) -> None:
    """Record a client's CUDA event on its stream."""
    _call(_cuda().cuEventRecord, event, stream)


@functools.cache
def _primary_context(device: str) -> int:
    (context,) = _call(_cuda().cuDevicePrimaryCtxRetain, int(device.partition(":")[2]))
    return int(context)


@functools.cache
def _cuda() -> Any:
    from cuda.bindings import driver

    return driver


def _call(function: Any, *arguments: int) -> list[Any]:
    status, *results = function(*arguments)
    if status:
        raise DeviceError(f"the GPU's driver failed in {function.__name__}: {status.name}")
    return results
