"""Drop copies, by having their producers write straight into the copies' destinations.

That is how each piece of a Concat reaches its slice, and how a scatter changes its input in place.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from tempra.lowering.kernel_graph import KernelGraph
from tempra.lowering.kernels import Kernel, LoopKernel, ProductKernel
from tempra.lowering.relocation import Relocation, copied_buffer, relocation_for
from tempra.scheduling.context import PassContext
from tempra.symbolic.buffer import Buffer
from tempra.symbolic.dims import Dim


def write_in_place(graph: KernelGraph, context: PassContext) -> KernelGraph:
    editor = _Editor(graph)
    for number in range(len(graph.kernels)):
        if relocation := editor.relocation_at(number):
            editor.apply(relocation)
    return editor.finished()


class _Editor:
    """A graph's kernels by number, with an index that keeps each change local."""

    def __init__(self, graph: KernelGraph) -> None:
        self.graph, self.kernels = graph, dict(enumerate(graph.kernels))
        self.users: dict[Buffer, set[int]] = defaultdict(set)
        for index in (graph.readers, graph.writers):
            for buffer, numbers in index.items():
                self.users[buffer].update(numbers)
        self.tensors = dict(graph.tensors)
        self.names: dict[Buffer, list[str]] = defaultdict(list)
        for name, view in self.tensors.items():
            self.names[view.loads[0].buffer].append(name)
        self.updates = {
            kernel.result.buffer: number
            for number, kernel in self.kernels.items()
            if kernel.is_update
        }

    def relocation_at(self, number: int) -> Relocation | None:
        """The move that makes this kernel redundant, if it is a copy and the move is safe."""
        kernel = self.kernels.get(number)
        if not isinstance(kernel, LoopKernel) or not (source := copied_buffer(kernel.result)):
            return None
        users = {n: self.kernels[n] for n in sorted(self.users[source])}
        copies = [user.result for user in users.values() if isinstance(user, LoopKernel)]
        if (move := relocation_for(kernel.result, copies)) is None:
            return None
        others = {n: user for n, user in users.items() if not _is_redundant(user, move)}
        update = self.updates.get(move.destination)
        if update is not None and max(others, default=0) >= update:
            return None  # Something still needs the elements as they were before the update.
        is_whole = move.strides == (1,) and move.start == 0
        for user in others.values():
            takes_strides = isinstance(user, (LoopKernel, ProductKernel))
            if source in user.writes and not (takes_strides or is_whole):
                return None
            if not all(map(move.is_free_for, _offsets(user, source))):
                return None
        return move

    def apply(self, move: Relocation) -> None:
        for number in self.users.pop(move.source):
            if _is_redundant(self.kernels[number], move):
                del self.kernels[number]
                self.users[move.destination].remove(number)
            else:
                self.kernels[number] = self.kernels[number].mapped(move.formula, move.store)
                self.users[move.destination].add(number)
        for name in self.names.pop(move.source, ()):
            view = self.tensors.pop(name)
            if move.destination not in self.updates:  # An update would overwrite the tensor.
                self.tensors[name] = move.formula(view)
                self.names[move.destination].append(name)

    def finished(self) -> KernelGraph:
        return replace(self.graph, kernels=tuple(self.kernels.values()), tensors=self.tensors)


def _is_redundant(kernel: Kernel, move: Relocation) -> bool:
    return isinstance(kernel, LoopKernel) and move.makes_redundant(kernel.result)


def _offsets(kernel: Kernel, buffer: Buffer) -> Iterator[Dim]:
    yield from (load.offset for x in kernel.formulas for load in x.loads if load.buffer == buffer)
    yield from (store.offset for store in kernel.results if store.buffer == buffer)
