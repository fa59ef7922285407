"""On a GPU. All runners compile at once, each in a process of its own, and each is timed alone."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

import tempra
from benchmarks.generation.llamas import HEAD, LLAMAS, Llama
from benchmarks.generation.tokens import Timed, agreement, kernel_table, shortfalls, timed
from benchmarks.gpu.turns import GpuTurns
from benchmarks.measuring import arguments, machine
from benchmarks.measuring.workers import Worker, WorkerError
from benchmarks.reporting.console import note, print_table

MODELS, PRECISIONS = [*LLAMAS], ["fp16", "int4"]
CONTEXT, NEW_TOKENS = 512, 64
PEER, REFERENCE = "compiled PyTorch", "reference"
# Rounding random weights to 4 bits changes many choices, while a wrong kernel falls short by 4.
NEAR_TIE, MEAN_IN_4_BITS = 0.05, 1.5
METHOD = (
    f"Batch 1, greedy. Tempra's figure is wall time through tempra.generate, over {NEW_TOKENS} "
    f"tokens around a context of {CONTEXT}. The peer's is device time for one CUDA graph replay. "
    "Each is the median round. The shortfall is how far a token's logit lies below the best one, "
    "in standard deviations of the logits of PyTorch in FP32 with no cache. In FP16 the worst may "
    f"be {NEAR_TIE}, and in 4 bits the mean may be {MEAN_IN_4_BITS}."
)


def prompt_for(llama: Llama) -> list[int]:
    return (
        np.random.default_rng(0).integers(0, llama.vocab_size, CONTEXT - NEW_TOKENS // 2).tolist()
    )


class TempraLlama:
    def __init__(self, llama: Llama, path: Path, options: dict[str, Any]) -> None:
        self._llama, self._path, self._options = llama, llama.exported(path), options

    def build(self, lock_path: str) -> None:
        with GpuTurns(lock_path) as turns:
            self._engine = tempra.build(self._path, progress=turns.progress, **self._options)
        with GpuTurns(lock_path) as turns:
            turns.take()
            self.generate()

    def generate(self) -> Timed:
        prompt = prompt_for(self._llama)
        return timed(tempra.generate, self._engine, prompt, max_new_tokens=NEW_TOKENS)

    def kernels(self) -> str:
        past = np.zeros((1, self._llama.num_key_value_heads, CONTEXT - 1, HEAD), np.float16)
        feeds = {
            "input_ids": np.array([[5]]),
            "attention_mask": np.ones((1, CONTEXT), np.int64),
            "position_ids": np.array([[CONTEXT - 1]]),
            **dict.fromkeys(self._llama.cache_names("past_key_values"), past),
        }
        return kernel_table(self._engine, feeds)


class EagerLlama:
    """The reference: the module that was exported, in FP32 and with no cache."""

    def __init__(self, llama: Llama, device: str) -> None:
        self._prompt, self._module = prompt_for(llama), llama.module().to(device).float()

    def build(self, lock_path: str) -> None:
        """There is nothing to compile."""

    def shortfalls(self, tokens: list[int]) -> np.ndarray:
        import torch

        text = torch.tensor([self._prompt + tokens[:-1]], device=self._module.device)
        logits = self._module(text, use_cache=False, logits_to_keep=len(tokens)).logits
        return shortfalls(logits[0].cpu().numpy(), tokens)


class Runners:
    """The processes of one model, by the name of the runner. One that fails is left out."""

    def __init__(self, name: str, args: argparse.Namespace, stack: ExitStack) -> None:
        from benchmarks.generation.compiled_llama import CompiledLlama

        self.name, self.has_failed, self._args = name, False, args
        llama, path = LLAMAS[name], args.folder / "generation" / f"{name}.onnx"
        sizes = {"batch": (1, 1, 1), "new": (1, 1, CONTEXT)}
        sizes |= {"past": (0, CONTEXT - 1, 2 * CONTEXT), "total": (1, CONTEXT, 2 * CONTEXT)}
        options = {"device": args.device, "profiles": None if args.any_shape else [sizes]}
        options |= arguments.build_options(args)
        recipes: dict[str, tuple[Any, ...]] = {
            x: (TempraLlama, llama, path, options | {"precision": x}) for x in args.precisions
        }
        recipes[REFERENCE] = EagerLlama, llama, args.device
        if not args.no_peers:
            recipes[PEER] = CompiledLlama, llama, CONTEXT
        self.workers = {name: stack.enter_context(Worker(*x)) for name, x in recipes.items()}

    def prepare(self, runner: str, lock_path: str, deadline: float) -> None:
        worker = self.workers[runner]
        try:
            worker.wait(max(0, deadline - time.monotonic()))
            worker.call("build", lock_path, seconds=max(0, deadline - time.monotonic()))
            note(f"{self.name}: {runner} is ready")
        except WorkerError as error:
            self._fail(runner, error)

    def ask(self, runner: str, *call: object) -> Any:
        """A runner's answer, or None once it has failed."""
        try:
            worker = self.workers.get(runner)
            return worker and worker.call(*call, seconds=self._args.timeout)
        except WorkerError as error:
            return self._fail(runner, error)

    def rows(self) -> Iterator[list[str]]:
        theirs = self.ask(PEER, "tokens", prompt_for(LLAMAS[self.name]))
        calls = dict.fromkeys(self._args.precisions, "generate") | {PEER: "time_round"}
        rounds = [{x: self.ask(x, calls[x]) for x in calls} for _ in range(self._args.rounds)]
        peer = PEER in self.workers and statistics.median(x[PEER] for x in rounds)
        if peer:
            yield [self.name, PEER, f"{peer:.3f}", "", "", "", "", self._verdict(PEER, theirs)]
        each: dict[str, float] = {}
        for name in filter(self.workers.__contains__, self._args.precisions):
            runs = [x[name] for x in rounds]
            each[name], tokens = statistics.median(x.each for x in runs), runs[-1].tokens
            yield [
                self.name,
                f"Tempra, {name}",
                f"{each[name]:.3f}",
                f"{peer / each[name]:.2f}" if peer else "",
                f"{each['fp16'] / each[name]:.2f}" if "fp16" in each else "",
                f"{statistics.median(x.first for x in runs):.1f}",
                agreement(tokens, theirs) if theirs else "",
                self._verdict(name, tokens),
            ]

    def _verdict(self, runner: str, tokens: list[int]) -> str:
        if (gaps := self.ask(REFERENCE, "shortfalls", tokens)) is None:
            return "not checked"
        is_right = gaps.mean() <= MEAN_IN_4_BITS if runner == "int4" else gaps.max() <= NEAR_TIE
        self.has_failed |= not is_right
        return f"{gaps.mean():.3f}, {gaps.max():.3f}" + ("" if is_right else ": WRONG")

    def _fail(self, runner: str, error: WorkerError) -> None:
        self.has_failed = True
        del self.workers[runner]
        note(f"{self.name}: {runner} failed: {error}")


def run(args: argparse.Namespace) -> int:
    with ExitStack() as stack, tempfile.TemporaryDirectory() as folder:
        deadline = time.monotonic() + args.timeout
        models = [Runners(name, args, stack) for name in args.models]
        jobs = [(model, runner) for model in models for runner in model.workers]
        with ThreadPoolExecutor(len(jobs)) as pool:
            list(pool.map(lambda job: job[0].prepare(job[1], f"{folder}/lock", deadline), jobs))
        headings = [
            "Model",
            "Runner",
            "ms a token",
            "Over the peer",
            "Over FP16",
            "First token, ms",
        ]
        headings += ["As the peer's", "Shortfall: mean, worst"]
        rows = [row for model in models for row in model.rows()]
        print_table(headings, rows, machine.describe(args.device), METHOD)
        for model in models if args.profile else ():
            for precision in args.precisions:
                if table := model.ask(precision, "kernels"):
                    print(
                        f"\n{model.name}, {precision}, a kernel at a time:\n\n{table}", flush=True
                    )
    return int(any(model.has_failed for model in models))
