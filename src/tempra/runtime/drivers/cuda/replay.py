"""A stage's launches at certain sizes: kernel by kernel at first, and later as one CUDA graph."""

from __future__ import annotations

import ctypes
import itertools
import operator
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cuda.bindings import driver as cu

from tempra.runtime.drivers.cuda.direct import library, pointer
from tempra.runtime.drivers.cuda.gpu import call, call_directly, failure
from tempra.runtime.drivers.cuda.kernels import BoundLaunch, Launcher
from tempra.runtime.drivers.cuda.prefetcher import Prefetch
from tempra.runtime.execution.arguments import WHOLE, StageLayout

# A graph costs as much to make as it saves in several runs, and most shapes of a text service or a
# decoder never return while cached. So one is made at this start, or at the second in a row.
_STARTS_BEFORE_GRAPH = 3
_PROGRAMMATIC_EDGE = bytes([1, 0, 1, 0, 0, 0, 0, 0])  # CUgraphEdgeData: from_port, to_port, type


@dataclass(slots=True, eq=False)
class _Node:
    handle: pointer
    parameters: Any  # a pointer to them, or None if the grid may have changed
    launch: BoundLaunch
    first_port: int  # where the addresses of its round begin


class Replay:
    def __init__(
        self,
        launcher: Launcher,
        layout: StageLayout,
        arena: int,
        rounds: int = 1,
        part: slice = WHOLE,
        prefetches: Sequence[Prefetch] = (),
    ) -> None:
        """With streamed weights, there are `prefetches`, one for each launch, and never a graph."""
        self._launcher, self._layout, self._arena, self._rounds = launcher, layout, arena, rounds
        self._sequence, self._prefetches = launcher.sequence(layout.launches_in(part)), prefetches
        self._starts = 0
        self._graph: pointer | None = None
        self._addresses: tuple[int, ...] = ()  # those of the graph's latest start
        self._port_users: defaultdict[int, list[_Node]] = defaultdict(list)  # by place in those
        self._value_users: defaultdict[int, list[_Node]] = defaultdict(list)  # by cell
        self._stale: set[_Node] = set()  # whose parameters differ from the layout or the addresses

    def resize(self, layout: StageLayout) -> None:
        """Go on with the same launches at other sizes. A graph keeps its unchanged nodes."""
        if self._graph is not None:
            old, new = (
                memoryview(self._layout.values).cast("q"),
                memoryview(layout.values).cast("q"),
            )
            cells = itertools.count(layout.table.first_value)
            for cell in itertools.compress(cells, map(operator.ne, old, new)):
                for node in self._value_users[cell]:
                    if cell in node.launch.grid_cells:
                        node.parameters = None
                    self._stale.add(node)
        self._layout = layout

    def start(self, stream: int, addresses: Sequence[int] = (), is_capturing: bool = False) -> None:
        """Queue the launches, with the ports of each round at these addresses."""
        if self._graph is None and not is_capturing and not self._prefetches:
            self._starts += 2 if self._launcher.layout is self._layout else 1
            if self._starts >= _STARTS_BEFORE_GRAPH:
                self.make_graph(addresses)
        if self._graph is None or is_capturing:
            self._start_each(stream, addresses)
            return
        if (addresses := tuple(addresses)) != self._addresses:
            old, self._addresses = self._addresses, ()  # in case this is interrupted
            for place, users in self._port_users.items():
                if not old or old[place] != addresses[place]:
                    self._stale.update(users)
            self._addresses = addresses
        if self._stale:
            self._patch()
        if status := library().cuGraphLaunch(self._graph, pointer(stream)):
            raise failure("cuGraphLaunch", status)

    def _start_each(self, stream: int, addresses: Sequence[int]) -> None:
        launcher = self._launcher
        launcher.load(self._layout, self._arena)
        self._sequence.configure(stream)
        cells, ports = launcher.cells, len(launcher.table.ports)
        for turn in range(self._rounds):
            for cell in range(ports):
                cells[cell] = addresses[turn * ports + cell]
            if self._prefetches:
                self._start_streaming(stream)
            else:
                self._sequence.start()

    def _start_streaming(self, stream: int) -> None:
        cells, cell_of = self._launcher.cells, self._launcher.table.cell_of
        for place, prefetch in enumerate(self._prefetches):
            prefetch.queue(stream)
            for buffer, address in prefetch.addresses.items():
                if buffer in cell_of:
                    cells[cell_of[buffer]] = address
            # A kernel reads its weights before it waits for the previous one.
            self._sequence.start_one(place, overlaps=prefetch.arrival is None)

    def make_graph(self, addresses: Sequence[int] = ()) -> None:
        """It is built node by node: a wait for the device, in any thread, would break a capture."""
        launcher, gpu, sequence = self._launcher, self._launcher.gpu, self._sequence
        launcher.load(self._layout, self._arena)
        # The graph outlives its instance, since its nodes name the places to update.
        graph = gpu.own(self, cu.cuGraphDestroy, call(cu.cuGraphCreate, 0))
        handle, previous = pointer(int(graph)), None
        self._port_users.clear()
        self._value_users.clear()
        ends_overlap = all(
            x.is_dependent for x in (*sequence.launches[:1], *sequence.launches[-1:])
        )
        for turn in range(self._rounds):
            first = turn * len(launcher.table.ports)
            for launch, overlaps in zip(sequence.launches, sequence.overlaps, strict=False):
                for cell in launch.ports:
                    launcher.cells[cell] = addresses[first + cell]
                launch.refresh()
                parameters = ctypes.byref(launch.node())
                follows_round = launch is sequence.launches[0] and ends_overlap
                previous = _add_node(handle, parameters, previous, overlaps or follows_round)
                self._note_uses(_Node(previous, parameters, launch, first))
        instance = gpu.own(self, cu.cuGraphExecDestroy, call(cu.cuGraphInstantiate, graph, 0))
        self._addresses, self._graph = tuple(addresses), pointer(int(instance))

    def _note_uses(self, node: _Node) -> None:
        table = self._launcher.table
        for cell in node.launch.used_cells:
            if cell < len(table.ports):
                self._port_users[node.first_port + cell].append(node)
            elif cell >= table.first_value:
                self._value_users[cell].append(node)

    def _patch(self) -> None:
        self._launcher.load(self._layout, self._arena)
        cells, update = self._launcher.cells, library().cuGraphExecKernelNodeSetParams_v2
        for node in self._stale:
            launch = node.launch
            for cell in launch.ports:
                cells[cell] = self._addresses[node.first_port + cell]
            launch.refresh()
            if node.parameters is None:
                node.parameters = ctypes.byref(launch.node())
            if status := update(self._graph, node.handle, node.parameters):
                raise failure("cuGraphExecKernelNodeSetParams", status)
        self._stale.clear()


def _add_node(
    graph: pointer, parameters: Any, previous: pointer | None, is_dependent: bool
) -> pointer:
    """A node that follows the previous one, by programmatic dependent launch if it can."""
    node, count = pointer(), ctypes.c_size_t
    if previous is None or is_dependent:
        after = None, count(0)
    else:
        after = ctypes.byref(previous), count(1)  # type: ignore[assignment]
    call_directly("cuGraphAddKernelNode_v2", ctypes.byref(node), graph, *after, parameters)
    if previous is not None and is_dependent:
        ends = ctypes.byref(previous), ctypes.byref(node)
        call_directly("cuGraphAddDependencies_v2", graph, *ends, _PROGRAMMATIC_EDGE, count(1))
    return node
