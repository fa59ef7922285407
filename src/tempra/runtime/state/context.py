"""Runs that take some of their inputs from a state, and leave some of their outputs in it."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from tempra.errors import DeviceError, ShapeError
from tempra.program.records import CAPACITY
from tempra.runtime.context import DeviceContext, Shapes
from tempra.runtime.execution.runner import Plan
from tempra.runtime.execution.shapes import Sizes, bind_inputs
from tempra.runtime.state.groups import Contents, Shape, Storage, TensorGroup
from tempra.runtime.tensors.tensor import note_queued


class StateContext(DeviceContext):
    """Another face of a context, whose caller sees only the ports that the state does not keep.

    A run reads `before` and sets `after`. It does not change what `before` describes, except that
    it writes a cache's new entries.
    """

    def __init__(
        self,
        context: DeviceContext,
        groups: Sequence[TensorGroup],
        capacity: int,
        sizes: Mapping[str, int],
    ) -> None:
        super().__init__(context.device, context.runner, context._profiles)
        self._interpreter = context._interpreter  # It has the plugins and the random generators.
        self._repeats = None  # No two of its runs are alike.
        self._groups, self._capacity, self._given_sizes = groups, capacity, sizes
        self.before: Sequence[Contents] = ()  # empty before the first run
        self.after: Sequence[Contents] = ()
        program = self._program
        kept = {n for x in groups for n in x.inputs}, {n for x in groups for n in x.outputs}
        self._own_inputs = [n for n in range(len(program.inputs)) if n not in kept[0]]
        self._own_outputs = [n for n in range(len(program.outputs)) if n not in kept[1]]
        self._expose(
            [program.inputs[n] for n in self._own_inputs],
            [program.outputs[n] for n in self._own_outputs],
        )
        self._sized_ports = [*self._inputs, *(group.past for group in groups)]
        first_output = len(program.inputs)
        self._own_ports = [*self._own_inputs, *(first_output + n for n in self._own_outputs)]
        self._addresses = [0] * (first_output + len(program.outputs))
        self._placed: object = None  # the memory of the state that those addresses are in
        self._unwanted: list[int] = []

    def run(
        self,
        feeds: Mapping[str, Any],
        outputs: Mapping[str, Any] | None = None,
        names: Collection[str] | None = None,
        max_bytes: int | None = None,
    ) -> dict[str, Any]:
        wanted = self._output_names if names is None else {*names, *(outputs or ())}
        own = zip(self._own_outputs, self._output_names, strict=True)
        self._unwanted = [number for number, name in own if name not in wanted]
        return super().run(feeds, outputs, names, max_bytes)

    def enqueue(
        self, feeds: Mapping[str, Any], outputs: Mapping[str, Any], stream: int | None
    ) -> None:
        self._check_stream(stream)
        runner, views = self.runner, list[Any]()
        runner.limit, self._unwanted = None, []
        with self._driver:
            if stream is not None and self._driver.is_capturing(stream):
                raise DeviceError(
                    "a run with a state cannot be captured in a CUDA graph, since no two are alike",
                    hint="call enqueue outside the capture",
                )
            runner.use(stream)
            try:
                views = self._queue_unwaited(feeds, outputs, stream)
            finally:
                views += _views_of([*self.before, *self.after])
                note_queued(views, len(self._inputs), runner.mark(self._sizes))

    def _plan(self, shapes: Shapes) -> tuple[Plan, Shapes]:
        self._begin(shapes)
        shapes += tuple([contents.shape for contents in self.before])
        symbols = bind_inputs(self._program, self._profiles, shapes, self._sized_ports).symbols
        sizes = Sizes(symbols | {CAPACITY.name: self._capacity or 1})
        plan = self.runner.resized_plan(sizes, self._unwanted)
        outputs = plan.layout.output_shapes
        pairs = zip(self._groups, self.before, strict=True)
        self.after = [self._next(group, old, outputs[group.outputs[0]]) for group, old in pairs]
        return plan, tuple([outputs[n] for n in self._own_outputs])

    def _launch(self, plan: Plan, operands: list[Any]) -> None:
        starts = [contents.current.view.address for contents in (*self.before, *self.after)]
        sizes = [contents.current.each for contents in (*self.before, *self.after)]
        if (starts, sizes) != self._placed:  # A state that is all in place never moves.
            first_output = len(self._program.inputs)
            for group, old, new in zip(self._groups, self.before, self.after, strict=True):
                for place, handle in zip(group.inputs, old.current.handles, strict=True):
                    self._addresses[place] = handle.address
                for place, handle in zip(group.outputs, new.current.handles, strict=True):
                    self._addresses[first_output + place] = handle.address
            self._placed = starts, sizes
        self.runner.launch_among(plan, self._addresses, zip(self._own_ports, operands, strict=True))

    def _begin(self, shapes: Shapes) -> None:
        """The first run makes the contents, with the batch size and the like of its inputs."""
        if not self.before:
            sizes = bind_inputs(self._program, self._profiles, shapes, self._inputs).symbols
            self.before = [self._first(x, {**sizes, **self._given_sizes}) for x in self._groups]
        self._order(_views_of(self.before), 0, follows_caller=False)

    def _first(self, group: TensorGroup, sizes: Mapping[str, int]) -> Contents:
        shape = tuple(
            self._capacity if dim is None else dim if isinstance(dim, int) else sizes[dim]
            for dim in group.first_shape
        )
        return Contents(shape, self._zeros(group, shape))

    def _zeros(self, group: TensorGroup, shape: Shape) -> Storage:
        return Storage.zeros(group, group.room(shape, self._capacity), self.device)

    def _check_capacity(self, group: TensorGroup, shape: Shape) -> None:
        if group.is_cache and group.axis is not None and shape[group.axis] > self._capacity:
            raise ShapeError(
                f"this run would take {group.name!r} to {shape[group.axis]} entries, "
                f"and the state's capacity is {self._capacity}",
                hint="the state is unchanged: truncate or reset it, or make a larger one",
            )

    def _next(self, group: TensorGroup, old: Contents, shape: Shape) -> Contents:
        """Room for an output of that shape."""
        self._check_capacity(group, shape)
        room = group.room(shape, self._capacity)
        if group.updated_axis is not None:
            if room != old.current.handles[0].shape:
                raise ShapeError(
                    f"this run would change {group.name!r} from {[*old.shape]} to {[*shape]}",
                    hint="the state is unchanged: reset it, or make a larger one",
                )
            return Contents(shape, old.current)
        spare = old.spare
        if spare is None or spare.each < math.prod(room) * group.past.buffer.dtype.itemsize:
            spare = self._zeros(group, shape)
        return Contents(shape, spare, old.current)


def _views_of(contents: Sequence[Contents]) -> list[Any]:
    return [storage.view for x in contents for storage in (x.current, x.spare) if storage]
