"""One GPU, and the driver calls that everything else makes through it."""

from __future__ import annotations

import copy
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from cuda.bindings import driver as cu

from tempra.errors import DeviceError
from tempra.program.records import Target
from tempra.runtime.drivers.cuda.direct import driver, pointer

_SUCCESS = cu.CUresult.CUDA_SUCCESS
_ANY_NEIGHBOURS = 1  # IGNORE_SM_COSCHEDULING, whose enum's name differs between releases
_USE_THE_CPU = 'use device="cpu", or build for another machine with a target such as "sm_90"'
_HINTS = {
    "CUDA_ERROR_OUT_OF_MEMORY": "the GPU is out of memory: "
    "use smaller inputs, fewer contexts or a weight_budget",
    "CUDA_ERROR_NOT_INITIALIZED": "a forked child cannot use its parent's GPU: "
    'start processes with the "spawn" method',
}


def call(function: Callable[..., tuple[Any, ...]], *arguments: Any) -> Any:
    """The first result of a driver function."""
    results = function(*arguments)
    if results[0]:
        raise failure(function, results[0])
    return results[1] if len(results) > 1 else None


def failure(function: Callable[..., Any], status: int) -> DeviceError:
    name = cu.CUresult(status).name
    return DeviceError(
        f"the GPU's driver failed in {function.__name__}: {name}", hint=_HINTS.get(name, "")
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
        self.memory_bytes: int = call(cu.cuDeviceTotalMem, device)
        self._device, self._whole = device, self
        self._clusters: list[Any] = []
        self._parts: dict[tuple[int, ...], Gpu] = {}
        self._capture = threading.Lock()
        self._garbage: list[tuple[Callable[[Any], Any], Any]] = []

    @functools.cached_property
    def _context(self) -> pointer:
        return pointer(int(call(cu.cuDevicePrimaryCtxRetain, self._device)))

    @property
    def is_started(self) -> bool:
        return "_context" in vars(self)

    def __enter__(self) -> None:
        """Make this GPU current in the calling thread, for the length of a `with` block."""
        if status := driver().cuCtxPushCurrent_v2(self._context):
            raise failure(cu.cuCtxPushCurrent, status)

    def __exit__(self, *_: object) -> None:
        driver().cuCtxPopCurrent_v2(None)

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
                with suppress(DeviceError), self._whole:  # a forked child has no context
                    garbage = [self._garbage.pop() for _ in range(len(self._garbage))]
                    cu.cuCtxSynchronize()  # work on any stream may still be using them
                    for release, handle in garbage:
                        release(handle)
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
        with self._capture, self._whole:
            call(cu.cuCtxSynchronize)

    def free_bytes(self) -> int:
        with self:
            return int(call(cu.cuMemGetInfo))

    def mark(self, stream: int) -> Callable[[], None]:
        """A function that waits for whatever is queued on a stream by now."""

        def wait() -> None:
            call(cu.cuEventSynchronize, event)

        with self:
            event = call(cu.cuEventCreate, cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)
            weakref.finalize(wait, cu.cuEventDestroy, event).atexit = False
            call(cu.cuEventRecord, event, stream)
        return wait

    @functools.cached_property
    def intake(self) -> int:
        """The stream on which other libraries hand over tensors, when no other one is at hand."""
        with self:
            return self.stream(self)

    def clusters(self, most: int) -> list[Any]:
        """Equal groups of multiprocessors. They are split once, so that no two overlap."""
        if not self._clusters:
            kind = cu.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
            whole = call(cu.cuDeviceGetDevResource, self._device, kind)
            size = max(whole.sm.smCount // (2 * most), 1) * 2  # they come in pairs
            groups = call(cu.cuDevSmResourceSplitByCount, most, whole, _ANY_NEIGHBOURS, size)
            self._clusters += [group for group in groups if group.sm.smCount]
        return self._clusters

    def part(self, clusters: tuple[int, ...] | None) -> Gpu:
        """This GPU through a green context, whose kernels run only on those clusters."""
        if clusters is None:
            return self
        if clusters not in self._parts:
            groups = [self._clusters[number] for number in clusters]
            with self:
                description = call(cu.cuDevResourceGenerateDesc, groups, len(groups))
                flags = cu.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
                green = call(cu.cuGreenCtxCreate, description, self._device, flags)
            part = copy.copy(self)
            part._context = pointer(int(call(cu.cuCtxFromGreenCtx, green)))
            self._parts[clusters] = part
        return self._parts[clusters]

    def event(self, owner: object, flags: int = 0) -> Any:
        return self.own(owner, cu.cuEventDestroy, call(cu.cuEventCreate, flags))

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
