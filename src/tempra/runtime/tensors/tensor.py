"""Tensors in the memory of any device, and copies between them."""

from __future__ import annotations

import logging
import math
import operator
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tempra.errors import InputError, ShapeError
from tempra.runtime.devices import CPU, FIRST_GPU, Device
from tempra.runtime.execution.shapes import MOST_BYTES
from tempra.runtime.recorder import recorded
from tempra.runtime.tensors import dlpack
from tempra.runtime.tensors.dlpack import TensorView
from tempra.symbolic.dtypes import Array, DType, is_supported, named

log = logging.getLogger("tempra")

MOST_AXES = 64  # as in NumPy


class Tensor:
    """A contiguous tensor on any device. `torch.from_dlpack` and the like take it without a copy.

    Its memory starts with no particular contents, and is freed when nothing refers to it.

    Args:
        shape: Its sizes.
        dtype: A NumPy type, or one of `ml_dtypes`.
        device: "cpu", "cuda" or "cuda:N".
        pinned: On the host, use memory that a GPU copies from and to at full speed.
        address: Use this memory of the caller's, who keeps it alive, instead of allocating any.
    """

    __slots__ = ("__weakref__", "_view")
    _view: TensorView

    @recorded
    def __init__(
        self,
        shape: int | Iterable[int],
        dtype: DTypeLike,
        device: str = "cpu",
        *,
        pinned: bool = False,
        address: int | None = None,
    ) -> None:
        place, (sizes, kind, size) = Device.named(device), _layout(shape, dtype)
        if pinned and (place != CPU or address is not None):
            raise InputError('only a tensor that Tempra allocates on the "cpu" can be pinned')
        if address is None:
            start, owner = _allocate(place, size, pinned)
        else:
            start, owner = _checked_address(place, address, size), None
        self._view = TensorView(start, kind, sizes, place, owner)

    @classmethod
    def _over(cls, view: TensorView) -> Tensor:
        tensor = cls.__new__(cls)
        tensor._view = view
        return tensor

    def __repr__(self) -> str:
        return f"<{self.dtype}{list(self.shape)} on {self.device}>"

    def __reduce__(self) -> Any:
        raise InputError(
            "a tensor is only a reference to memory", hint="pickle or copy its numpy()"
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return self._view.shape

    @property
    def dtype(self) -> DType:
        return self._view.dtype

    @property
    def device(self) -> str:
        return str(self._view.device)

    @property
    def nbytes(self) -> int:
        return self._view.nbytes

    @property
    def address(self) -> int:
        return mark_exported(self._view).address

    def numpy(self) -> Array:
        """On the host, the same memory as an array. From a GPU, a copy."""
        if self._view.device == CPU:
            return self._view.array()
        array = np.empty(self.shape, self.dtype)
        copy(array, self)
        return array

    @recorded
    def view(
        self, shape: int | Iterable[int], dtype: DTypeLike | None = None, offset: int = 0
    ) -> Tensor:
        """The memory from `offset` bytes on, as a tensor of another shape or type."""
        sizes, kind, size = _layout(shape, self.dtype if dtype is None else dtype)
        if not isinstance(offset, (int, np.integer)) or not 0 <= offset <= self.nbytes - size:
            raise ShapeError(
                f"{kind}{list(sizes)} at offset {offset!r} does not lie within "
                f"the {self.nbytes:,} bytes of {self!r}"
            )
        start = self._view.address + int(offset)
        return self._over(self._view._replace(address=start, dtype=kind, shape=sizes))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if self._view.device != CPU:
            raise TypeError(f"this tensor is on {self.device}; numpy() copies it to the host")
        return np.array(self._view.array(), dtype, copy=copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._view.dlpack_device

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: Any = None,
        dl_device: Any = None,
        copy: bool | None = None,
    ) -> Any:
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("this tensor is exported only in place; tempra.copy copies it")
        return mark_exported(self._view).capsule()


@recorded
def copy(target: Any, source: Any, *, stream: int | None = None) -> None:
    """Copy between tensors of one shape and type, each on the host or on a GPU, and wait.

    With the handle of a CUDA `stream`, the copy is only queued there. Both tensors must then stay
    alive until it is done, and one on the host should be pinned.
    """
    check_stream(stream)
    to, come = _copy_ends(target, source, stream)
    if stream is None and to.device == come.device == CPU:
        np.copyto(to.array(), come.array())
        return
    from tempra.runtime.drivers.cuda import memory

    gpu = next((x.device for x in (to, come) if x.device != CPU), FIRST_GPU).gpu()
    with gpu:
        if stream is not None:
            memory.copy(mark_exported(to).address, mark_exported(come).address, to.nbytes, stream)
            return
        memory.copy(to.address, come.address, to.nbytes, gpu.intake)
    for device in {to.device, come.device} - {CPU}:
        device.gpu().mark(device.gpu().intake)()


def _copy_ends(target: Any, source: Any, stream: int | None) -> tuple[TensorView, TensorView]:
    if isinstance(source, (np.ndarray, np.generic)):
        source = np.require(source, requirements="C")
    if (to := view_of("the copy's target", target, stream)).is_read_only:
        raise InputError("the copy's target is read-only")
    come = view_of("the copy's source", source, stream)
    if (to.dtype, to.shape) != (come.dtype, come.shape):
        raise ShapeError(
            f"cannot copy {come.dtype}{list(come.shape)} to {to.dtype}{list(to.shape)}",
            hint="Tensor.view gives a part of a tensor, in any shape and type",
        )
    if to.device == come.device != CPU and 0 < abs(to.address - come.address) < to.nbytes:
        raise InputError("the copy's source and target overlap")
    return to, come


def view_of(name: str, tensor: Any, stream: int | None = None) -> TensorView:
    """The memory of a contiguous tensor. On a GPU it is ready in the order of `stream`.

    By default that is the GPU's intake stream.
    """
    if type(tensor) is Tensor:
        return tensor._view
    if (device := dlpack.device_of(tensor)) != CPU:
        return dlpack.device_view(name, tensor, device.gpu().intake if stream is None else stream)
    array = host_array(name, tensor)
    if not array.flags.c_contiguous or array.dtype.hasobject:
        raise InputError(f"{name} must be a contiguous array of numbers")
    return TensorView.of(array)


def host_array(name: str, tensor: Any) -> Array:
    """The same memory as an array, in whatever layout it has."""
    if isinstance(tensor, np.ndarray):
        return tensor
    if isinstance(tensor, (bytes, bytearray, memoryview)):
        return np.asarray(memoryview(tensor))
    if (device := dlpack.device_of(tensor)) != CPU:
        raise InputError(f"{name} is on {device}, not in host memory")
    return tensor.numpy() if type(tensor) is Tensor else dlpack.host_array(name, tensor)


def address_and_layout(tensor: Any) -> tuple[int, Hashable]:
    """The address of one of our tensors or PyTorch's, and a key for all else that matters of it.

    A DLPack export takes longer than a launch, so it is made only once for each key. Any other
    kind of tensor raises AttributeError.
    """
    if type(tensor) is Tensor:
        return mark_exported(tensor._view).address, tensor._view[1:4]
    layout = tensor.shape, tensor.dtype, tensor.get_device(), tensor.is_contiguous()
    return tensor.data_ptr(), layout


def mark_exported(view: TensorView) -> TensorView:
    """Note that work which we do not wait for may use this memory, even after it is dropped."""
    if hasattr(view.owner, "is_exported"):
        view.owner.is_exported = True
    return view


def check_stream(stream: object) -> None:
    if stream is not None and not (isinstance(stream, int) and 0 <= stream < 2**63):
        raise InputError(
            f"{stream!r} is not the handle of a CUDA stream",
            hint="in PyTorch, that is stream.cuda_stream; a tempra.Stream has methods of its own",
        )


def _layout(shape: Any, dtype: DTypeLike) -> tuple[tuple[int, ...], DType, int]:
    try:
        sizes = tuple(map(operator.index, shape if np.iterable(shape) else [shape]))
        kind = named(dtype) if isinstance(dtype, str) else np.dtype(dtype)
    except (AttributeError, TypeError) as error:
        raise InputError(f"there is no tensor of {dtype!r} and shape {shape!r}: {error}") from error
    if not is_supported(kind):
        raise InputError(f"a tensor cannot hold {kind}")
    span = math.prod(size or 1 for size in sizes) * kind.itemsize
    if min(sizes, default=0) < 0 or span > MOST_BYTES or len(sizes) > MOST_AXES:
        raise ShapeError(f"there is no tensor of shape {list(sizes)}: it is negative or too large")
    return sizes, kind, math.prod(sizes) * kind.itemsize


def _allocate(device: Device, size: int, pinned: bool) -> tuple[int, object]:
    if device == CPU and not (pinned and FIRST_GPU.is_usable):
        from tempra.runtime.drivers.cpu.memory import allocate

        if pinned:
            log.info("the memory is not pinned, since there is no GPU to pin it for")
        array = allocate(size, "the tensor")
        return array.ctypes.data, array
    with (gpu := (FIRST_GPU if pinned else device).gpu()):
        from tempra.runtime.drivers.cuda.memory import Pinned, pool_of

        memory = Pinned(gpu, size) if pinned else pool_of(gpu.ordinal).take(size)
    return memory.address, memory


def _checked_address(device: Device, address: Any, size: int) -> int:
    if not isinstance(address, (int, np.integer)) or not (size > 0) <= address < 2**63:
        raise InputError(f"{address!r} is not an address", hint="give the pointer as an int")
    if device != CPU:
        with (gpu := device.gpu()):
            from tempra.runtime.drivers.cuda.memory import check_range

            check_range(gpu, int(address), size)
    return int(address)
