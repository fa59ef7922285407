"""Memory on a GPU, freed when nothing refers to it. The GPU must be current in these calls."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import suppress

from cuda.bindings import driver as cu

from tempra.errors import DeviceError, InputError
from tempra.runtime.drivers.cuda.gpu import Gpu, call, open_gpu

# Exported blocks are held until there are this many, or this many bytes of them. One wait for the
# whole GPU then makes them all safe to reuse.
MOST_HELD, MOST_HELD_BYTES = 1024, 2**28
MOST_SEARCHED = 64


class Allocation:
    """Memory straight from the driver, which waits for the kernels that use it before freeing."""

    def __init__(self, gpu: Gpu, size: int) -> None:
        self.nbytes = size
        self.address = int(gpu.own(self, cu.cuMemFree, call(cu.cuMemAlloc, max(size, 1))))

    def cleared(self, stream: int) -> Allocation:
        call(cu.cuMemsetD8Async, self.address, 0, self.nbytes, stream)
        return self


class Pinned:
    """Host memory that every GPU can address, and copy from without the processor."""

    def __init__(self, gpu: Gpu, size: int) -> None:
        flags = cu.CU_MEMHOSTALLOC_DEVICEMAP | cu.CU_MEMHOSTALLOC_PORTABLE
        handle = call(cu.cuMemHostAlloc, max(size, 1), flags)
        self.nbytes, self.address = size, int(gpu.own(self, cu.cuMemFreeHost, handle))


class FreeList:
    """Blocks that were dropped, until someone frees them on a stream that is safe for them."""

    def __init__(self) -> None:
        self.blocks: list[tuple[int, int, bool]] = []  # address, size and `is_exported`
        self.is_used = False

    def drain(self) -> Iterator[tuple[int, int, bool]]:
        """It takes no lock, since the garbage collector may add to the list at any time."""
        with suppress(IndexError):
            while self.blocks:
                yield self.blocks.pop()


class PoolBlock:
    """Memory from the pool. Once it `is_exported`, work that we know nothing of may be using it."""

    __slots__ = ("_dropped", "address", "is_exported", "nbytes")

    def __init__(self, address: int, size: int, dropped: FreeList) -> None:
        self.address, self.nbytes, self.is_exported, self._dropped = address, size, False, dropped

    def __del__(self) -> None:
        self._dropped.blocks.append((self.address, self.nbytes, self.is_exported))


class MemoryPool:
    """The driver's stream-ordered allocator, for tensors that come and go."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._dropped, self._held, self._held_bytes = gpu, FreeList(), FreeList(), 0
        properties = cu.CUmemPoolProps()
        properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = gpu.ordinal
        with gpu:
            self._stream = gpu.stream(self)  # It does no work, so its blocks are ready at once.
            self._handle = call(cu.cuMemPoolCreate, properties)
            keeps = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
            call(cu.cuMemPoolSetAttribute, self._handle, keeps, cu.cuuint64_t(2**63))

    def take_dropped(self, size: int, dropped: FreeList | None = None) -> PoolBlock | None:
        """A block of this size, with no call to the driver. By default, one that nothing uses."""
        dropped = dropped or self._dropped
        for block in dropped.blocks[:MOST_SEARCHED]:
            if block[1] == size and not block[2]:
                try:
                    dropped.blocks.remove(block)
                except ValueError:  # Another thread has it.
                    continue
                return PoolBlock(block[0], size, dropped)
        return None

    def take(self, size: int) -> PoolBlock:
        """A block that is ready on every stream."""
        if len(self._held.blocks) > MOST_HELD or self._held_bytes > MOST_HELD_BYTES:
            self._free_held()
        block = self.take_on(self._stream, size, self._dropped)
        call(cu.cuStreamSynchronize, self._stream)
        return block

    def take_on(self, stream: int, size: int, dropped: FreeList) -> PoolBlock:
        """A block that is ready in a stream's order. The `dropped` ones are freed there first."""
        self._free(dropped, stream)
        dropped.is_used = True
        request = cu.cuMemAllocFromPoolAsync, max(size, 1), self._handle, stream
        try:
            address = call(*request)
        except DeviceError:
            self.trim()
            address = call(*request)
        return PoolBlock(int(address), size, dropped)

    def adopt(self, dropped: FreeList) -> None:
        """Take over a list whose stream has finished, and give its memory back to the driver."""
        self._free(dropped, self._stream)
        dropped.blocks = self._dropped.blocks
        self._shrink()

    def trim(self) -> None:
        """Give all the memory that no tensor holds back to the driver."""
        self._free(self._dropped, self._stream)
        self._free_held()
        self._shrink()

    def _shrink(self) -> None:
        call(cu.cuStreamSynchronize, self._stream)
        call(cu.cuMemPoolTrimTo, self._handle, 0)

    def _free(self, dropped: FreeList, stream: int) -> None:
        for address, size, is_exported in dropped.drain():
            if is_exported:
                self._held.blocks.append((address, size, True))
                self._held_bytes += size
            else:
                call(cu.cuMemFreeAsync, address, stream)

    def _free_held(self) -> None:
        held, self._held_bytes = [*self._held.drain()], 0
        try:
            self._gpu.synchronize()
        except DeviceError:
            self._held.blocks += held
            raise
        for address, _, _ in held:
            call(cu.cuMemFreeAsync, address, self._stream)


@functools.cache
def pool_of(ordinal: int) -> MemoryPool:
    return MemoryPool(open_gpu(ordinal))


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
