"""Try launches on a GPU, for the tuner. Buffers hold random numbers: zeros would run too fast."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from cuda.bindings import driver as cu

from tempra.program.records import STATUS, Launch, Placement, Step, buffers_of
from tempra.runtime.drivers.cuda.events import CudaEvent
from tempra.runtime.drivers.cuda.gpu import call, open_gpu
from tempra.runtime.drivers.cuda.kernels import Launcher, LoadedKernels
from tempra.runtime.drivers.cuda.memory import Allocation, Pinned, copy
from tempra.runtime.drivers.cuda.replay import Replay
from tempra.runtime.execution.arguments import ArgumentTable
from tempra.runtime.execution.shapes import Sizes, aligned, arrange
from tempra.symbolic.buffer import Buffer, Role
from tempra.symbolic.dtypes import I8, U8, Array, DType, is_float

NOISE_ELEMENTS = 2**18
WEIGHT_SCALE = 0.04  # keeps the results of typical layers near the size of their inputs
BYTE_SCALE = 20
SAMPLE_ELEMENTS = 2**14  # from each of the start, the middle and the end of a result
MOST_FAULTS = 2**16
LEAST_LAUNCHES = 12  # in one graph, so that the cost of starting it is spread thin
ROUNDS, ROUND_SECONDS = 5, 1e-3


class GpuBench:
    def __init__(self, ordinal: int) -> None:
        self._gpu = open_gpu(ordinal)
        self.name = self._gpu.name
        self._library = LoadedKernels(self._gpu)
        self._memory: dict[Buffer, Allocation] = {}
        self._noise: dict[tuple[DType, float], Allocation] = {}
        with self._gpu:
            self._stream = self._gpu.stream(self)
            self._status = Pinned(self._gpu, 8 * (MOST_FAULTS + 1))
            self._arena = Allocation(self._gpu, 0)

    def sample(
        self, launch: Launch, binaries: Sequence[bytes], sizes: dict[str, int], result: Buffer
    ) -> Array:
        size = Sizes(sizes)
        with self._gpu:
            step = Step("", (), (launch,))
            addresses = self._apart(step.buffers, size)
            self._fill(addresses[result], result, size.bytes(result))  # It may write only a part.
            self._replay([step], binaries, size, addresses, 1).start(self._stream)
            count = min(size(result.size), SAMPLE_ELEMENTS)
            sample = np.empty((3, count), result.dtype)
            for third, row in enumerate(sample):
                start = (size(result.size) - count) * third // 2 * result.dtype.itemsize
                copy(row.ctypes.data, addresses[result] + start, row.nbytes, self._stream)
            call(cu.cuStreamSynchronize, self._stream)
            if result in self._memory:  # a later kernel may read it
                self._fill(addresses[result], result, size.bytes(result))
        return sample

    def seconds(
        self,
        steps: Sequence[Step],
        placements: Sequence[Placement],
        binaries: Sequence[bytes],
        sizes: dict[str, int],
    ) -> float:
        size = Sizes(sizes)
        with self._gpu:
            buffers = buffers_of(steps)
            if len(steps) == 1:
                addresses = self._apart(buffers, size)
            else:
                offsets, total = arrange(placements, size)
                addresses = self._own_memory([b for b in buffers if b not in offsets], size)
                base = self._room(total)
                addresses |= {buffer: base + offset for buffer, offset in offsets.items()}
            passes = -(-LEAST_LAUNCHES // len(size.launches(steps)))
            replay = self._replay(steps, binaries, size, addresses, passes)
            replay.make_graph()
            repeats = int(ROUND_SECONDS / self._time(replay, 1)) + 1
            return statistics.median(self._time(replay, repeats) for _ in range(ROUNDS)) / passes

    def _time(self, replay: Replay, repeats: int) -> float:
        start, end = self._events
        replay.start(self._stream)  # keeps the GPU busy while the others are queued
        start.record(self._stream)
        for _ in range(repeats):
            replay.start(self._stream)
        return end.record(self._stream).seconds_since(start) / repeats

    @cached_property
    def _events(self) -> list[CudaEvent]:
        return [CudaEvent(self._gpu, is_timed=True) for _ in range(2)]

    def _replay(
        self,
        steps: Sequence[Step],
        binaries: Sequence[bytes],
        size: Sizes,
        addresses: dict[Buffer, int],
        passes: int,
    ) -> Replay:
        table = ArgumentTable(steps)
        for launch in size.launches(steps):
            self._library.load(launch.function, binaries)
        launcher = Launcher(self._gpu, self._library, table, addresses.__getitem__)
        return Replay(launcher, table.layout(size), arena=0, rounds=passes)

    def _apart(self, buffers: Sequence[Buffer], size: Sizes) -> dict[Buffer, int]:
        """Addresses for one kernel's buffers, with its activations freshly filled."""
        addresses = self._own_memory([b for b in buffers if b.role is not Role.ACTIVATION], size)
        activations = [buffer for buffer in buffers if buffer not in addresses]
        address = self._room(sum(aligned(size.bytes(buffer)) for buffer in activations))
        for buffer in activations:
            addresses[buffer] = address
            self._fill(address, buffer, size.bytes(buffer))
            address += aligned(size.bytes(buffer))
        return addresses

    def _room(self, size: int) -> int:
        if size > self._arena.nbytes:
            self._arena = Allocation(self._gpu, size)
        return self._arena.address

    def _own_memory(self, buffers: Sequence[Buffer], size: Sizes) -> dict[Buffer, int]:
        for buffer in buffers:
            if buffer not in self._memory or self._memory[buffer].nbytes < size.bytes(buffer):
                memory = self._memory[buffer] = Allocation(self._gpu, size.bytes(buffer))
                if buffer.role is Role.STATE:
                    memory.cleared(self._stream)
                else:
                    self._fill(memory.address, buffer, memory.nbytes)
        return {buffer: self._memory[buffer].address for buffer in buffers} | {
            STATUS: self._status.address
        }

    def _fill(self, address: int, buffer: Buffer, size: int) -> None:
        """Floats and bytes are noise. Other integers are 1, which suits masks and indices."""
        key = dtype, scale = buffer.dtype, WEIGHT_SCALE if buffer.is_constant else 1.0
        if key not in self._noise:
            noise = np.random.default_rng(0).normal(0, scale, NOISE_ELEMENTS)
            if dtype in (I8, U8):
                noise = np.rint(noise / scale * BYTE_SCALE).astype(I8)
                noise = noise.clip(0) if dtype == U8 else noise  # as after a ReLU
            elif not is_float(dtype):
                noise = np.ones_like(noise)
            values = noise.astype(dtype)
            self._noise[key] = Allocation(self._gpu, values.nbytes)
            copy(self._noise[key].address, values.ctypes.data, values.nbytes, self._stream)
        done = min(size, self._noise[key].nbytes)
        copy(address, self._noise[key].address, done, self._stream)
        while done < size:
            copy(address + done, address, min(done, size - done), self._stream)
            done *= 2
