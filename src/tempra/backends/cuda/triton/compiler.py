"""Compile sources in worker processes, one for each core, and turn drafts into launches."""

from __future__ import annotations

import importlib.metadata
from collections.abc import Iterable
from concurrent.futures import as_completed
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace

from tempra.backends.cuda.generation import KernelSource, PendingLaunch
from tempra.backends.cuda.targets import Architecture
from tempra.backends.cuda.triton.adapter import compile_request
from tempra.backends.interface import Progress
from tempra.backends.workers import WorkerError, WorkerPool
from tempra.errors import DeviceError, install
from tempra.host import usable_cores
from tempra.program.records import EntryPoint, Launch, TensorMap

MOST_WORKERS = 32
_IDLE_SECONDS = 20  # A worker takes seconds to start, so it waits this long for another build.
_ENVIRONMENT = {"TRITON_DISABLE_LINE_INFO": "1", "TRITON_INTERPRET": "0"}


@dataclass(frozen=True)
class _Compiled:
    function: EntryPoint
    boxes: list[tuple[list[int], int]]  # for each tensor map, the box and its swizzle


class Compiler(ExitStack):
    def __init__(self, gpu: Architecture, progress: Progress) -> None:
        super().__init__()
        try:
            self.version = importlib.metadata.version("triton")
        except importlib.metadata.PackageNotFoundError:
            raise DeviceError(
                "compiling for a GPU needs the package triton, which is not installed",
                hint=install("cuda") + ', or use device="cpu"',
            ) from None
        self.gpu, self.progress = gpu, progress
        self.binaries: list[bytes] = []
        self.failures: dict[KernelSource, str] = {}
        self._compiled: dict[KernelSource, _Compiled] = {}
        workers = WorkerPool(min(usable_cores(), MOST_WORKERS), _ENVIRONMENT, _IDLE_SECONDS)
        self._workers = self.enter_context(workers)

    def compile(self, drafts: Iterable[PendingLaunch]) -> None:
        sources = dict.fromkeys(draft.source for draft in drafts)
        new = [s for s in sources if s not in self._compiled and s not in self.failures]
        jobs = {source: self._workers.submit(compile_request, asdict(source)) for source in new}
        for done, _ in enumerate(as_completed(jobs.values()), 1):
            self.progress("compiling", done, len(jobs))
        for source, job in jobs.items():
            try:
                self._keep(source, job.result())
            except WorkerError as error:
                self.failures[source] = str(error)

    def launch(self, draft: PendingLaunch) -> Launch:
        compiled = self._compiled[draft.source]
        arguments = list(draft.arguments)
        maps = [(n, x) for n, x in enumerate(arguments) if isinstance(x, TensorMap)]
        for (n, tensor), (box, swizzle) in zip(maps, compiled.boxes, strict=True):
            arguments[n] = replace(tensor, box=(*tensor.box[:-1], box[-1]), swizzle=swizzle)
        return Launch(
            compiled.function, tuple(arguments), draft.blocks, draft.when, tactic=draft.tactic
        )

    def _keep(self, source: KernelSource, reply: dict) -> None:
        if "error" in reply:
            self.failures[source] = reply["error"]
        elif reply["shared_bytes"] > self.gpu.shared_bytes:
            self.failures[source] = f"it needs {reply['shared_bytes']} bytes of shared memory"
        else:
            self.binaries.append(reply.pop("cubin"))
            boxes = reply.pop("boxes")
            function = EntryPoint(
                len(self.binaries) - 1, is_dependent_launch=self.gpu.is_hopper_or_later, **reply
            )
            self._compiled[source] = _Compiled(function, boxes)
