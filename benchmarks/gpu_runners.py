"""Tempra and `torch.compile` as CUDA graphs to replay. Each lives in a process of its own."""

import fcntl
import os
from abc import ABC, abstractmethod
from pathlib import Path

from benchmarks import machine
from benchmarks.cases import Case
from benchmarks.reference import Reference, worst_error
from benchmarks.zoo import MODELS, VisionModel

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

    def __init__(self, case: Case, mode: str | None) -> None:
        # Every case compiles at once, and together they fill the cores. Autotuning goes on longer.
        os.environ.update(TORCHINDUCTOR_COMPILE_THREADS="6" if mode else "1", OMP_NUM_THREADS="1")
        import torch
        import torch._inductor.config

        from benchmarks.networks import network

        super().__init__()
        torch.backends.cudnn.benchmark = True
        torch._inductor.config.freezing = True
        torch.set_grad_enabled(False)
        torch.set_num_threads(1)

        model = MODELS[case.model]
        module = network(model).cuda().half().to(memory_format=torch.channels_last)
        self._module = torch.compile(module, mode=mode, dynamic=False, fullgraph=True)
        self._inputs = [torch.from_numpy(array).cuda() for array in case.feeds().values()]
        if isinstance(model, VisionModel):
            self._inputs = [self._inputs[0].half().contiguous(memory_format=torch.channels_last)]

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


class TempraRunner(GpuRunner):
    """An engine with the ONNX file's own input and output types, on tensors that torch holds."""

    def __init__(self, case: Case) -> None:
        import torch

        super().__init__()
        self._case, feeds = case, case.feeds()
        self._expected = Reference(case.path, machine.cores()).run(feeds)
        self._inputs = {name: torch.from_numpy(array).cuda() for name, array in feeds.items()}
        self._outputs = {
            name: torch.from_numpy(array).cuda().fill_(float("nan"))
            for name, array in self._expected.items()
        }
        torch.cuda.synchronize()

    def build(self, lock_path: str) -> None:
        """Builds compile side by side, but hold a lock whenever they time kernels or load them."""
        with Path(lock_path).open() as lock:

            def take_turns(phase: str, done: int, total: int) -> None:
                is_last = done == total
                uses_gpu = {"compiling": is_last, "timing": True, "timing the network": not is_last}
                fcntl.flock(lock, fcntl.LOCK_EX if uses_gpu.get(phase) else fcntl.LOCK_UN)

            engine, _ = self._case.build(progress=take_turns)
            self._context = engine.context()
            self.replay()
            self._context.synchronize()

    def replay(self) -> None:
        self._context.enqueue(self._inputs, self._outputs, stream=self.stream.cuda_stream)

    def error(self) -> float:
        """How far the last replay's outputs are from ONNX Runtime's."""
        self._context.synchronize()
        actual = {name: tensor.cpu().numpy() for name, tensor in self._outputs.items()}
        return worst_error(actual, self._expected)
