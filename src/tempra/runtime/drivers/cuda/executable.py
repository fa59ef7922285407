"""A program on a GPU: its functions loaded, and its weights uploaded and prepared."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from cuda.bindings import driver as cu

from tempra.program.records import STATUS
from tempra.runtime.drivers.cuda.events import FaultStatus
from tempra.runtime.drivers.cuda.gpu import Gpu, call
from tempra.runtime.drivers.cuda.kernels import Launcher, LoadedKernels
from tempra.runtime.drivers.cuda.memory import Allocation, Pinned, copy
from tempra.runtime.drivers.cuda.runner import CudaRunner, LoadedProgram
from tempra.runtime.drivers.interface import Share
from tempra.runtime.execution.arguments import ArgumentTable, tables_of
from tempra.runtime.execution.runner import DeviceMemory
from tempra.runtime.execution.shapes import Sizes
from tempra.runtime.execution.streaming import Residency, side_by_side, size_of
from tempra.symbolic.buffer import Buffer, Role
from tempra.symbolic.dtypes import Array


class CudaExecutable:
    threads = 1

    def __init__(self, residency: Residency, weights: Mapping[str, Array], gpu: Gpu) -> None:
        self._gpu, self._program, code = gpu, residency.program, residency.program.code
        self.tables: Sequence[ArgumentTable] = tables_of(self._program)
        with gpu:
            kernels = LoadedKernels(gpu)
            for step in (*code.prepare, *code.steps):
                for launch in step.launches:
                    kernels.load(launch.function, code.binaries)
            on_device, device_bytes = side_by_side(residency.resident)
            on_host, host_bytes = side_by_side(residency.streamed)
            device, host = Allocation(gpu, device_bytes), Pinned(gpu, host_bytes)
            constants = {buffer: device.address + start for buffer, start in on_device.items()}
            constants |= {buffer: host.address + start for buffer, start in on_host.items()}
            self._loaded = LoadedProgram(residency, self.tables, kernels, constants, (device, host))
            self._prepare(weights)

    def runner(
        self, profiles: Sequence[int], share: Share, memory: DeviceMemory | None
    ) -> CudaRunner:
        with (gpu := self._gpu.part(share)):
            return CudaRunner(gpu, self._loaded, profiles, memory)

    def _prepare(self, weights: Mapping[str, Array]) -> None:
        """Run the weights program. What does not stay on the GPU is there only while it is used."""
        gpu, program, constants = self._gpu, self._program, self._loaded.constants
        stream, status = gpu.stream(self), FaultStatus(gpu, program)
        kept = {buffer: constants[buffer] for buffer in self._loaded.residency.resident}
        kept[STATUS] = status.address
        table = ArgumentTable(program.code.prepare)
        launcher = Launcher(gpu, self._loaded.kernels, table, lambda buffer: kept.get(buffer, 0))
        launcher.load(layout := table.layout(Sizes({})), arena=0)
        (sequence := launcher.sequence(layout.launches)).configure(stream)
        places = {table.step_of[number]: place for place, number in enumerate(layout.launches)}
        last_users = {buffer: step for step in table.steps for buffer in step.buffers}
        temporary: dict[Buffer, int] = {}

        def upload(buffer: Buffer, address: int) -> None:
            if buffer.role is not Role.PREPARED:
                array = (weights if buffer.role is Role.WEIGHT else program.literals)[buffer.name]
                copy(address, array.ctypes.data, array.nbytes, stream)

        try:
            for buffer, address in constants.items():
                upload(buffer, address)
            for number, step in enumerate(table.steps):
                for buffer in (b for b in step.buffers if b not in kept and b not in temporary):
                    address = int(call(cu.cuMemAllocAsync, size_of(buffer) or 1, stream))
                    temporary[buffer] = launcher.cells[table.cell_of[buffer]] = address
                    upload(buffer, address)
                if number in places:
                    sequence.start_one(places[number], overlaps=False)
                for buffer in [b for b in temporary if last_users[b] is step]:
                    if buffer.role is Role.PREPARED and buffer in constants:
                        copy(constants[buffer], temporary[buffer], size_of(buffer), stream)
                    call(cu.cuMemFreeAsync, temporary.pop(buffer), stream)
        finally:
            for address in temporary.values():
                cu.cuMemFreeAsync(address, stream)
            call(cu.cuStreamSynchronize, stream)
        status.check()
