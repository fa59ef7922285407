"""The device that a facade works on. Its clients name none, so it is CUDA's current one."""

from __future__ import annotations

import ctypes
import functools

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
    from cuda.bindings import driver

    status, device = driver.cuCtxGetDevice()
    return f"cuda:{0 if status else int(device)}"


def device_memory_bytes() -> int:
    device = current_device()
    return next(x.memory_bytes for x in tempra.devices() if x.name == device)


def record_event(event: int, stream: int) -> None:
    """Record a client's CUDA event on its stream."""
    from cuda.bindings import driver

    if status := driver.cuEventRecord(event, stream)[0]:
        raise DeviceError(f"cannot record the event {event:#x}: {status.name}")
