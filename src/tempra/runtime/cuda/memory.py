"""Memory on a GPU, freed when nothing refers to it. The GPU must be current in these calls."""

from __future__ import annotations

import ctypes

from cuda.bindings import driver as cu

from tempra.runtime.cuda.gpu import Gpu, call


class Allocation:
    def __init__(self, gpu: Gpu, size: int) -> None:
        self.size = size
        self.address = int(gpu.own(self, cu.cuMemFree, call(cu.cuMemAlloc, max(size, 1))))

    def cleared(self, stream: int) -> Allocation:
        call(cu.cuMemsetD8Async, self.address, 0, self.size, stream)
        return self


class Status:
    """Words in host memory that kernels write to, so that reading them costs no copy."""

    def __init__(self, gpu: Gpu, faults: int) -> None:
        flags = cu.CU_MEMHOSTALLOC_DEVICEMAP | cu.CU_MEMHOSTALLOC_PORTABLE
        self.address = int(
            gpu.own(self, cu.cuMemFreeHost, call(cu.cuMemHostAlloc, 8 * (faults + 1), flags))
        )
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
