"""Check what callers pass as inputs and outputs, and convert it where no meaning is lost."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tempra.errors import InputError, ShapeError, choose_from
from tempra.program.records import Port
from tempra.runtime.execution.runner import address_of
from tempra.runtime.tensors.tensor import check_unmasked, host_array
from tempra.symbolic.dtypes import Array, DType, computed_as, is_float, kind_of


def in_order(ports: Sequence[Port], tensors: Mapping[str, Any], kind: str = "input") -> list[Any]:
    """One tensor for each port, in the model's order."""
    try:
        if len(tensors) == len(ports):
            return [tensors[port.buffer.name] for port in ports]
    except (KeyError, TypeError, IndexError):
        pass
    names = [port.buffer.name for port in ports]
    if not isinstance(tensors, Mapping):
        raise InputError(
            f"expected a mapping from {kind} names to arrays, not a {type(tensors).__name__}",
            hint=f"the {kind}s are {names}",
        )
    check_names(kind, names, tensors)
    missing = ", ".join(repr(name) for name in names if name not in tensors)
    raise InputError(f"no array was given for {kind} {missing}")


def check_names(kind: str, names: Sequence[str], given: Iterable[str]) -> None:
    for name in given:
        if name not in names:
            raise InputError(f"the model has no {kind} {name!r}", hint=choose_from(name, names))


def allocated(
    ports: Sequence[Port], shapes: Sequence[tuple[int, ...]], given: Mapping[str, Any]
) -> dict[str, Any]:
    """The caller's outputs, with a tensor from each allocator in its place."""
    if not isinstance(given, Mapping):
        raise InputError(f"outputs are given as a mapping, not as a {type(given).__name__}")
    check_names("output", [port.buffer.name for port in ports], given)
    tensors = dict(given)
    for port, shape in zip(ports, shapes, strict=True):
        if callable(allocate := tensors.get(name := port.buffer.name)):
            tensors[name] = allocate(shape, port.buffer.dtype)
            if tensors[name] is None:
                raise InputError(f"the allocator of output {name!r} gave no tensor")
    return tensors


def host_input(port: Port, feed: Any) -> Array:
    if type(feed) is np.ndarray and feed.dtype == port.buffer.dtype and feed.flags.carray:
        return feed
    return converted(f"input {port.buffer.name!r}", feed, port.buffer.dtype)


def converted(name: str, tensor: Any, dtype: DType) -> Array:
    """As an aligned row-major array of that type."""
    try:
        array = host_array(name, tensor) if hasattr(tensor, "__dlpack__") else np.asarray(tensor)
    except (RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"{name} is not an array in host memory: {error}") from error
    check_unmasked(name, tensor)
    if array.dtype != dtype and not _keeps_meaning(array, dtype):
        raise InputError(
            f"{name} must be {dtype}, and these {array.dtype} values may not survive that",
            hint=f"if that is what you want, pass it as array.astype(np.{dtype})",
        )
    return np.require(array, dtype, ["C", "A", "E"])


def host_output(port: Port, target: Any, shape: tuple[int, ...]) -> Array:
    """An array that the caller wants an output written to, checked but never copied."""
    if hasattr(target, "__dlpack__"):
        target = host_array(f"output {port.buffer.name!r}", target)
    if not isinstance(target, np.ndarray) or not target.flags.carray:
        raise InputError(f"output {port.buffer.name!r} must be a writable, contiguous array")
    check_output(port, target.dtype, target.shape, shape)
    return target


def check_output(port: Port, dtype: DType, given: tuple[int, ...], shape: tuple[int, ...]) -> None:
    if (dtype, given) != (port.buffer.dtype, shape):
        raise ShapeError(
            f"output {port.buffer.name!r} is {port.buffer.dtype}{list(shape)} for these inputs, "
            f"but the array given for it is {dtype}{list(given)}"
        )


def are_apart(starts: Sequence[int], sizes: Sequence[int]) -> bool:
    end = 0
    for start, size in sorted(zip(starts, sizes)):  # noqa: B905 - the keyword costs 0.3 us
        if start < end:
            return False
        end = start + size
    return True


def overlap(a: Any, b: Any) -> bool:
    """Whether two arrays or views share memory."""
    return bool(a.nbytes and b.nbytes) and -a.nbytes < address_of(a) - address_of(b) < b.nbytes


def check_apart(ports: Sequence[Port], operands: Sequence[Any], inputs: int) -> None:
    """Refuse outputs that overlap any other operand. The first `inputs` operands are inputs.

    One that is None is left out.
    """
    present = [x for x in operands if x is not None]
    if are_apart([*map(address_of, present)], [x.nbytes for x in present]):
        return
    for later in range(inputs, len(operands)):
        for earlier in range(later):
            pair = operands[later], operands[earlier]
            if all(x is not None for x in pair) and overlap(*pair):
                names = ports[later].buffer.name, ports[earlier].buffer.name
                raise InputError(
                    f"output {names[0]!r} shares memory with {names[1]!r}",
                    hint="give each output an array of its own",
                )


def _keeps_meaning(array: Array, dtype: DType) -> bool:
    if kind_of(array.dtype) not in "biuf":
        return False
    with np.errstate(all="ignore"):
        array = array.astype(computed_as(array.dtype), copy=False)
        converted = array.astype(dtype)
    if is_float(array.dtype) and array.size:  # rounding is expected, overflow is not
        return is_float(dtype) and bool((np.isfinite(converted) == np.isfinite(array)).all())
    return bool((converted == array).all() and (converted.astype(array.dtype) == array).all())
