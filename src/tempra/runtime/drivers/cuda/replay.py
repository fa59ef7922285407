"""A sequence of launches as one CUDA graph, in which some buffers can be moved afterwards."""

from __future__ import annotations

from collections.abc import Sequence

from cuda.bindings import driver as cu

from tempra.runtime.drivers.cuda.direct import driver, pointer
from tempra.runtime.drivers.cuda.gpu import Gpu, call, failure
from tempra.runtime.drivers.cuda.kernels import BoundLaunch

Moving = Sequence[tuple[int, int]]  # an address's number, and the launch's word that holds it


class Replay:
    """The first start launches kernel by kernel, since a decoder never sees a shape twice."""

    def __init__(
        self, gpu: Gpu, stream: int, launches: Sequence[tuple[BoundLaunch, Moving]]
    ) -> None:
        """`stream` is used only to record the launches."""
        self._gpu, self._stream, self._launches = gpu, stream, launches
        self._addresses: Sequence[int] | None = None
        self._patches: list[tuple[pointer, pointer, BoundLaunch, Moving]] = []
        self._graph: pointer | None = None
        self._is_new = True

    def record(self) -> None:
        self._patches = []
        with self._gpu.capturing(self._stream) as captured:
            for place, (launch, moving) in enumerate(self._launches):
                launch.start(self._stream, overlaps=place > 0)
                if moving:
                    (last,) = cu.cuStreamGetCaptureInfo(self._stream)[4]
                    parameters = pointer(launch.node_parameters.getPtr())
                    self._patches.append((pointer(int(last)), parameters, launch, moving))
        (graph,) = captured
        self._gpu.own(self, cu.cuGraphDestroy, graph)  # its nodes name the places to patch
        executable = call(cu.cuGraphInstantiate, graph, 0)
        self._graph = pointer(int(self._gpu.own(self, cu.cuGraphExecDestroy, executable)))

    def start(self, stream: int, addresses: Sequence[int] = ()) -> None:
        """Queue the launches, with the movable buffers at these addresses."""
        if self._graph is None:
            if self._is_new:
                self._start_each(stream, addresses)
                return
            self.record()
        graph, patch = self._graph, driver().cuGraphExecKernelNodeSetParams_v2
        if addresses != self._addresses:
            self._addresses = None  # in case that patching is interrupted
            for node, parameters, launch, moving in self._patches:
                for number, word in moving:
                    launch.words[word] = addresses[number]
                if status := patch(graph, node, parameters):
                    raise failure(patch, status)
            self._addresses = addresses
        if status := driver().cuGraphLaunch(graph, pointer(stream)):
            raise failure(cu.cuGraphLaunch, status)

    def _start_each(self, stream: int, addresses: Sequence[int]) -> None:
        for place, (launch, moving) in enumerate(self._launches):
            for number, word in moving:
                launch.words[word] = addresses[number]
            launch.start(stream, overlaps=place > 0)
        self._is_new, self._addresses = False, addresses
