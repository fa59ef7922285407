"""Tempra and PyTorch, ready to be timed on a GPU. Each lives in a process of its own."""

import os
from abc import ABC, abstractmethod
from functools import partial
from pathlib import Path
from typing import Any

import tempra
from benchmarks.gpu.cost_model import TimingRecorder
from benchmarks.gpu.turns import GpuTurns
from benchmarks.measuring import machine, rounds
from benchmarks.measuring.cases import Case
from benchmarks.measuring.reference import Reference
from benchmarks.models.model import Tensors

WARM_UP_REPLAYS = 3
TIMED_REPLAYS = 20
HEAD_START_CYCLES = 10_000_000  # About 5 ms.


class GpuRunner(ABC):
    def __init__(self) -> None:
        import torch

        self.stream = torch.cuda.Stream()

    @abstractmethod
    def replay(self) -> None:
        """Queue one inference on `self.stream`, without waiting for it."""

    def time_round(self) -> float:
        """Milliseconds of device time for each replay."""
        import torch

        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        with torch.cuda.stream(self.stream):
            # Hold the device while the host fills the queue, so no replay waits to be launched.
            torch.cuda._sleep(HEAD_START_CYCLES)
            for _ in range(WARM_UP_REPLAYS):
                self.replay()
            start.record()
            for _ in range(TIMED_REPLAYS):
                self.replay()
            end.record()
        end.synchronize()
        return start.elapsed_time(end) / TIMED_REPLAYS


class TorchRunner(GpuRunner):
    """PyTorch's fastest form: FP16 and channels-last from the input on, frozen, fixed shapes."""

    def __init__(self, case: Case, mode: str | None = None) -> None:
        # Every case compiles at once, and together they fill the cores. Autotuning goes on longer.
        os.environ.update(TORCHINDUCTOR_COMPILE_THREADS="6" if mode else "1", OMP_NUM_THREADS="1")
        import torch

        from benchmarks.models.networks import network

        super().__init__()
        torch.backends.cudnn.benchmark = True
        torch.set_grad_enabled(False)
        torch.set_num_threads(1)

        inputs = on_gpu(case.feeds()).values()
        layouts = {4: torch.channels_last, 5: torch.channels_last_3d}
        layout = layouts.get(max(x.ndim for x in inputs), torch.channels_last)
        self._mode, self._module = mode, network(case.model).cuda().to(memory_format=layout)
        self._inputs = [x.to(memory_format=layout) if x.ndim in layouts else x for x in inputs]

    def build(self, lock_path: str) -> None:
        """The first run after the compilation tunes kernels, so it holds the lock."""
        import torch
        import torch._dynamo
        import torch._inductor.config

        torch._inductor.config.freezing = True
        self._module = torch.compile(self._module.half(), mode=self._mode, dynamic=False)
        self._inputs = [x.half() if x.is_floating_point() else x for x in self._inputs]
        with GpuTurns(lock_path) as turns:
            torch._dynamo.on_compile_end(lambda *_: turns.take())
            torch.cuda.synchronize()
            with torch.cuda.stream(self.stream):
                for _ in range(3):
                    self._module(*self._inputs)
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph, stream=self.stream):
                self._outputs = self._module(*self._inputs)
            torch.cuda.synchronize()

    def replay(self) -> None:
        self._graph.replay()

    def outputs(self) -> list[Any]:
        import torch

        torch.cuda.synchronize()
        return [x.float().cpu().numpy() for x in torch.utils._pytree.tree_leaves(self._outputs)]


class EagerRunner(TorchRunner):
    """For a model that goes back to the host in the middle of a run."""

    def build(self, lock_path: str) -> None:
        with GpuTurns(lock_path) as turns:
            turns.take()
            self.replay()

    def replay(self) -> None:
        import torch

        with torch.autocast("cuda", torch.float16):
            self._module(*self._inputs)
        torch.cuda.synchronize()

    def time_round(self) -> float:
        return rounds.time_round(lambda _: self.replay(), {})


class TempraRunner(GpuRunner):
    """An engine with the ONNX file's own input and output types, on tensors that torch holds."""

    def __init__(self, case: Case, timings: Path | None = None) -> None:
        import torch

        self._case, self._recorder = case, timings and TimingRecorder(timings)
        feeds, self._expected = self.feeds_and_expected()
        super().__init__()
        self._inputs, self._outputs = on_gpu(feeds), on_gpu(self._expected)
        for tensor in self._outputs.values():
            tensor.fill_(torch.nan if tensor.is_floating_point() else 0)
        torch.cuda.synchronize()

    def feeds_and_expected(self) -> tuple[Tensors, Tensors]:
        feeds = self._case.feeds()
        return feeds, Reference(self._case.path, machine.cores()).run(feeds)

    def build(self, lock_path: str) -> float:
        """Builds compile side by side, but hold a lock whenever they time kernels or load them.

        Returns the build's seconds on this shared machine, without its waits for the lock.
        """
        with GpuTurns(lock_path) as turns:
            self._engine, seconds = self._case.build(progress=turns.progress)
            self._context = self._engine.context()
            self.replay()
            self._context.synchronize()
        return seconds - turns.seconds_waited

    def replay(self) -> None:
        if self._case.model.capturable:
            self._context.enqueue(self._inputs, self._outputs, stream=self.stream.cuda_stream)
        else:
            allocators = dict.fromkeys(self._outputs, partial(tempra.Tensor, device="cuda"))
            self._outputs = self._context.run(self._inputs, allocators)

    def time_round(self) -> float:
        if self._case.model.capturable:
            return super().time_round()
        return rounds.time_round(lambda _: self.replay(), {})

    def error(self) -> float:
        """How far the last replay's outputs are from ONNX Runtime's."""
        import torch

        self._context.synchronize()
        actual = {name: torch.from_dlpack(x).cpu().numpy() for name, x in self._outputs.items()}
        return self._case.error(actual, self._expected)

    def error_of(self, outputs: list[Any]) -> float:
        """How far a peer's outputs are from ONNX Runtime's."""
        pairs = zip(self._expected.items(), outputs, strict=True)
        actual = {name: x.astype(wanted.dtype) for (name, wanted), x in pairs}
        return self._case.error(actual, self._expected)

    def kernel_profile(self) -> list[dict[str, Any]]:
        return self._case.kernel_profile(self._engine)


def on_gpu(arrays: Tensors) -> dict[str, Any]:
    import torch

    return {name: torch.from_numpy(array).cuda() for name, array in arrays.items()}
