"""One GPU, and the driver calls that everything else makes through it."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from cuda.bindings import driver as cu

from tempra.errors import DeviceError
from tempra.plan.program import Target

_SUCCESS = cu.CUresult.CUDA_SUCCESS
_USE_THE_CPU = 'use device="cpu", or build for another machine with a target such as "sm_90"'


def call(function: Callable[..., tuple[Any, ...]], *arguments: Any) -> Any:
    """The first result of a driver function."""
    results = function(*arguments)
    if results[0]:
        check(function, results[0])
    return results[1] if len(results) > 1 else None


def check(function: Callable[..., Any], status: Any) -> None:
    if status != _SUCCESS:
        is_full = status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY
        raise DeviceError(
            f"the GPU's driver failed in {function.__name__}: {status.name}",
            hint="the GPU is out of memory: use smaller inputs or fewer contexts"
            if is_full
            else "",
        )


class Gpu:
    """A device's primary context, which is the one that PyTorch and the CUDA runtime use too."""

    def __init__(self, ordinal: int) -> None:
        device = call(cu.cuDeviceGet, ordinal)
        attributes = cu.CUdevice_attribute
        major = call(
            cu.cuDeviceGetAttribute, attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device
        )
        minor = call(
            cu.cuDeviceGetAttribute, attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device
        )
        self.ordinal, self.target = ordinal, Target("cuda", f"sm_{major}{minor}")
        self.name: str = call(cu.cuDeviceGetName, 256, device).split(b"\0")[0].decode()
        self._device = device
        self._capture = threading.Lock()
        self._garbage: list[tuple[Callable[[Any], Any], Any]] = []

    @functools.cached_property
    def _context(self) -> Any:
        return call(cu.cuDevicePrimaryCtxRetain, self._device)

    def __enter__(self) -> None:
        """Make this GPU current in the calling thread, for the length of a `with` block."""
        call(cu.cuCtxPushCurrent, self._context)

    def __exit__(self, *_: object) -> None:
        cu.cuCtxPopCurrent()

    def own(self, owner: object, release: Callable[[Any], Any], handle: Any) -> Any:
        """Release a handle when its owner is collected. At exit, the driver does that itself."""
        weakref.finalize(owner, self._release, release, handle).atexit = False
        return handle

    def _release(self, release: Callable[[Any], Any], handle: Any) -> None:
        self._garbage.append((release, handle))
        self._collect()

    def _collect(self) -> None:
        """Releasing waits for the whole GPU, which would break a capture: then it is put off."""
        if self._garbage and self._capture.acquire(blocking=False):
            try:
                if cu.cuCtxPushCurrent(self._context)[0] == _SUCCESS:
                    garbage = [self._garbage.pop() for _ in range(len(self._garbage))]
                    cu.cuCtxSynchronize()  # work on any stream may still be using them
                    for release, handle in garbage:
                        release(handle)
                    cu.cuCtxPopCurrent()
            finally:
                self._capture.release()

    @contextmanager
    def capturing(self, stream: int) -> Iterator[list[Any]]:
        """Record a stream's launches. Afterwards, the list holds the graph."""
        graph: list[Any] = []
        with self._capture:
            call(
                cu.cuStreamBeginCapture,
                stream,
                cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED,
            )
            try:
                yield graph
            finally:
                graph.append(call(cu.cuStreamEndCapture, stream))
        self._collect()

    def synchronize(self) -> None:
        with self._capture:
            call(cu.cuCtxSynchronize)

    def stream(self, owner: object) -> int:
        handle = call(cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING)
        return int(self.own(owner, cu.cuStreamDestroy, handle))


@functools.cache
def open_gpu(ordinal: int) -> Gpu:
    try:
        (status,) = cu.cuInit(0)
    except (RuntimeError, OSError) as error:
        raise DeviceError(
            "there is no GPU: NVIDIA's driver (libcuda) is not installed", hint=_USE_THE_CPU
        ) from error
    if status != _SUCCESS:
        raise DeviceError(
            f"there is no usable GPU: NVIDIA's driver says {status.name}", hint=_USE_THE_CPU
        )
    if ordinal >= (count := call(cu.cuDeviceGetCount)):
        raise DeviceError(f"there is no cuda:{ordinal}: this process sees {count} GPU(s)")
    return Gpu(ordinal)
