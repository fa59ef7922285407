"""A sequence of launches as one CUDA graph, in which some buffers can be moved afterwards."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cuda.bindings import driver as cu

from tempra.graph.buffer import Buffer
from tempra.runtime.cuda.gpu import Gpu, call
from tempra.runtime.cuda.kernels import BoundLaunch


class Replay:
    def __init__(
        self, gpu: Gpu, stream: int, launches: Sequence[BoundLaunch], movable: Sequence[Buffer] = ()
    ) -> None:
        """`stream` is used only to record the launches; nothing runs."""
        numbers = {buffer: number for number, buffer in enumerate(movable)}
        self._addresses: Sequence[int] | None = None
        self._patches: list[tuple[Any, Any, BoundLaunch, list[tuple[int, int]]]] = []
        with gpu.capturing(stream) as captured:
            for place, launch in enumerate(launches):
                launch.start(stream, overlaps=place > 0)
                if slots := [(numbers[b], word) for b, word in launch.slots if b in numbers]:
                    (last,) = cu.cuStreamGetCaptureInfo(stream)[4]
                    self._patches.append(
                        (cu.CUgraphNode(int(last)), launch.node_parameters(), launch, slots)
                    )
        (graph,) = captured
        gpu.own(self, cu.cuGraphDestroy, graph)  # its nodes name the places to patch
        self._graph = gpu.own(self, cu.cuGraphExecDestroy, call(cu.cuGraphInstantiate, graph, 0))

    def start(self, stream: int, addresses: Sequence[int] = ()) -> None:
        """Queue the graph, with the movable buffers at these addresses."""
        if addresses != self._addresses:
            self._addresses = None  # in case that patching is interrupted
            for node, parameters, launch, slots in self._patches:
                words = launch.words
                for number, word in slots:
                    words[word] = addresses[number]
                call(cu.cuGraphExecKernelNodeSetParams, self._graph, node, parameters)
            self._addresses = addresses
        call(cu.cuGraphLaunch, self._graph, stream)
