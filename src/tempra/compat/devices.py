"""Where a facade works. Its clients name no device, yet pass it that device's addresses."""

from __future__ import annotations

import ctypes
import functools

from tempra.errors import DeviceError
from tempra.tools.facades.machine import check_gpu


@functools.cache
def has_gpu() -> bool:
    """As the client's own CUDA calls see it, whether or not Tempra could use the card."""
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
