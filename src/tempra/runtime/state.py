"""Tensors that stay on the device from run to run, such as a decoder's cache of keys and values."""

from __future__ import annotations

import copy
import functools
import math
import re
import threading
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tempra.errors import InputError, ShapeError
from tempra.program.records import Port, Program
from tempra.runtime.context import DeviceContext
from tempra.runtime.devices import CPU, Device
from tempra.runtime.execution.runner import new_array
from tempra.runtime.forks import reset_after_fork
from tempra.runtime.recorder import recorded
from tempra.runtime.tensors import tensor as tensors
from tempra.runtime.tensors.dlpack import device_of
from tempra.runtime.tensors.feeds import check_names
from tempra.runtime.tensors.tensor import Tensor
from tempra.symbolic.dtypes import U8, Array, DType

_PAST = re.compile(r"^past(?:_key_values)?(?=[._]|$)")  # The output's name has "present" there.
_CROSS_ATTENTION = re.compile(r"[._](?:encoder|cross)[._]")  # written once, at the first step


@dataclass(frozen=True)
class _Pair:
    """An input, and the output that it gets in the next run."""

    input: Port
    output: str
    axis: int | None  # the one that starts empty and changes, if there is one
    is_cache: bool  # That axis has an entry for each token, and the state's capacity limits it.


@dataclass
class _Slot:
    """Runs read one block of memory and write the other, so a failed run changes nothing."""

    shape: tuple[int, ...] | None = None  # None before the first run
    current: Tensor | None = None
    spare: Tensor | None = None


class State:
    """What one conversation or one stream of audio carries from run to run.

    Get one from `engine.state`. It belongs to no context, so any thread can use it, one at a time.
    """

    def __init__(
        self,
        program: Program,
        device: Device,
        capacity: int | None,
        pairs: Mapping[str, str] | None,
        sizes: Mapping[str, int] | None,
    ) -> None:
        self._device, self._capacity, self._sizes = device, capacity, _checked_sizes(sizes)
        named = _usual_pairs(program) if pairs is None else _checked_pairs(program, pairs)
        self._others = [x for x in program.inputs if x.buffer.name not in named]
        self._results = [x.buffer.name for x in program.outputs]
        self._results = [name for name in self._results if name not in named.values()]
        known = {*self._sizes, *(str(dim) for port in self._others for dim in port.shape)}
        self._pairs = {name: _pair(program, name, output, known) for name, output in named.items()}
        free = {str(dim) for pair in self._pairs.values() for dim in pair.input.shape}
        check_names("dimension", sorted(free), self._sizes)
        grows = [name for name, pair in self._pairs.items() if pair.is_cache]
        if (grows or capacity is not None) and not (
            isinstance(capacity, (int, np.integer)) and capacity > 0
        ):
            raise InputError(
                f"capacity must be a whole number from 1 up, not {capacity!r}",
                hint=f"it is the most entries that {grows[0]!r} can grow to" if grows else "",
            )
        self._slots = {name: _Slot() for name in named}
        self._lock = threading.Lock()
        reset_after_fork(self)

    def __repr__(self) -> str:
        return f"<tempra.State of {len(self._pairs)} tensor(s) on {self._device}>"

    @recorded
    def __getitem__(self, name: str) -> Array:
        """A copy of one tensor on the host, by the name of its input."""
        check_names("state", [*self._pairs], [name])
        with self._lock:
            if self._slots[name].shape is None:
                raise InputError("the state has no contents before its first run")
            return self._tensor(name).numpy().copy()

    @property
    def capacity(self) -> int | None:
        return self._capacity

    @property
    def length(self) -> int:
        """How many entries the caches hold. It is 0 if no tensor grows."""
        return max(self._lengths().values(), default=0)

    def reset(self) -> None:
        """Start again, with empty caches and zeros, at any batch size. The memory is kept."""
        with self._lock:
            for slot in self._slots.values():
                slot.shape = None

    @recorded
    def truncate(self, length: int) -> None:
        """Keep only the first `length` entries of each cache, as when tokens are taken back."""
        with self._lock:
            lengths = self._lengths()
            if not isinstance(length, (int, np.integer)) or not 0 <= length <= self.length:
                raise InputError(f"cannot cut a state of length {self.length} to {length!r}")
            if length == self.length:
                return
            fixed = [name for name, pair in self._pairs.items() if pair.axis is None]
            if uneven := fixed + [name for name in lengths if lengths[name] != self.length]:
                raise InputError(
                    f"the state cannot be cut back, since {uneven[0]!r} has no entry for each step",
                    hint="keep a state.copy() from the earlier step, or call reset",
                )
            shapes = {}
            for name in lengths:
                kept = self._tensor(name).numpy().take(range(length), self._pairs[name].axis)
                tensors.copy(self._room(name, kept.shape, kept.dtype), kept)
                shapes[name] = kept.shape
            self._commit(shapes)

    @recorded
    def copy(self) -> State:
        """Another state with the same contents, as for a second continuation of one prompt."""
        with self._lock:
            twin = copy.copy(self)
            twin._lock, twin._slots = threading.Lock(), {name: _Slot() for name in self._slots}
            shapes = {name: x.shape for name, x in self._slots.items() if x.shape is not None}
            for name, shape in shapes.items():
                source = self._tensor(name)
                tensors.copy(twin._room(name, shape, source.dtype), source)
            twin._commit(shapes)
        reset_after_fork(twin)
        return twin

    def _run(
        self,
        context: DeviceContext,
        feeds: Mapping[str, Any],
        outputs: Mapping[str, Any] | None,
        names: Collection[str] | None,
        max_bytes: int | None,
    ) -> dict[str, Any]:
        """Run with this state's inputs added, and keep its outputs."""
        given, wanted = outputs or {}, self._results if names is None else names
        self._check_callers(context, feeds, given, wanted)
        is_on_host = all(device_of(tensor) == CPU for tensor in feeds.values())
        places: dict[str, Any] = dict.fromkeys(wanted, _host_result) if is_on_host else {}
        places |= given
        shapes: dict[str, tuple[int, ...]] = {}

        def place(name: str, shape: tuple[int, ...], dtype: DType) -> Any:
            # A merged decoder gives an empty tensor for a cache that it leaves as it is.
            if 0 not in shape or self._pairs[name].is_cache:
                shapes[name] = shape
            return self._operand(self._room(name, shape, dtype))

        with self._lock:
            is_first = any(slot.shape is None for slot in self._slots.values())
            try:
                if is_first:
                    self._start(feeds)
                own = {name: self._operand(self._tensor(name)) for name in self._pairs}
                for name, pair in self._pairs.items():
                    places[pair.output] = functools.partial(place, name)
                results = context.run({**feeds, **own}, places, wanted, max_bytes)
            except BaseException:
                for slot in self._slots.values() if is_first else ():
                    slot.shape = None
                raise
            self._commit(shapes)
        return {name: results[name] for name in self._results if name in results}

    def _check_callers(
        self, context: DeviceContext, feeds: Any, outputs: Any, names: Collection[str]
    ) -> None:
        if not isinstance(feeds, Mapping) or not isinstance(outputs, Mapping):
            raise InputError("feeds and outputs are given as mappings from names to arrays")
        if context.device != self._device:
            raise InputError(f"the state is on {self._device}, and the engine on {context.device}")
        for name, pair in self._pairs.items():
            if name in feeds or pair.output in outputs or pair.output in names:
                raise InputError(
                    f"{name!r} and {pair.output!r} are kept by the state, so leave them out",
                    hint=f"state[{name!r}] reads it",
                )

    def _start(self, feeds: Mapping[str, Any]) -> None:
        """Make the first contents, with the batch size and the like of these feeds."""
        sizes: dict[str, int] = {}
        for port in self._others:
            if (name := port.buffer.name) not in feeds:
                raise InputError(f"no array was given for input {name!r}")
            shape = getattr(feeds[name], "shape", None) or np.shape(feeds[name])
            if len(shape) != len(port.shape):
                raise ShapeError(f"input {name!r} has rank {len(shape)}, not {len(port.shape)}")
            sizes.update(zip(map(str, port.shape), shape, strict=True))
        sizes |= self._sizes
        shapes = {}
        for name, pair in self._pairs.items():
            shapes[name] = shape = tuple(
                0 if axis == pair.axis else dim if isinstance(dim, int) else sizes[str(dim)]
                for axis, dim in enumerate(pair.input.shape)
            )
            dtype = pair.input.buffer.dtype
            tensors.copy(self._room(name, shape, dtype), np.zeros(shape, dtype))
        self._commit(shapes)

    def _room(self, name: str, shape: tuple[int, ...], dtype: DType) -> Tensor:
        """A tensor in the slot's spare memory, which is large enough for a full cache."""
        pair, slot, full = self._pairs[name], self._slots[name], [*shape]
        if pair.is_cache:
            assert pair.axis is not None
            assert self._capacity is not None
            if shape[pair.axis] > self._capacity:
                raise ShapeError(
                    f"this run would take {name!r} to {shape[pair.axis]} entries, "
                    f"and the state's capacity is {self._capacity}",
                    hint="the state is unchanged: truncate or reset it, or make a larger one",
                )
            full[pair.axis] = self._capacity
        size = math.prod(full) * dtype.itemsize
        if slot.spare is None or slot.spare.nbytes < size:
            slot.spare = Tensor(size, U8, str(self._device))
        return _start_of(slot.spare, shape, dtype)

    def _commit(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Make the spare memory of these tensors their contents, all at once."""
        slots = self._slots.copy()
        for name, shape in shapes.items():
            old = slots[name]
            slots[name] = replace(old, shape=shape, current=old.spare, spare=old.current)
        self._slots = slots

    def _tensor(self, name: str) -> Tensor:
        slot = self._slots[name]
        assert slot.current is not None
        assert slot.shape is not None
        return _start_of(slot.current, slot.shape, self._pairs[name].input.buffer.dtype)

    def _operand(self, tensor: Tensor) -> Array | Tensor:
        """A run takes plain arrays fastest."""
        return tensor.numpy() if self._device == CPU else tensor

    def _lengths(self) -> dict[str, int]:
        return {
            name: shape[pair.axis]
            for name, pair in self._pairs.items()
            if pair.is_cache and pair.axis is not None and (shape := self._slots[name].shape)
        }

    def _after_fork(self) -> None:
        self._lock = threading.Lock()


def _host_result(shape: tuple[int, ...], dtype: DType) -> Array:
    return new_array(dtype, shape, "an output")


def _start_of(memory: Tensor, shape: tuple[int, ...], dtype: DType) -> Tensor:
    return Tensor._over(memory._view._replace(dtype=dtype, shape=shape))


def _usual_pairs(program: Program) -> dict[str, str]:
    outputs = {port.buffer.name for port in program.outputs}
    pasts = (port.buffer.name for port in program.inputs if _PAST.match(port.buffer.name))
    presents = {x: [_PAST.sub("present", x), "present" + x.removeprefix("past")] for x in pasts}
    pairs = {x: found for x, names in presents.items() for found in names if found in outputs}
    if not pairs:
        raise InputError(
            "the model has no inputs and outputs named like past_key_values.* and present.*",
            hint='say which output feeds which input, with pairs={"input": "output"}',
        )
    return pairs


def _checked_pairs(program: Program, pairs: Mapping[str, str]) -> dict[str, str]:
    if not isinstance(pairs, Mapping) or not pairs:
        raise InputError(f"pairs must map the names of inputs to those of outputs, not {pairs!r}")
    check_names("input", [port.buffer.name for port in program.inputs], pairs)
    check_names("output", [port.buffer.name for port in program.outputs], pairs.values())
    if len({*pairs.values()}) < len(pairs):
        raise InputError("an output can feed only one input of a state")
    return dict(pairs)


def _checked_sizes(sizes: Any) -> dict[str, int]:
    if sizes is None:
        return {}
    if isinstance(sizes, Mapping) and all(
        isinstance(x, (int, np.integer)) and x >= 0 for x in sizes.values()
    ):
        return {name: int(size) for name, size in sizes.items()}
    raise InputError(f"sizes must map the names of dimensions to whole numbers, not {sizes!r}")


def _pair(program: Program, name: str, output: str, known: Collection[str]) -> _Pair:
    """The `known` dimensions are those that the other inputs, or the caller, give a size."""
    past, present = _port(program.inputs, name), _port(program.outputs, output)
    if (past.buffer.dtype, len(past.shape)) != (present.buffer.dtype, len(present.shape)):
        raise ShapeError(
            f"output {output!r}, {present.buffer.dtype}{list(present.shape)}, cannot feed "
            f"input {name!r}, {past.buffer.dtype}{list(past.shape)}"
        )
    free = [axis for axis, dim in enumerate(past.shape) if not isinstance(dim, int)]
    unknown = [axis for axis in free if str(past.shape[axis]) not in known]
    # After a branch or a loop, a size that stays the same may have a new name too. So the axis that
    # grows is the last of those which change and which nothing else gives a size.
    growing = [axis for axis in unknown if past.shape[axis] is not present.shape[axis]]
    axis = growing[-1] if growing else None
    if missing := [str(past.shape[x]) for x in unknown if x != axis]:
        raise ShapeError(
            f"no other input gives the size of {missing[0]!r} in {name!r}",
            hint=f"give it, as in engine.state(sizes={{{missing[0]!r}: 1}})",
        )
    return _Pair(past, output, axis, axis is not None and not _CROSS_ATTENTION.search(name))


def _port(ports: Sequence[Port], name: str) -> Port:
    return next(port for port in ports if port.buffer.name == name)
