"""Tensors in the memory of any device, and copies between them."""

from __future__ import annotations

import math
import operator
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tempra.errors import InputError, ShapeError
from tempra.runtime.devices import CPU, FIRST_GPU, Device
from tempra.runtime.drivers.interface import DEFAULT_STREAM
from tempra.runtime.execution.runner import Event
from tempra.runtime.execution.shapes import MOST_BYTES
from tempra.runtime.recorder import recorded
from tempra.runtime.tensors import dlpack
from tempra.runtime.tensors.dlpack import NO_ORDERING, TensorView
from tempra.runtime.tensors.ordering import Exposure, MemoryUse
from tempra.symbolic.dtypes import Array, DType, is_supported, named

MOST_AXES = 64  # as in NumPy


class Tensor:
    """A contiguous tensor on any device. `torch.from_dlpack` and the like take it without a copy.

    Its memory starts with no particular contents, and is freed when nothing refers to it. Each
    use of it waits for the work that Tempra has queued on it, on whichever stream.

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
        if address is not None:
            start, use = _checked_address(place, address, size), MemoryUse(Exposure.ADDRESS)
            self._view = TensorView(start, kind, sizes, place, None, use)
        elif pinned:
            memory = (FIRST_GPU if FIRST_GPU.is_usable else CPU).driver.allocate_pinned(size)
            self._view = TensorView(memory.address, kind, sizes, place, memory, MemoryUse())
        else:
            self._view = self._new(place, kind, sizes)._view

    @classmethod
    @recorded
    def from_dlpack(cls, tensor: Any) -> Tensor:
        """A tensor over the memory of another library's contiguous one, or of a DLPack capsule."""
        if type(tensor) is Tensor:
            return tensor
        is_capsule = type(tensor).__name__ == "PyCapsule"
        name = "the tensor"
        view = dlpack.capsule_view(name, tensor) if is_capsule else view_of(name, tensor)
        return cls._over(view._replace(use=MemoryUse(Exposure.SHARED)))

    @classmethod
    def _new(cls, device: Device, dtype: DType, shape: tuple[int, ...]) -> Tensor:
        memory = device.driver.allocate(math.prod(shape) * dtype.itemsize)
        return cls._over(TensorView(memory.address, dtype, shape, device, memory, MemoryUse()))

    @classmethod
    def _over(cls, view: TensorView) -> Tensor:
        tensor = cls.__new__(cls)
        tensor._view = view if view.use else view._replace(use=MemoryUse())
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
        return _exposed(self._view, Exposure.ADDRESS).address

    @recorded
    def numpy(self) -> Array:
        """On the host, the same memory as an array. From a GPU, a copy."""
        if (view := self._view).device == CPU:
            return _settled(view).array()
        array = np.empty(view.shape, view.dtype)
        _transfer(TensorView.of(array), view, None)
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
        return np.array(self.numpy(), dtype, copy=copy)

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
        view = _exposed(self._view, Exposure.SHARED)
        if view.device == CPU:
            _settled(view)
        elif stream != NO_ORDERING:
            check_stream(stream)
            driver, stream = view.device.driver, stream or DEFAULT_STREAM
            with driver:
                if not driver.is_capturing(stream):
                    order_after_earlier_uses([view], 0, stream, follows_caller=False)
        return view.capsule()


@recorded
def copy(target: Any, source: Any, *, stream: int | None = None) -> None:
    """Copy between tensors of one shape and type, each on the host or on a GPU, and wait.

    With the handle of a CUDA `stream`, the copy is only queued there. Both tensors must then stay
    alive until it is done, and one on the host should be pinned.
    """
    check_stream(stream)
    to, come = _copy_ends(target, source, stream)
    if stream is None and to.device == come.device == CPU:
        np.copyto(_settled(to).array(), _settled(come).array())
    else:
        _transfer(to, come, stream)


def _transfer(to: TensorView, come: TensorView, stream: int | None) -> None:
    """A GPU's copy between checked ends. With no stream, it waits."""
    device = next((x.device for x in (to, come) if x.device != CPU), FIRST_GPU)
    driver = device.driver
    origin = driver if come.device == CPU else come.device.driver
    queue = driver.copy_stream if stream is None else stream
    with driver:
        is_capturing = stream is not None and driver.is_capturing(stream)
        if not is_capturing:
            order_after_earlier_uses([come, to], 1, queue, follows_caller=stream is None)
        if stream is None and origin is not driver:  # Its producer has ordered that GPU's stream.
            origin.record(origin.copy_stream).precede(queue)
        driver.copy(to.address, come.address, to.nbytes, queue, origin)
        if stream is not None:
            note_queued([come, to], 1, None if is_capturing else driver.record(queue))
            return
        driver.finish(queue)
    if come.use:
        come.use.raise_fault()


def order_after_earlier_uses(
    views: Sequence[Any], inputs: int, stream: int, follows_caller: bool
) -> None:
    """Make a stream wait until it can read the first `inputs` views, and write the others.

    With `follows_caller` the stream is Tempra's own, which the caller had no way to order, so it
    also waits for what other code may have queued. Items that are not our views are skipped.
    """
    exposed: dict[Device, Exposure] = {}
    for number, view in enumerate(views):
        if type(view) is TensorView and (use := view.use):
            use.precede(stream, number >= inputs)
            if follows_caller and use.exposure and view.device != CPU:
                exposed[view.device] = max(use.exposure, exposed.get(view.device, use.exposure))
    for device, exposure in exposed.items():
        if exposure is Exposure.SHARED:
            device.driver.synchronize()
        else:
            device.driver.record(DEFAULT_STREAM).precede(stream)


def note_queued(views: Sequence[Any], inputs: int, event: Event | None) -> None:
    """Note work that nobody waits for now. With no event, it went into the caller's graph."""
    for number, view in enumerate(views):
        if type(view) is TensorView and (use := view.use):
            if event:
                mark_exported(view)
                use.note(event, number >= inputs)
            else:
                _exposed(view, Exposure.SHARED)


def _exposed(view: TensorView, exposure: Exposure) -> TensorView:
    assert view.use
    view.use.expose(exposure)
    return mark_exported(view)


def _settled(view: TensorView) -> TensorView:
    """Host memory, once the copies that were queued from it and to it are done."""
    if view.use:
        view.use.wait()
    return view


def _copy_ends(target: Any, source: Any, stream: int | None) -> tuple[TensorView, TensorView]:
    if isinstance(source, (np.ndarray, np.generic)):
        check_unmasked("the copy's source", source)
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

    By default that is the GPU's copy stream.
    """
    if type(tensor) is Tensor:
        return tensor._view
    if (device := dlpack.device_of(tensor)) != CPU:
        return dlpack.device_view(
            name, tensor, device.driver.copy_stream if stream is None else stream
        )
    array = host_array(name, tensor)
    if not array.flags.c_contiguous or array.dtype.hasobject:
        raise InputError(f"{name} must be a contiguous array of numbers")
    return TensorView.of(array)


def host_array(name: str, tensor: Any) -> Array:
    """The same memory as an array, in whatever layout it has."""
    if isinstance(tensor, np.ndarray):
        check_unmasked(name, tensor)
        return tensor
    if isinstance(tensor, (bytes, bytearray, memoryview)):
        return np.asarray(memoryview(tensor))
    if (device := dlpack.device_of(tensor)) != CPU:
        raise InputError(f"{name} is on {device}, not in host memory")
    return tensor.numpy() if type(tensor) is Tensor else dlpack.host_array(name, tensor)


def check_unmasked(name: str, tensor: Any) -> None:
    """A model would compute with whatever lies under a mask."""
    if isinstance(tensor, (list, tuple)):
        for item in tensor:
            check_unmasked(name, item)
    elif hasattr(tensor, "mask") and np.ma.is_masked(tensor):
        raise InputError(
            f"{name} is a masked array, and a tensor cannot leave elements out",
            hint="choose what the masked elements hold, with array.filled(value)",
        )


def addresses_and_key(
    tensors: Mapping[str, Any], names: Sequence[str]
) -> tuple[list[Any], tuple[int, ...], Hashable]:
    """The tensors of these names, their addresses, and a key for all else that matters of them.

    A DLPack export takes longer than a launch, so it is made only once for each key. The key is
    None unless each tensor is one of ours or PyTorch's.
    """
    try:
        found = [*map(tensors.get, names)]
        addresses, layouts = zip(*map(_address_and_layout, found)) if found else ((), ())  # noqa: B905
    except (AttributeError, RuntimeError):
        return [], (), None
    return found, addresses, (layouts, len(tensors))


def _address_and_layout(tensor: Any) -> tuple[int, Hashable]:
    if type(tensor) is Tensor:
        return tensor._view.address, tensor._view[1:4]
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


def _checked_address(device: Device, address: Any, size: int) -> int:
    if not isinstance(address, (int, np.integer)) or not (size > 0) <= address < 2**63:
        raise InputError(f"{address!r} is not an address", hint="give the pointer as an int")
    device.driver.check_range(int(address), size)
    return int(address)
