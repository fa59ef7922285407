"""A program on a GPU: its functions loaded, and its weights uploaded and prepared."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from cuda.bindings import driver as cu

from tempra.graph.buffer import Buffer, Role
from tempra.graph.dtypes import Array
from tempra.plan.program import STATUS, Program, Step, buffers_of
from tempra.runtime.context import Context
from tempra.runtime.cuda.context import CudaContext
from tempra.runtime.cuda.gpu import call, open_gpu
from tempra.runtime.cuda.kernels import BoundLaunch, Library
from tempra.runtime.cuda.memory import Allocation, Status, copy
from tempra.runtime.cuda.runner import Shared
from tempra.runtime.shapes import Sizes, aligned, fault_error


class CudaExecutable:
    def __init__(self, program: Program, weights: Mapping[str, Array], ordinal: int) -> None:
        self.device, self._gpu, code = f"cuda:{ordinal}", open_gpu(ordinal), program.code
        with self._gpu:
            library = Library(self._gpu)
            for step in (*code.prepare, *code.steps):
                for launch in step.launches:
                    library.load(launch.function, code.binaries)
            kept = _constants(code.steps)
            memory, addresses = self._allocate(kept)
            self._shared = Shared(self._gpu, program, library, addresses, memory)
            self._prepare(weights, [b for b in _constants(code.prepare) if b not in addresses])

    def context(self, profiles: Sequence[int]) -> Context:
        return CudaContext(self._shared, profiles)

    def _allocate(self, buffers: Sequence[Buffer]) -> tuple[Allocation, dict[Buffer, int]]:
        offsets, end = {}, 0
        for buffer in buffers:
            offsets[buffer], end = end, end + aligned(Sizes({}).bytes(buffer))
        memory = Allocation(self._gpu, end)
        return memory, {buffer: memory.address + offset for buffer, offset in offsets.items()}

    def _prepare(self, weights: Mapping[str, Array], passing: Sequence[Buffer]) -> None:
        """Run the weights program. What only it reads, such as unpacked weights, is then freed."""
        program, sizes = self._shared.program, Sizes({})
        stream, status = self._gpu.stream(self), Status(self._gpu, len(program.code.faults))
        _memory, addresses = self._allocate(passing)
        addresses |= self._shared.constants | {STATUS: status.address}
        for buffer, address in addresses.items():
            if buffer.role in (Role.WEIGHT, Role.LITERAL):
                array = (weights if buffer.role is Role.WEIGHT else program.literals)[buffer.name]
                copy(address, array.ctypes.data, array.nbytes, stream)
        for launch in sizes.launches(program.code.prepare):
            BoundLaunch(launch, self._shared.library, sizes, addresses.__getitem__).start(stream)
        call(cu.cuStreamSynchronize, stream)
        if failure := status.take():
            raise fault_error(program, sizes, *failure)


def _constants(steps: Sequence[Step]) -> list[Buffer]:
    return [buffer for buffer in buffers_of(steps) if buffer.is_constant]
