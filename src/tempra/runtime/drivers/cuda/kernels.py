"""Load binaries, and launch them from an argument table with Triton's calling convention."""

from __future__ import annotations

import ctypes
import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from tempra.program.records import EntryPoint, Launch, TensorMap
from tempra.runtime.drivers.cuda.direct import KernelNode, LaunchConfig, library, pointer
from tempra.runtime.drivers.cuda.gpu import (
    DEPENDENT_LAUNCH_DRIVER,
    Gpu,
    call,
    call_directly,
    failure,
)
from tempra.runtime.execution.arguments import ArgumentTable, StageLayout
from tempra.symbolic.buffer import Buffer
from tempra.symbolic.dtypes import Array

_NULL = ctypes.c_int64(0)
_MOST_SHARED = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
_MOST_SEQUENCES = 1024
_DESCRIPTOR_BYTES = 128  # the size of a CUtensorMap, and its alignment


class LoadedKernels:
    """The functions of some binaries, each loaded once."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._loaded: dict[EntryPoint, int] = {}
        self._binaries: dict[EntryPoint, bytes] = {}
        self._context_free: dict[EntryPoint, int] = {}

    def load(self, function: EntryPoint, binaries: Sequence[bytes]) -> None:
        if function not in self._loaded:
            module = self._gpu.own(
                self, cu.cuModuleUnload, call(cu.cuModuleLoadData, binaries[function.binary])
            )
            handle = call(cu.cuModuleGetFunction, module, function.name.encode())
            call(cu.cuFuncSetAttribute, handle, _MOST_SHARED, function.shared_bytes)
            self._binaries[function] = binaries[function.binary]
            self._loaded[function] = int(handle)

    def context_free(self, function: EntryPoint) -> int:
        """The function as a CUkernel, which a graph's node can run in a context of its choice."""
        if function not in self._context_free:
            loaded = call(cu.cuLibraryLoadData, self._binaries[function], [], [], 0, [], [], 0)
            self._gpu.own(self, cu.cuLibraryUnload, loaded)
            kernel = call(cu.cuLibraryGetKernel, loaded, function.name.encode())
            size = function.shared_bytes
            call(cu.cuKernelSetAttribute, _MOST_SHARED, size, kernel, self._gpu.device)
            self._context_free[function] = int(kernel)
        return self._context_free[function]

    def __getitem__(self, function: EntryPoint) -> int:
        return self._loaded[function]


class Launcher:
    """One copy of an argument table, and the launches whose parameters point into it.

    The driver copies a launch's parameters when it is queued, so the table can then be refilled.
    """

    def __init__(
        self,
        gpu: Gpu,
        kernels: LoadedKernels,
        table: ArgumentTable,
        address_of: Callable[[Buffer], int],
    ) -> None:
        self.gpu, self.kernels, self.table = gpu, kernels, table
        self._array = table.cells(address_of)
        self.cells, self.address = self._array.data, self._array.ctypes.data
        self.layout: StageLayout | None = None  # whose values the table holds
        self._descriptors: dict[tuple[Any, ...], TmaDescriptor] = {}
        self._launches: dict[int, BoundLaunch] = {}
        self._sequences: dict[tuple[int, ...], LaunchSequence] = {}

    def load(self, layout: StageLayout, arena: int) -> None:
        if layout is not self.layout:
            self.layout = None  # in case this is interrupted
            layout.fill(self._array, arena)
            self.layout = layout

    def sequence(self, numbers: tuple[int, ...]) -> LaunchSequence:
        """For those of the table's launches. Many shapes choose the same ones."""
        if (found := self._sequences.get(numbers)) is None:
            for number in set(numbers) - self._launches.keys():
                self._launches[number] = BoundLaunch(self.table.launches[number], self)
            if len(self._sequences) >= _MOST_SEQUENCES:
                self._sequences.clear()
            launches = [self._launches[number] for number in numbers]
            found = self._sequences[numbers] = LaunchSequence(launches, self._array)
        return found

    def descriptor(self, tensor: TensorMap) -> TmaDescriptor:
        """Layers reuse the same addresses at the same sizes, and so share descriptors."""
        parts = tensor.buffer, tensor.offset, *tensor.shape, *tensor.strides
        cells = tuple(self.table.cell_of[part] for part in parts)
        key = cells, tensor.buffer.dtype.itemsize, tensor.box, tensor.swizzle
        if key not in self._descriptors:
            self._descriptors[key] = TmaDescriptor(tensor, cells)
        return self._descriptors[key]


class BoundLaunch:
    """A launch whose parameters are cells. A 32-bit parameter reads the low half of its cell."""

    def __init__(self, launch: Launch, launcher: Launcher) -> None:
        function, cell_of = launch.function, launcher.table.cell_of
        self._cells, self.handle = launcher.cells, pointer(launcher.kernels[function])
        self._function, self._gpu, self._kernels = function, launcher.gpu, launcher.kernels
        can_overlap = launcher.gpu.driver_version >= DEPENDENT_LAUNCH_DRIVER
        self.is_dependent = function.is_dependent_launch and can_overlap
        self.descriptors: list[TmaDescriptor] = []
        self.grid_cells = [cell_of[x] for x in (launch.blocks, *launch.layers)]
        self.used_cells = {*self.grid_cells}

        places: list[int] = []
        for argument in launch.arguments:
            if isinstance(argument, TensorMap):
                self.descriptors.append(launcher.descriptor(argument))
                places.append(self.descriptors[-1].address)
                self.used_cells.update(cell_of[x] for x in (argument.buffer, argument.offset))
                cells = [cell_of[x] for x in (*argument.shape, *argument.strides)]
            else:
                cells = [cell_of[argument]]
            places += [launcher.address + 8 * cell for cell in cells]
            self.used_cells.update(cells)
        self.ports = [cell for cell in self.used_cells if cell < len(launcher.table.ports)]
        places += [ctypes.addressof(_NULL)] * function.scratch_pointers
        self.parameters = (pointer * len(places))(*places)
        self.block = function.threads, 1, 1, function.shared_bytes

    def refresh(self) -> None:
        """Make the parameters agree with the table, before the driver copies them."""
        for descriptor in self.descriptors:
            descriptor.update(self._cells)

    def node(self) -> KernelNode:
        """The launch for a graph. It refers to the table, and so follows its changes."""
        grid = (self._cells[cell] for cell in self.grid_cells)
        node = KernelNode(self.handle, *grid, *self.block, ctypes.addressof(self.parameters))
        if not self._gpu.is_whole:  # A CUfunction's node would use the whole GPU despite a claim.
            node.function, node.context = None, self._gpu.context
            node.kernel = self._kernels.context_free(self._function)
        return node


class LaunchSequence:
    """Launches with their calls prepared, so that no Python code runs from one to the next."""

    def __init__(self, launches: Sequence[BoundLaunch], cells: Array) -> None:
        self.launches, self._cells = launches, cells
        self._descriptors = [*dict.fromkeys(x for launch in launches for x in launch.descriptors)]
        self._grid_cells = np.array([x.grid_cells for x in launches], np.intp).reshape(-1, 3)
        self._configs = configs = (LaunchConfig * len(launches))()
        attribute = _dependent_launch().getPtr()
        self.overlaps = [
            False,
            *(a.is_dependent and b.is_dependent for a, b in itertools.pairwise(launches)),
        ]
        for place, (launch, overlaps) in enumerate(zip(launches, self.overlaps, strict=False)):
            configs[place] = LaunchConfig(1, 1, 1, *launch.block, None, attribute, overlaps)
        words = np.frombuffer(memoryview(configs), np.uint32).reshape(
            -1, ctypes.sizeof(LaunchConfig) // 4
        )
        self._grids = words[:, :3]
        self._streams = words.view(np.uint64)[:, LaunchConfig.stream.offset // 8]
        self._calls = [
            (ctypes.byref(config), launch.handle, launch.parameters, None)
            for config, launch in zip(configs, launches, strict=True)
        ]

    def configure(self, stream: int) -> None:
        """Take the grids from the table as it is now."""
        self._grids[:], self._streams[:] = self._cells.take(self._grid_cells), stream

    def start(self) -> None:
        """Each kernel may begin before the previous one ends, if it waits for that by itself."""
        cells = self._cells.data
        for descriptor in self._descriptors:
            descriptor.update(cells)
        statuses = itertools.starmap(library().cuLaunchKernelEx, self._calls)
        if status := next(filter(None, statuses), 0):
            raise failure("cuLaunchKernelEx", status)

    def start_one(self, place: int, overlaps: bool) -> None:
        launch, config = self.launches[place], LaunchConfig.from_buffer_copy(self._configs[place])
        config.count &= overlaps
        launch.refresh()
        call_directly("cuLaunchKernelEx", ctypes.byref(config), *self._calls[place][1:])


class TmaDescriptor:
    """A CUtensorMap, which is encoded again whenever the cells that describe it have changed."""

    def __init__(self, tensor: TensorMap, cells: Sequence[int]) -> None:
        """The cells hold the buffer's address, the offset, the shape and the strides."""
        self._item, self._rank = tensor.buffer.dtype.itemsize, len(tensor.shape)
        self._read = operator.itemgetter(*cells)
        self._encoded: tuple[int, ...] = ()
        self._memory = ctypes.create_string_buffer(2 * _DESCRIPTOR_BYTES)
        self.address = ctypes.addressof(self._memory) + _DESCRIPTOR_BYTES - 1 & -_DESCRIPTOR_BYTES
        self._start = pointer()
        self._shape, self._strides = ((ctypes.c_uint64 * self._rank)() for _ in range(2))
        self._arguments = (
            pointer(self.address),
            int(getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * self._item}")),
            self._rank,
            self._start,
            self._shape,
            self._strides,
            (ctypes.c_uint32 * self._rank)(*reversed(tensor.box)),
            (ctypes.c_uint32 * self._rank)(*[1] * self._rank),
            int(cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
            tensor.swizzle,
            int(cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B),
            int(cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        )

    def update(self, cells: memoryview) -> None:
        if (values := self._read(cells)) == self._encoded:
            return
        self._encoded, item, rank = (), self._item, self._rank
        self._start.value = values[0] + values[1] * item
        # The driver lists the innermost axis first, and leaves out that axis's stride.
        self._shape[:] = values[rank + 1 : 1 : -1]
        self._strides[:-1] = [stride * item for stride in values[-2 : rank + 1 : -1]]
        if status := library().cuTensorMapEncodeTiled(*self._arguments):
            raise failure("cuTensorMapEncodeTiled", status)
        self._encoded = values


@functools.cache
def _dependent_launch() -> Any:
    attribute = cu.CUlaunchAttribute()
    attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    return attribute
