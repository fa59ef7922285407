"""`tempra.State`."""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from tempra.errors import InputError
from tempra.program.records import Program
from tempra.runtime.context import DeviceContext
from tempra.runtime.devices import Device
from tempra.runtime.forks import reset_after_fork
from tempra.runtime.recorder import recorded
from tempra.runtime.state.context import StateContext
from tempra.runtime.state.groups import Contents, Storage, TensorGroup, groups_of
from tempra.runtime.state.scripts import state_context_for
from tempra.runtime.tensors import tensor as tensors
from tempra.runtime.tensors.feeds import check_names
from tempra.runtime.tensors.tensor import Tensor
from tempra.symbolic.dtypes import Array

_Result = TypeVar("_Result")


class State:
    """What one conversation or one stream of audio carries from run to run.

    Get one from `engine.state`. It belongs to no context, so any thread can use it, one at a time.
    """

    def __init__(
        self,
        program: Program,
        device: Device,
        capacity: int | None,
        sizes: Mapping[str, int] | None,
    ) -> None:
        self._device, self._capacity, self._sizes = device, capacity, _checked_sizes(sizes)
        self._pairs, self._signature = program.state, _signature(program)
        self._kept = {*self._pairs}, {*self._pairs.values()}
        self._groups = groups_of(program, self._sizes)
        self._places = {  # of each tensor: its group's number, and its own within that
            program.inputs[place].buffer.name: (number, member)
            for number, group in enumerate(self._groups)
            for member, place in enumerate(group.inputs)
        }
        free = {str(dim) for group in self._groups for dim in group.past.shape}
        check_names("dimension", sorted(free), self._sizes)
        limited = [x.name for x in self._groups if x.is_cache or None in x.first_shape]
        _check_capacity(capacity, limited)
        self._contents: Sequence[Contents] = ()  # one for each group, after the first run
        self._after_fork()
        reset_after_fork(self)

    def __repr__(self) -> str:
        return f"<tempra.State of {len(self._pairs)} tensor(s) on {self._device}>"

    @recorded
    def __getitem__(self, name: str) -> Array:
        """A copy of one tensor on the host, by the name of its input."""
        check_names("state", [*self._pairs], [name])
        number, member = self._places[name]
        with self._lock:
            if not self._contents:
                raise InputError("the state has no contents before its first run")
            return _read(self._groups[number], self._contents[number], member)

    @property
    def capacity(self) -> int | None:
        return self._capacity

    @property
    def length(self) -> int:
        """How many entries the caches hold. It is 0 if no tensor grows."""
        return max(self._lengths().values(), default=0)

    def reset(self) -> None:
        """Start again, with empty caches and zeros, at any batch size."""
        with self._lock:
            self._contents = ()

    @recorded
    def truncate(self, length: int) -> None:
        """Keep only the first `length` entries of each cache, as when tokens are taken back."""
        with self._lock:
            if not isinstance(length, (int, np.integer)) or not 0 <= length <= self.length:
                raise InputError(f"cannot cut a state of length {self.length} to {length!r}")
            if length == self.length:
                return
            lengths = self._lengths()
            fixed = [group for group in self._groups if group.axis is None]
            if uneven := fixed + [x for x, count in lengths.items() if count != self.length]:
                raise InputError(
                    f"the state cannot be cut back, since {uneven[0].name!r} has no entry for "
                    "each step",
                    hint="keep a state.copy() from the earlier step, or call reset",
                )
            self._contents = [
                self._shortened(group, contents, int(length)) if group.is_cache else contents
                for group, contents in zip(self._groups, self._contents, strict=True)
            ]

    @recorded
    def copy(self) -> State:
        """Another state with the same contents, as for a second continuation of one prompt."""
        with self._lock:
            twin = copy.copy(self)
            twin._after_fork()
            twin._contents = [*map(self._copied, self._groups, self._contents)]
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
        self._check_callers(feeds, {} if outputs is None else outputs, names or ())
        return self._updated(context, lambda inner: inner.run(feeds, outputs, names, max_bytes))

    def _enqueue(
        self,
        context: DeviceContext,
        feeds: Mapping[str, Any],
        outputs: Mapping[str, Any],
        stream: int | None,
    ) -> None:
        self._check_callers(feeds, outputs, ())
        self._updated(context, lambda inner: inner.enqueue(feeds, outputs, stream))

    def _updated(self, context: DeviceContext, run: Callable[[StateContext], _Result]) -> _Result:
        """The state takes the run's outputs all at once, and only if the run succeeds."""
        with self._lock:
            inner = self._contexts.get(context) or self._context_within(context)
            inner.before = self._contents
            try:
                result = run(inner)
                self._contents = inner.after
                return result
            finally:
                inner.before = inner.after = ()

    def _context_within(self, context: DeviceContext) -> StateContext:
        if context.device != self._device:
            raise InputError(f"the state is on {self._device}, and the engine on {context.device}")
        if _signature(context.runner.program) != self._signature:
            raise InputError(
                "the state was made for an engine with other inputs, outputs or caches",
                hint="get another from this engine's state()",
            )
        kind = state_context_for(context)
        inner = kind(context, self._groups, int(self._capacity or 0), self._sizes)
        return self._contexts.setdefault(context, inner)

    def _check_callers(self, feeds: Any, outputs: Any, names: Collection[str]) -> None:
        if not isinstance(feeds, Mapping) or not isinstance(outputs, Mapping):
            raise InputError("feeds and outputs are given as mappings from names to arrays")
        if self._kept[0].isdisjoint(feeds) and self._kept[1].isdisjoint([*outputs, *names]):
            return
        name = next(x for x, y in self._pairs.items() if x in feeds or y in (*outputs, *names))
        raise InputError(
            f"{name!r} and {self._pairs[name]!r} are kept by the state, so leave them out",
            hint=f"state[{name!r}] reads it",
        )

    def _lengths(self) -> dict[TensorGroup, int]:
        return {
            group: contents.shape[group.axis]
            for group, contents in zip(self._groups, self._contents, strict=False)
            if group.is_cache and group.axis is not None
        }

    def _shortened(self, group: TensorGroup, old: Contents, length: int) -> Contents:
        shape = tuple(length if n == group.axis else size for n, size in enumerate(old.shape))
        if group.updated_axis is not None:
            return replace(old, shape=shape)
        storage = old.spare or self._storage_like(group, old)
        for member in range(len(group.inputs)):
            kept = _read(group, old, member)[tuple(map(slice, shape))]
            tensors.copy(storage.tensor(member, shape), kept)
        return Contents(shape, storage, old.current)

    def _copied(self, group: TensorGroup, old: Contents) -> Contents:
        storage = self._storage_like(group, old)
        whole = old.current.view
        tensors.copy(Tensor._over(storage.view._replace(shape=whole.shape)), Tensor._over(whole))
        return Contents(old.shape, storage)

    def _storage_like(self, group: TensorGroup, contents: Contents) -> Storage:
        return Storage.zeros(group, contents.current.handles[0].shape, self._device)

    def _after_fork(self) -> None:
        self._lock = threading.Lock()
        self._contexts = WeakKeyDictionary[DeviceContext, StateContext]()


def _read(group: TensorGroup, contents: Contents, member: int) -> Array:
    is_pitched = group.updated_axis is not None
    layout = contents.current.handles[0].shape if is_pitched else contents.shape
    whole = contents.current.tensor(member, layout).numpy()
    return np.array(whole[tuple(map(slice, contents.shape))])


def _signature(program: Program) -> object:
    """All that a state's layout depends on. A refit keeps it."""
    ports = (*program.inputs, *program.outputs)
    caches = [(cache.past.buffer.name, cache.axis) for cache in program.caches]
    return [(x.buffer.name, x.buffer.dtype, str(x.shape)) for x in ports], program.state, caches


def _check_capacity(capacity: Any, limited: Sequence[str]) -> None:
    is_valid = isinstance(capacity, (int, np.integer)) and capacity > 0
    if not is_valid and (limited or capacity is not None):
        raise InputError(
            f"capacity must be a whole number from 1 up, not {capacity!r}",
            hint=f"it is the most entries that {limited[0]!r} can hold" if limited else "",
        )


def _checked_sizes(sizes: Any) -> dict[str, int]:
    if sizes is None:
        return {}
    if isinstance(sizes, Mapping) and all(
        isinstance(x, (int, np.integer)) and x >= 0 for x in sizes.values()
    ):
        return {name: int(size) for name, size in sizes.items()}
    raise InputError(f"sizes must map the names of dimensions to whole numbers, not {sizes!r}")
