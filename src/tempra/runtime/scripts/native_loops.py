"""Loops whose rounds differ only in their addresses, which a runner can run many at a time.

The interpreter runs the first rounds, and so checks the body's guards. For each further batch of
rounds, this lays out every tensor in a table, which native code then goes through.
"""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tempra.program import control as c
from tempra.program.records import Program
from tempra.runtime.execution.runner import Runner, RunRounds, TensorHandle
from tempra.runtime.scripts.sequences import Tensors
from tempra.symbolic import dims
from tempra.symbolic.dtypes import BOOL, Array

INTERPRETED_ROUNDS = 8  # Fewer rounds than this would not pay for laying out a batch.
# A batch is twice as long as the last, up to these limits. Python sees Ctrl-C between batches.
_MOST_ROUNDS, _MOST_SECONDS, _MOST_BYTES = 4096, 0.01, 2**22


@dataclass(frozen=True)
class NativeLoop:
    """A body that only runs stages of fixed sizes, appends to sequences and reads its condition."""

    body: c.Block[int]
    runs: tuple[c.Run[int], ...]
    appended: Mapping[int, int]  # for the parameter of each sequence, the slot that it is given
    condition: int | None

    @staticmethod
    def of(loop: c.Loop[int], program: Program) -> NativeLoop | None:
        body, runs, condition = loop.body, list[c.Run[int]](), None
        following = dict(zip(body.parameters[1:], body.results, strict=True))
        lengths: dict[int, tuple[dims.Dim, ...]] = {}
        appended: dict[int, int] = {}
        varying = c.symbols_in(*(x.symbols for x in body.actions if isinstance(x, c.Bind)))
        names = {symbol.name for symbol in varying}
        for action in body.actions:
            match action:
                case c.Run(stage=stage) if names.isdisjoint(program.stages[stage].symbols):
                    runs.append(action)
                case c.CheckGuards() if varying.isdisjoint(c.symbols_in(action)):
                    pass
                case c.Measure(inputs=(slot,), symbols=symbols):
                    lengths[slot] = tuple(symbol.dim for symbol in symbols if symbol)
                case c.Read(inputs=(slot,), symbols=(symbol,)) if symbol is dims.as_atom(
                    loop.again
                ):
                    condition = slot
                case c.Builtin(function="insert", inputs=(sequence, item), outputs=(longer,)) if (
                    following.get(sequence) == longer and lengths.get(sequence) == action.arguments
                ):
                    appended[sequence] = item
                case _:
                    return None
        computed = {slot for run in runs for slot in run.outputs}
        states = [new for old, new in following.items() if old not in appended and new != old]
        truths = {
            slot
            for run in runs
            for slot, port in zip(run.outputs, program.stages[run.stage].outputs, strict=True)
            if port.buffer.dtype == BOOL
        }
        decides = condition in truths or varying.isdisjoint(c.symbols_in(loop.again))
        if not decides or not computed >= {*states, *appended.values()}:
            return None
        return NativeLoop(body, tuple(runs), appended, condition)

    def finish(
        self, runner: Runner, run: RunRounds, slots: dict[int, Any], first: int, limit: int
    ) -> list[Any]:
        """The last states, given the `slots` as the round before `first` left them."""
        row_bytes = sum(slots[slot].nbytes for slot in self.appended.values())
        most = min(max(_MOST_BYTES // max(row_bytes, 1), 1), _MOST_ROUNDS)
        count, again = min(4 * INTERPRETED_ROUNDS, most), True
        while again and first < limit:
            began, count = time.perf_counter(), min(count, limit - first)
            again = self._run_batch(runner, run, slots, np.arange(first, first + count))
            first += count
            if time.perf_counter() - began < _MOST_SECONDS:
                count = min(2 * count, most)
        return [slots[slot] for slot in self.body.results]

    def _run_batch(
        self, runner: Runner, run: RunRounds, slots: dict[int, Any], numbers: Array
    ) -> bool:
        """Update the slots of the body's results, and give whether the loop goes on."""
        counter, *parameters = self.body.parameters
        following = dict(zip(parameters, self.body.results, strict=True))
        stores, addresses = {counter: runner.upload(numbers)}, dict[int, Array]()
        for slot in (slot for each in self.runs for slot in each.outputs):
            # A state alternates between two rows, and what is appended has a row for each round.
            is_appended, is_state = slot in self.appended.values(), slot in self.body.results
            rows = len(numbers) if is_appended else 1 + is_state
            stores[slot] = runner.empty(slots[slot].dtype, (rows, *slots[slot].shape))
        for slot, store in stores.items():
            turns = np.arange(len(numbers)) % store.shape[0]
            addresses[slot] = store.address + turns * (store.nbytes // store.shape[0])
        for old, new in following.items():
            if new in addresses:
                addresses[old] = np.append(slots[new].address, addresses[new][:-1])

        ports = [slot for each in self.runs for slot in (*each.inputs, *each.outputs)]
        condition = [] if self.condition is None else [self.condition]
        table = np.zeros((len(numbers), len(ports) + 1), np.int64)
        for column, slot in enumerate(ports + condition):
            table[:, column] = addresses[slot] if slot in addresses else slots[slot].address
        done, again = run(table)

        handles = {slot: _rows_of(stores[slot], range(done)) for slot in self.appended.values()}
        for old, new in following.items():
            if old in self.appended:
                sequence: Tensors = slots[new]
                slots[new] = sequence.extended(handles[self.appended[old]])
            elif new in stores:
                if new not in handles:
                    handles[new] = _rows_of(stores[new], [(done - 1) % 2])
                slots[new] = handles[new][-1]
        return again


def _rows_of(store: TensorHandle, rows: Sequence[int]) -> list[TensorHandle]:
    host, shape, step = store.host, store.shape[1:], store.nbytes // store.shape[0]
    assert host is not None
    return [
        TensorHandle(store.address + row * step, store.dtype, shape, store, host[row, ...])
        for row in rows
    ]
