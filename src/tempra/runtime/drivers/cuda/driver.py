"""An NVIDIA GPU as a device."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import replace

from cuda.bindings import driver as cu

from tempra.program.records import Target
from tempra.runtime.drivers.cuda import events, memory
from tempra.runtime.drivers.cuda.bench import GpuBench
from tempra.runtime.drivers.cuda.executable import CudaExecutable
from tempra.runtime.drivers.cuda.gpu import call, open_gpu
from tempra.runtime.drivers.cuda.runner import VECTOR_BYTES
from tempra.runtime.drivers.interface import MOST_CLUSTERS, Driver
from tempra.runtime.execution.streaming import Residency
from tempra.symbolic.dtypes import Array


class CudaDriver(Driver):
    shares_host_memory, has_streams, vector_bytes = False, True, VECTOR_BYTES

    def __init__(self, ordinal: int) -> None:
        self.gpu = open_gpu(ordinal)
        self.target_name = self.gpu.target.name

    def __enter__(self) -> None:
        self.gpu.__enter__()

    def __exit__(self, *_: object) -> None:
        self.gpu.__exit__()

    @property
    def model(self) -> str:
        return self.gpu.name

    def total_bytes(self) -> int:
        return self.gpu.memory_bytes

    def free_bytes(self) -> int:
        with self.gpu:
            return int(call(cu.cuMemGetInfo))

    def cluster_sizes(self) -> tuple[int, ...]:
        return self.gpu.cluster_sizes(MOST_CLUSTERS)

    def runs(self, target: Target) -> bool:
        return replace(target, name=target.name.removesuffix("a")) == self.gpu.target

    def link(
        self, residency: Residency, weights: Mapping[str, Array], threads: int | None
    ) -> CudaExecutable:
        return CudaExecutable(residency, weights, self.gpu)

    def bench(self) -> GpuBench:
        return GpuBench(self.gpu.ordinal)

    def allocate(self, size: int) -> memory.PoolBlock:
        pool = memory.pool_of(self.gpu.ordinal)
        if block := pool.take_dropped(size):
            return block
        with self.gpu:
            return pool.take(size)

    def allocate_zeros(self, size: int) -> memory.PoolBlock:
        block = self.allocate(size)
        with self.gpu:
            call(cu.cuMemsetD8Async, block.address, 0, size, self.copy_stream)
            call(cu.cuStreamSynchronize, self.copy_stream)
        return block

    def allocate_pinned(self, size: int) -> memory.Pinned:
        with self.gpu:
            return memory.Pinned(self.gpu, size)

    def check_range(self, address: int, size: int) -> None:
        with self.gpu:
            memory.check_range(self.gpu, address, size)

    def trim(self) -> None:
        if self.gpu.is_started:
            with self.gpu:
                memory.pool_of(self.gpu.ordinal).trim()

    @functools.cached_property
    def copy_stream(self) -> int:
        with self.gpu:
            return self.gpu.stream(self)

    def copy(self, target: int, source: int, size: int, stream: int, origin: Driver) -> None:
        if not isinstance(origin, CudaDriver) or origin.gpu is self.gpu or not size:
            memory.copy(target, source, size, stream)
            return
        # A plain copy cannot reach another GPU's pool without peer access, and this one can.
        here, there = (cu.CUcontext(x.gpu.context.value) for x in (self, origin))
        call(cu.cuMemcpyPeerAsync, target, here, source, there, size, stream)

    def record(self, stream: int) -> events.CudaEvent:
        with self.gpu:
            return events.CudaEvent(self.gpu).record(stream)

    def is_capturing(self, stream: int) -> bool:
        return events.is_capturing(stream)

    def finish(self, stream: int) -> None:
        call(cu.cuStreamSynchronize, stream)

    def synchronize(self) -> None:
        self.gpu.synchronize()
