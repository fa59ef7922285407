"""A program on a GPU: its functions loaded, and its weights uploaded and prepared."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from cuda.bindings import driver as cu

from tempra.program.records import STATUS
from tempra.runtime.claims import Share
from tempra.runtime.drivers.cuda.context import CudaContext
from tempra.runtime.drivers.cuda.gpu import Gpu, call
from tempra.runtime.drivers.cuda.kernels import BoundLaunch, LoadedKernels
from tempra.runtime.drivers.cuda.memory import Allocation, Pinned, Status, copy
from tempra.runtime.drivers.cuda.runner import Shared
from tempra.runtime.execution.shapes import Sizes, fault_error
from tempra.runtime.execution.streaming import Residency, side_by_side, size_of
from tempra.runtime.tensors.dlpack import TensorView
from tempra.symbolic.buffer import Buffer, Role
from tempra.symbolic.dtypes import Array


class CudaExecutable:
    def __init__(self, residency: Residency, weights: Mapping[str, Array], gpu: Gpu) -> None:
        program, code = residency.program, residency.program.code
        with gpu:
            library = LoadedKernels(gpu)
            for step in (*code.prepare, *code.steps):
                for launch in step.launches:
                    library.load(launch.function, code.binaries)
            on_device, device_bytes = side_by_side(residency.resident)
            on_host, host_bytes = side_by_side(residency.streamed)
            device, host = Allocation(gpu, device_bytes), Pinned(gpu, host_bytes)
            constants = {buffer: device.address + start for buffer, start in on_device.items()}
            constants |= {buffer: host.address + start for buffer, start in on_host.items()}
            self._shared = Shared(gpu, program, library, constants, residency, (device, host))
            self._prepare(weights)

    def context(
        self, profiles: Sequence[int], share: Share, memory: TensorView | None = None
    ) -> CudaContext:
        shared = replace(self._shared, gpu=self._shared.gpu.part(share))
        return CudaContext(shared, profiles, memory)

    def _prepare(self, weights: Mapping[str, Array]) -> None:
        """Run the weights program. What does not stay on the GPU is there only while it is used."""
        shared, program, sizes = self._shared, self._shared.program, Sizes({})
        stream, status = shared.gpu.stream(self), Status(shared.gpu, len(program.code.faults))
        kept = {buffer: shared.constants[buffer] for buffer in shared.residency.resident}
        kept[STATUS] = status.address
        last_users = {buffer: step for step in program.code.prepare for buffer in step.buffers}
        passing: dict[Buffer, int] = {}

        def upload(buffer: Buffer, address: int) -> None:
            if buffer.role is not Role.PREPARED:
                array = (weights if buffer.role is Role.WEIGHT else program.literals)[buffer.name]
                copy(address, array.ctypes.data, array.nbytes, stream)

        try:
            for buffer, address in shared.constants.items():
                upload(buffer, address)
            for step in program.code.prepare:
                for buffer in (b for b in step.buffers if b not in kept and b not in passing):
                    passing[buffer] = int(call(cu.cuMemAllocAsync, size_of(buffer) or 1, stream))
                    upload(buffer, passing[buffer])
                for launch in sizes.launches([step]):
                    address_of = (kept | passing).__getitem__
                    BoundLaunch(launch, shared.library, sizes, address_of).start(stream)
                for buffer in [b for b in passing if last_users[b] is step]:
                    if buffer.role is Role.PREPARED and buffer in shared.constants:
                        copy(shared.constants[buffer], passing[buffer], size_of(buffer), stream)
                    call(cu.cuMemFreeAsync, passing.pop(buffer), stream)
        finally:
            for address in passing.values():
                cu.cuMemFreeAsync(address, stream)
            call(cu.cuStreamSynchronize, stream)
        if failure := status.take():
            raise fault_error(program, sizes, *failure)
