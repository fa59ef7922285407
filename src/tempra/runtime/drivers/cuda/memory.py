"""Memory on a GPU, freed when nothing refers to it. The GPU must be current in these calls."""

from __future__ import annotations

import ctypes
import functools
import threading

from cuda.bindings import driver as cu

from tempra.errors import DeviceError, InputError
from tempra.runtime.drivers.cuda.gpu import Gpu, call, open_gpu

# Lent blocks wait until there are this many, or this many bytes, for one wait for the whole GPU.
MOST_LENT, MOST_LENT_BYTES = 1024, 2**28


class Allocation:
    def __init__(self, gpu: Gpu, size: int) -> None:
        self.size = size
        self.address = int(gpu.own(self, cu.cuMemFree, call(cu.cuMemAlloc, max(size, 1))))

    def cleared(self, stream: int) -> Allocation:
        call(cu.cuMemsetD8Async, self.address, 0, self.size, stream)
        return self


class Pinned:
    """Host memory that every GPU can address, and copy from without the processor."""

    def __init__(self, gpu: Gpu, size: int) -> None:
        flags = cu.CU_MEMHOSTALLOC_DEVICEMAP | cu.CU_MEMHOSTALLOC_PORTABLE
        handle = call(cu.cuMemHostAlloc, max(size, 1), flags)
        self.size, self.address = size, int(gpu.own(self, cu.cuMemFreeHost, handle))


class PoolBlock:
    """Memory from a pool. Once it `is_exported`, work that we know nothing of may be using it."""

    __slots__ = ("_returns", "address", "is_exported", "size")

    def __init__(self, address: int, size: int, returns: list[tuple[int, int, bool]]) -> None:
        self.address, self.size, self.is_exported, self._returns = address, size, False, returns

    def __del__(self) -> None:
        self._returns.append((self.address, self.size, self.is_exported))


class MemoryPool:
    """Memory for tensors that come and go, which costs neither the driver's time nor a wait."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._lock = gpu, threading.Lock()
        self._returns: list[tuple[int, int, bool]] = []
        self._lent: list[int] = []
        self._lent_bytes = 0
        properties = cu.CUmemPoolProps()
        properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = gpu.ordinal
        with gpu:
            self._stream = cu.CUstream(gpu.stream(self))  # always idle, so blocks are ready at once
            self._handle = call(cu.cuMemPoolCreate, properties)
            keeps = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
            call(cu.cuMemPoolSetAttribute, self._handle, keeps, cu.cuuint64_t(2**63))

    def take(self, size: int) -> PoolBlock:
        request = cu.cuMemAllocFromPoolAsync, max(size, 1), self._handle, self._stream
        self._recycle(waits=len(self._lent) > MOST_LENT or self._lent_bytes > MOST_LENT_BYTES)
        try:
            address = call(*request)
        except DeviceError:
            self.trim()
            address = call(*request)
        call(cu.cuStreamSynchronize, self._stream)
        return PoolBlock(int(address), size, self._returns)

    def trim(self) -> None:
        """Give all the memory that no tensor holds back to the driver."""
        self._recycle(waits=True)
        call(cu.cuStreamSynchronize, self._stream)
        call(cu.cuMemPoolTrimTo, self._handle, 0)

    def _recycle(self, waits: bool) -> None:
        with self._lock:
            while self._returns:
                address, size, is_exported = self._returns.pop()
                if is_exported:
                    self._lent.append(address)
                    self._lent_bytes += size
                else:
                    call(cu.cuMemFreeAsync, address, self._stream)
            if waits:
                self._gpu.synchronize()
                self._lent_bytes = 0
                while self._lent:
                    call(cu.cuMemFreeAsync, self._lent.pop(), self._stream)


@functools.cache
def pool_of(ordinal: int) -> MemoryPool:
    return MemoryPool(open_gpu(ordinal))


class Status:
    """Words in host memory that kernels write to, so that reading them costs no copy."""

    def __init__(self, gpu: Gpu, faults: int) -> None:
        self._memory = Pinned(gpu, 8 * (faults + 1))
        self.address = self._memory.address
        self._words = (ctypes.c_int64 * (faults + 1)).from_address(self.address)
        self._words[0] = 0

    def take(self) -> tuple[int, int] | None:
        """The code and the value of a failed check, if there was one since the last call."""
        code, self._words[0] = self._words[0], 0
        return (code, self._words[code]) if code else None


def copy(target: int, source: int, size: int, stream: int) -> None:
    """Queue a copy. The driver knows which addresses are the host's, and which the GPU's."""
    if size:
        call(cu.cuMemcpyAsync, target, source, size, stream)


def check_range(gpu: Gpu, address: int, size: int) -> None:
    """Refuse a stretch of addresses that starts or ends outside this GPU's memory."""
    attribute = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    for end in (address, address + size - 1) if size else ():
        if cu.cuPointerGetAttribute(attribute, end) != (cu.CUresult.CUDA_SUCCESS, gpu.ordinal):
            raise InputError(
                f"the {size:,} bytes at {address:#x} are not all memory of cuda:{gpu.ordinal}"
            )
