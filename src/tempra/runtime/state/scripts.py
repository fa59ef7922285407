"""Runs with a state of a program that has a script, whose results come in memory of their own."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tempra.runtime.context import DeviceContext
from tempra.runtime.execution.runner import TensorHandle, new_array
from tempra.runtime.scripts.interpreter import ScriptInterpreter
from tempra.runtime.state.context import StateContext
from tempra.runtime.state.groups import Contents, Shape, Storage, TensorGroup


def state_context_for(context: DeviceContext) -> type[StateContext]:
    if not context.runner.program.script:
        return StateContext
    return AdoptingContext if context.device.driver.shares_host_memory else CopyingContext


class ScriptContext(StateContext, ABC):
    """Each of its groups has one tensor."""

    def _interpret(
        self, interpreter: ScriptInterpreter, inputs: list[TensorHandle]
    ) -> list[TensorHandle]:
        self._begin(tuple(x.shape for x in inputs))
        tensors = dict(zip(self._own_inputs, inputs, strict=True))
        for group, old in zip(self._groups, self.before, strict=True):
            tensors[group.inputs[0]] = self._handle_of(old)
        arguments = [tensors[n] for n in range(len(tensors))]
        return self._keep(arguments, interpreter.run(arguments))

    @abstractmethod
    def _handle_of(self, contents: Contents) -> TensorHandle: ...

    @abstractmethod
    def _keep(
        self, arguments: Sequence[TensorHandle], results: Sequence[TensorHandle]
    ) -> list[TensorHandle]:
        """Set `after`, and give the results that are the caller's."""

    def _changes(
        self, arguments: Sequence[TensorHandle], results: Sequence[TensorHandle]
    ) -> list[tuple[int, TensorGroup, TensorHandle]]:
        """A merged decoder gives an empty tensor for a cache that it leaves as it is."""
        return [
            (number, group, result)
            for number, group in enumerate(self._groups)
            if (result := results[group.outputs[0]]) is not arguments[group.inputs[0]]
            if group.is_cache or 0 not in result.shape
        ]


class CopyingContext(ScriptContext):
    """Results are copied into the state, since a device's pool lends them to one stream alone."""

    def _handle_of(self, contents: Contents) -> TensorHandle:
        return replace(contents.current.handles[0], shape=contents.shape)

    def _keep(
        self, arguments: Sequence[TensorHandle], results: Sequence[TensorHandle]
    ) -> list[TensorHandle]:
        self.after = after = [*self.before]
        for number, group, result in self._changes(arguments, results):
            after[number] = new = self._next(group, after[number], result.shape)
            self.runner.copy(new.current.view.address, result.address, result.nbytes)
        return [results[n] for n in self._own_outputs]


class AdoptingContext(ScriptContext):
    """On the host, the state takes the results' own arrays, and no run writes to them again."""

    def _zeros(self, group: TensorGroup, shape: Shape) -> Storage:
        array = new_array(group.past.buffer.dtype, shape, "the state")
        array.fill(0)
        return Storage.around(self.runner.upload(array))

    def _handle_of(self, contents: Contents) -> TensorHandle:
        (handle,) = contents.current.handles
        if handle.host is not None and handle.shape == contents.shape:
            return handle
        return self.runner.upload(contents.current.tensor(0, contents.shape).numpy())

    def _keep(
        self, arguments: Sequence[TensorHandle], results: Sequence[TensorHandle]
    ) -> list[TensorHandle]:
        users = Counter(map(_memory_of, (*arguments, *results)))
        self.after = after = [*self.before]
        for number, group, result in self._changes(arguments, results):
            self._check_capacity(group, result.shape)
            is_private = users[id(result.host)] == 1
            array = np.array(result.host, copy=None if is_private else True)
            after[number] = Contents(result.shape, Storage.around(self.runner.upload(array)))
        own = (results[n] for n in self._own_outputs)
        # With no array of its own, a result is copied for the caller.
        return [x if users[_memory_of(x)] == 1 else replace(x, host=None) for x in own]


def _memory_of(tensor: TensorHandle) -> int:
    """The identity of the array that a tensor is, or is a view of."""
    assert tensor.host is not None
    return id(tensor.host if tensor.host.base is None else tensor.host.base)
