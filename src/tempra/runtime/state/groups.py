"""A state's tensors, in groups of one type and shape, so that a run handles few things."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace

from tempra.errors import InputError, ShapeError
from tempra.program.records import Port, Program
from tempra.runtime.devices import CPU, Device
from tempra.runtime.execution.runner import TensorHandle
from tempra.runtime.execution.shapes import aligned
from tempra.runtime.tensors.dlpack import TensorView
from tempra.runtime.tensors.ordering import MemoryUse
from tempra.runtime.tensors.tensor import Tensor
from tempra.symbolic.dims import Dim
from tempra.symbolic.types import declared_name

_CROSS_ATTENTION = re.compile(r"[._](?:encoder|cross)[._]")  # written once, at the first step

Shape = tuple[int, ...]


@dataclass(frozen=True)
class TensorGroup:
    """Inputs that are alike, such as all layers' keys, and the outputs that feed them."""

    past: Port  # the first of the inputs
    inputs: tuple[int, ...]  # their places among the program's
    outputs: tuple[int, ...]
    first_shape: tuple[int | str | None, ...]  # with other inputs' dimensions; None is the capacity
    axis: int | None  # the one that starts empty and changes, if there is one
    is_cache: bool  # That axis has an entry for each token, and the state's capacity limits it.
    updated_axis: int | None  # If the output can be the input's own buffer, the cache's axis.

    @property
    def name(self) -> str:
        return self.past.buffer.name

    def room(self, shape: Shape, capacity: int) -> Shape:
        """The shape that memory is taken for. In place, it is also the layout."""
        axis = self.axis if self.is_cache else self.updated_axis
        return tuple(max(size, capacity) if n == axis else size for n, size in enumerate(shape))


@dataclass(slots=True)
class Storage:
    """Memory for each tensor of a group."""

    view: TensorView  # of all of it
    handles: list[TensorHandle]
    each: int  # in bytes

    @staticmethod
    def zeros(group: TensorGroup, room: Shape, device: Device) -> Storage:
        dtype, count = group.past.buffer.dtype, len(group.inputs)
        each = aligned(math.prod(room) * dtype.itemsize)
        memory = device.driver.allocate_zeros(count * each)
        shape = (count * each // dtype.itemsize,)
        view = TensorView(memory.address, dtype, shape, device, memory, MemoryUse())
        starts = (memory.address + n * each for n in range(count))
        return Storage(view, [TensorHandle(x, dtype, room, memory) for x in starts], each)

    @staticmethod
    def around(handle: TensorHandle) -> Storage:
        """For a group of one tensor, on the host."""
        shape = (math.prod(handle.shape),)
        view = TensorView(handle.address, handle.dtype, shape, CPU, handle.owner, MemoryUse())
        return Storage(view, [handle], handle.nbytes)

    def tensor(self, number: int, shape: Shape) -> Tensor:
        return Tensor._over(self.view._replace(address=self.handles[number].address, shape=shape))


@dataclass(frozen=True)
class Contents:
    """What a group holds. Unless it is updated in place, a run reads one storage and writes
    another, so a run that fails changes nothing.
    """

    shape: Shape
    current: Storage
    spare: Storage | None = None


def groups_of(program: Program, sizes: Collection[str]) -> list[TensorGroup]:
    """`sizes` are the dimensions that the caller has given."""
    if not program.state:
        raise InputError(
            "the model has no inputs and outputs named like past_key_values.* and present.*",
            hint='say which output feeds which input, with build(state={"input": "output"})',
        )
    others = (port for port in program.inputs if port.buffer.name not in program.state)
    known = frozenset([*sizes, *(str(dim) for port in others for dim in port.shape)])
    inputs, outputs = _places(program.inputs), _places(program.outputs)
    updated = {cache.past.buffer.name: cache.axis for cache in program.caches}
    groups: dict[object, TensorGroup] = {}
    for name, output in program.state.items():
        past, present = program.inputs[inputs[name]], program.outputs[outputs[output]]
        new = _empty_group(past, present, updated.get(name), known)
        kind = past.buffer.dtype, past.shape, present.shape, new.is_cache, new.updated_axis
        key = name if program.script else kind  # Each result of a script has memory of its own.
        group = groups.get(key, new)
        members = (*group.inputs, inputs[name]), (*group.outputs, outputs[output])
        groups[key] = replace(group, inputs=members[0], outputs=members[1])
    return [*groups.values()]


@functools.lru_cache(1024)  # Each text that is generated starts with a new state.
def _empty_group(
    past: Port, present: Port, updated: int | None, known: frozenset[str]
) -> TensorGroup:
    """The `known` dimensions are those that the other inputs, or the caller, give a size."""

    name, sizes = past.buffer.name, [*zip(past.shape, present.shape, strict=True)]

    def size_of(dim: Dim) -> int | str | None:
        """A dimension that is declared by a known one's name is taken to be as large."""
        if isinstance(dim, int) or str(dim) in known:
            return dim if isinstance(dim, int) else str(dim)
        return next((x for x in sorted(known) if declared_name(x) == declared_name(str(dim))), None)

    def may_grow(n: int) -> bool:
        old, new = sizes[n]
        is_given = isinstance(old, int) or isinstance(new, int) or str(old) in known
        is_batch = n == 0 and size_of(old) is not None
        return updated in (n, None) and old is not new and not is_given and not is_batch

    # After a branch or a loop, a size that stays the same may have a new name too. So the axis that
    # grows is the last of those which change and which nothing else gives a size.
    axis = max(filter(may_grow, range(len(sizes))), default=None)
    first_shape: list[int | str | None] = []
    for n, (old, new) in enumerate(sizes):
        first_shape.append(size := 0 if n == axis else size_of(old) or size_of(new))
        if size is None and n != updated:
            raise ShapeError(
                f"no other input gives the size of {str(old)!r} in {name!r}",
                hint=f"give it, as in engine.state(sizes={{{str(old)!r}: 1}})",
            )
    is_cache = axis is not None and (axis == updated or not _CROSS_ATTENTION.search(name))
    return TensorGroup(past, (), (), tuple(first_shape), axis, is_cache, updated)


def _places(ports: Iterable[Port]) -> Mapping[str, int]:
    return {port.buffer.name: number for number, port in enumerate(ports)}
