"""One GPU's context, and the means to call NVIDIA's driver in it."""

from __future__ import annotations

import copy
import ctypes
import functools
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from cuda.bindings import driver as cu

from tempra.errors import DeviceError
from tempra.program.records import Target
from tempra.runtime.drivers.cuda.direct import library, pointer

# The versions of CUDA, as the driver reports them, that are needed for:
OLDEST_DRIVER = 12020  # anything at all; it came with driver 535
DEPENDENT_LAUNCH_DRIVER = 12030  # programmatic dependent launch inside graphs
GREEN_CONTEXT_DRIVER = 12050  # claiming a part of a GPU

_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED
_ANY_NEIGHBOURS = 1  # IGNORE_SM_COSCHEDULING, whose enum's name differs between releases
_USE_THE_CPU = 'use device="cpu", or build for another machine with a target such as "sm_90"'
_HINTS = {
    "CUDA_ERROR_OUT_OF_MEMORY": "the GPU is out of memory: "
    "use smaller inputs, fewer contexts or a weight_budget",
    "CUDA_ERROR_NOT_INITIALIZED": "a forked child cannot use its parent's GPU: "
    'start processes with the "spawn" method',
    "CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED": "a call that waits for the GPU cannot be made "
    "while a CUDA graph is being captured",
}


def call(function: Callable[..., tuple[Any, ...]], *arguments: Any) -> Any:
    """Call a function of cuda-bindings, and give its first result."""
    results = function(*arguments)
    if results[0]:
        raise failure(function.__name__, results[0])
    return results[1] if len(results) > 1 else None


def call_directly(name: str, *arguments: Any) -> None:
    if status := getattr(library(), name)(*arguments):
        raise failure(name, status)


def failure(function: str, status: int) -> DeviceError:
    name = cu.CUresult(status).name
    return DeviceError(f"the GPU's driver failed in {function}: {name}", hint=_HINTS.get(name, ""))


class _CaptureModes(threading.local):
    """The modes to which a thread returns as it leaves each `with gpu` block."""

    def __init__(self) -> None:
        self.stack: list[ctypes.c_int] = []


_modes = _CaptureModes()


class Gpu:
    """A device's primary context, which is the one that PyTorch and the CUDA runtime use too."""

    def __init__(self, ordinal: int, driver_version: int) -> None:
        device = call(cu.cuDeviceGet, ordinal)
        self.device, self._whole, self.driver_version = device, self, driver_version
        major, minor = (self._attribute(f"COMPUTE_CAPABILITY_{x}") for x in ("MAJOR", "MINOR"))
        self.ordinal, self.target = ordinal, Target("cuda", f"sm_{major}{minor}")
        self.name: str = call(cu.cuDeviceGetName, 256, device).split(b"\0")[0].decode()
        self.memory_bytes: int = call(cu.cuDeviceTotalMem, device)
        self._clusters: list[Any] = []
        self._parts: dict[tuple[int, ...], Gpu] = {}

    def _attribute(self, name: str) -> int:
        attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(call(cu.cuDeviceGetAttribute, attribute, self.device))

    @functools.cached_property
    def context(self) -> pointer:
        return pointer(int(call(cu.cuDevicePrimaryCtxRetain, self.device)))

    @property
    def is_whole(self) -> bool:
        return self is self._whole

    @property
    def is_started(self) -> bool:
        return "context" in vars(self)

    def __enter__(self) -> None:
        """Make this GPU current in the calling thread, for the length of a `with` block.

        The thread is also in the relaxed capture mode meanwhile. In any other, allocating, freeing
        or waiting would break a CUDA graph that the caller is capturing, even in another thread.
        """
        driver, mode = library(), ctypes.c_int(_RELAXED)
        if status := driver.cuCtxPushCurrent_v2(self.context):
            raise failure("cuCtxPushCurrent", status)
        driver.cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
        _modes.stack.append(mode)

    def __exit__(self, *_: object) -> None:
        driver = library()
        driver.cuThreadExchangeStreamCaptureMode(ctypes.byref(_modes.stack.pop()))
        driver.cuCtxPopCurrent_v2(None)

    def own(self, owner: object, release: Callable[[Any], Any], handle: Any) -> Any:
        """Release a handle when its owner is collected. At exit, the driver does that itself.

        That can happen in any thread at any time, such as in the middle of the caller's capture.
        So `release` must not wait for the whole device.
        """
        weakref.finalize(owner, self._release, release, handle).atexit = False
        return handle

    def _release(self, release: Callable[[Any], Any], handle: Any) -> None:
        with suppress(DeviceError), self._whole:  # A forked child has no context.
            release(handle)

    def synchronize(self) -> None:
        with self._whole:
            call(cu.cuCtxSynchronize)

    def stream(self, owner: object) -> int:
        handle = call(cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING)
        return int(self.own(owner, cu.cuStreamDestroy, handle))

    def cluster_sizes(self, most: int) -> tuple[int, ...]:
        """Of equal groups of multiprocessors. They are split once, so that no two overlap."""
        if self.driver_version < GREEN_CONTEXT_DRIVER:
            return (self._attribute("MULTIPROCESSOR_COUNT"),)
        if not self._clusters:
            kind = cu.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
            whole = call(cu.cuDeviceGetDevResource, self.device, kind)
            size = max(whole.sm.smCount // (2 * most), 1) * 2  # They come in pairs.
            groups = call(cu.cuDevSmResourceSplitByCount, most, whole, _ANY_NEIGHBOURS, size)
            self._clusters += [group for group in groups if group.sm.smCount]
        return tuple(group.sm.smCount for group in self._clusters)

    def part(self, clusters: tuple[int, ...] | None) -> Gpu:
        """This GPU through a green context, whose kernels run only on those clusters."""
        if clusters is None:
            return self
        if clusters not in self._parts:
            groups = [self._clusters[number] for number in clusters]
            with self:
                description = call(cu.cuDevResourceGenerateDesc, groups, len(groups))
                flags = cu.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
                green = call(cu.cuGreenCtxCreate, description, self.device, flags)
            part = copy.copy(self)
            part.context = pointer(int(call(cu.cuCtxFromGreenCtx, green)))
            self._parts[clusters] = part
        return self._parts[clusters]


@functools.cache
def open_gpu(ordinal: int) -> Gpu:
    try:
        (status,) = cu.cuInit(0)
    except (RuntimeError, OSError) as error:
        raise DeviceError(
            f"there is no GPU: NVIDIA's driver (libcuda) is not installed, or is older than CUDA "
            f"{_spelled(OLDEST_DRIVER)}",
            hint=_USE_THE_CPU,
        ) from error
    if status:
        raise DeviceError(
            f"there is no usable GPU: NVIDIA's driver says {status.name}", hint=_USE_THE_CPU
        )
    if (version := call(cu.cuDriverGetVersion)) < OLDEST_DRIVER:
        raise DeviceError(
            f"NVIDIA's driver is for CUDA {_spelled(version)}, "
            f"and Tempra needs {_spelled(OLDEST_DRIVER)} or later",
            hint='install driver 535 or later, or use device="cpu"',
        )
    if ordinal >= (count := call(cu.cuDeviceGetCount)):
        raise DeviceError(f"there is no cuda:{ordinal}: this process sees {count} GPU(s)")
    return Gpu(ordinal, version)


def _spelled(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"
