"""Load binaries, and launch them with Triton's convention for arguments."""

from __future__ import annotations

import functools
from array import array
from collections.abc import Callable, Sequence
from typing import Any

from cuda.bindings import driver as cu

from tempra.program.records import EntryPoint, Launch, TensorMap
from tempra.runtime.drivers.cuda.gpu import Gpu, call
from tempra.runtime.drivers.cuda.prefetcher import Prefetch
from tempra.runtime.execution.shapes import Sizes
from tempra.symbolic.buffer import Buffer

Ints = tuple[int, ...]
Addresses = Callable[[Buffer], int]


class LoadedKernels:
    """The functions of some binaries, each loaded once."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._loaded: dict[EntryPoint, Any] = {}

    def load(self, function: EntryPoint, binaries: Sequence[bytes]) -> None:
        if function not in self._loaded:
            module = self._gpu.own(
                self, cu.cuModuleUnload, call(cu.cuModuleLoadData, binaries[function.binary])
            )
            handle = call(cu.cuModuleGetFunction, module, function.name.encode())
            most = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            call(cu.cuFuncSetAttribute, handle, most, function.shared_bytes)
            self._loaded[function] = handle

    def __getitem__(self, function: EntryPoint) -> Any:
        return self._loaded[function]


class BoundLaunch:
    """A launch with the values of its arguments.

    Each scalar has a 64-bit word, of which a 32-bit parameter reads the low half.
    """

    def __init__(
        self,
        launch: Launch,
        library: LoadedKernels,
        sizes: Sizes,
        address: Addresses,
        delivery: Prefetch | None = None,
    ) -> None:
        self.function, self.handle = launch.function, library[launch.function]
        self._delivery = delivery
        grid = sizes(launch.blocks), *sizes.shape(launch.layers)
        self._geometry = (*grid, self.function.threads, self.function.shared_bytes)
        self.slots: list[tuple[Buffer, int]] = []  # which word holds each buffer's address
        self._maps: dict[int, Any] = {}
        words: list[int] = []
        for argument in launch.arguments:
            if isinstance(argument, TensorMap):
                self._maps[len(words)] = _encoded(argument, sizes, address)
                words += [0, *sizes.shape(argument.shape), *sizes.shape(argument.strides)]
            elif isinstance(argument, Buffer):
                self.slots.append((argument, len(words)))
                words.append(address(argument))
            else:
                words.append(sizes(argument))
        words += [0] * self.function.scratch_pointers
        self.words = array("q", words)
        first = self.words.buffer_info()[0]
        self._places = array("Q", range(first, first + 8 * len(words), 8))
        for number, encoded in self._maps.items():
            self._places[number] = encoded.getPtr()

    def start(self, stream: int, *, overlaps: bool = False) -> None:
        """With `overlaps`, it may begin before the kernel before it ends, if it waits by itself."""
        if self._delivery:
            self._delivery.queue(stream)
            overlaps &= self._delivery.arrival is None  # kernels read weights before they wait
        config = _config(self._geometry, stream, overlaps and self.function.is_dependent_launch)
        call(cu.cuLaunchKernelEx, config, self.handle, self._places.buffer_info()[0], 0)

    @functools.cached_property
    def node_parameters(self) -> Any:
        """For updating a graph. They refer to `words`, so they follow its changes."""
        parameters = cu.CUDA_KERNEL_NODE_PARAMS()
        _describe(parameters, self._geometry)
        parameters.func, parameters.kernelParams = self.handle, self._places.buffer_info()[0]
        return parameters


@functools.lru_cache(maxsize=4096)  # layers are alike, and filling one in costs more than a launch
def _config(geometry: Ints, stream: int, overlaps: bool) -> Any:
    config = cu.CUlaunchConfig()
    _describe(config, geometry)
    config.hStream = stream
    if overlaps:
        attribute = cu.CUlaunchAttribute()
        attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        config.attrs, config.numAttrs = [attribute], 1
    return config


def _describe(target: Any, geometry: Ints) -> None:
    target.gridDimX, target.gridDimY, target.gridDimZ, threads, target.sharedMemBytes = geometry
    target.blockDimX, target.blockDimY, target.blockDimZ = threads, 1, 1


def _encoded(tensor: TensorMap, sizes: Sizes, address: Addresses) -> Any:
    item = tensor.buffer.dtype.itemsize
    start = address(tensor.buffer) + sizes(tensor.offset) * item
    shape, strides = sizes.shape(tensor.shape), sizes.shape(tensor.strides)
    return _encode(start, item, shape, strides, tensor.box, tensor.swizzle)


@functools.lru_cache(maxsize=4096)  # layers share activations' addresses, and shapes share weights
def _encode(start: int, item: int, shape: Ints, strides: Ints, box: Ints, swizzle: int) -> Any:
    return call(
        cu.cuTensorMapEncodeTiled,
        getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * item}"),
        len(shape),
        start,
        [cu.cuuint64_t(size) for size in reversed(shape)],
        [cu.cuuint64_t(stride * item) for stride in reversed(strides[:-1])],
        [cu.cuuint32_t(side) for side in reversed(box)],
        [cu.cuuint32_t(1)] * len(box),
        cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        cu.CUtensorMapSwizzle(swizzle),
        cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
