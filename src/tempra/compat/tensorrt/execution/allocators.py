"""The allocators with which a client gives a context its memory and its outputs."""

from __future__ import annotations

import weakref
from typing import Any

from tempra.compat.tensorrt.foundation.reporting import left_to_subclass
from tempra.compat.tensorrt.foundation.values import Dims
from tempra.errors import DeviceError
from tempra.tools.facades.machine import ALIGNMENT, wait_for_stream


class IOutputAllocator:
    # It takes the tensor's name, its address so far, a size and an alignment, and gives an address.
    reallocate_output = left_to_subclass("reallocate_output")

    def reallocate_output_async(
        self, tensor_name: str, memory: int, size: int, alignment: int, stream: int
    ) -> Any:
        return self.reallocate_output(tensor_name, memory, size, alignment)

    def notify_shape(self, tensor_name: str, shape: Dims) -> None:
        pass


class IGpuAllocator:
    """A subclass defines `allocate(size, alignment, flags)` and `deallocate(memory)`."""

    allocate = left_to_subclass("allocate")
    deallocate = left_to_subclass("deallocate")

    def allocate_async(self, size: int, alignment: int, flags: int, stream: int) -> Any:
        return self.allocate(size, alignment, flags)

    def deallocate_async(self, memory: int, stream: int) -> Any:
        return self.deallocate(memory)

    def reallocate(self, address: int, alignment: int, new_size: int) -> Any:
        """Tempra never asks for this. None means that memory cannot be resized."""
        return None


class IGpuAsyncAllocator(IGpuAllocator):
    """A subclass defines the two methods that take a stream."""

    allocate_async = left_to_subclass("allocate_async")
    deallocate_async = left_to_subclass("deallocate_async")

    def allocate(self, size: int, alignment: int, flags: int) -> Any:
        return self.allocate_async(size, alignment, flags, 0)

    def deallocate(self, memory: int) -> Any:
        return self.deallocate_async(memory, 0)


def allocate_for(owner: object, allocator: IGpuAllocator, size: int, device: str) -> int:
    """The address of memory that is ready for any stream, and is given back with its owner."""
    if not (address := allocator.allocate_async(size, ALIGNMENT, 0, 0)):
        raise DeviceError(f"the client's allocator gave no memory for {size:,} bytes")
    weakref.finalize(owner, allocator.deallocate_async, address, 0).atexit = False
    wait_for_stream(device, 0)
    return int(address)
