"""Runs in which the caller gives one buffer as both a cache's `past` and its `present`."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from tempra.program.records import CAPACITY, Program
from tempra.runtime.drivers.interface import Driver
from tempra.runtime.execution.runner import Plan, Runner, TensorHandle, address_of
from tempra.runtime.execution.shapes import Sizes
from tempra.runtime.tensors.feeds import overlap


class Feedback:
    """A program's pairs of an input and the output that feeds it, by their places in a run."""

    def __init__(self, program: Program, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        pairs = ((past, present) for past, present in program.state.items() if past in inputs)
        self._pairs = {inputs.index(past): outputs.index(present) for past, present in pairs}
        names = (cache.past.buffer.name for cache in program.caches)
        self._caches = {inputs.index(name) for name in names if name in inputs}

    def shared(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> Collection[int]:
        """The inputs that overlap their own outputs. An output that is not wanted is None."""
        return self._pairs and {
            past
            for past, present in self._pairs.items()
            if outputs[present] is not None and overlap(inputs[past], outputs[present])
        }

    def untangled(
        self,
        runner: Runner,
        driver: Driver,
        plan: Plan,
        shared: Collection[int],
        inputs: Sequence[Any],
        outputs: Sequence[Any],
    ) -> tuple[Plan, list[Any]]:
        """A plan and inputs with which the `shared` inputs may be overwritten.

        Caches that keep their shapes are updated in place. Any other such input is copied first.
        """

        def is_one_tensor(past: Any, present: Any) -> bool:
            address = address_of(past)
            is_staged = isinstance(past, np.ndarray) and not driver.shares_host_memory
            is_usable = not is_staged and address % driver.vector_bytes == 0
            return is_usable and (address, past.shape) == (address_of(present), present.shape)

        if self._caches and all(
            n in shared and is_one_tensor(inputs[n], outputs[self._pairs[n]]) for n in self._caches
        ):
            sizes = Sizes(plan.layout.sizes.symbols | {CAPACITY.name: 1})
            key = (*sizes.symbols.items(),)
            plan = runner.cached_plan(key) or runner.new_plan(key, 0, sizes)
            shared = {*shared} - self._caches
        return plan, [_copied(runner, x) if n in shared else x for n, x in enumerate(inputs)]

    def results_apart(
        self,
        runner: Runner,
        shared: Collection[int],
        inputs: Sequence[Any],
        results: Sequence[TensorHandle],
    ) -> list[TensorHandle]:
        """A script's results, with copies of those that are inputs which will be overwritten."""
        at_risk = {address_of(inputs[n]) for n in shared}
        return [_copied(runner, x) if x.address in at_risk else x for x in results]


def _copied(runner: Runner, tensor: Any) -> TensorHandle:
    copy = runner.empty(tensor.dtype, tensor.shape)
    runner.copy(copy.address, address_of(tensor), copy.nbytes)
    return copy
