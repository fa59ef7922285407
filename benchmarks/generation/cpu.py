"""On the CPU: published models as their exporters write them. The runners take turns."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.generation import cpu_runners as runners
from benchmarks.generation.tokens import Timed, agreement
from benchmarks.measuring import arguments, machine
from benchmarks.measuring.cases import TEMPRA
from benchmarks.measuring.workers import Worker, in_own_process
from benchmarks.models import smollm2
from benchmarks.models.model import Tensors
from benchmarks.reporting.console import note, print_table

CONTEXTS, NEW_TOKENS = [32, 512, 2000], 32
ORT, GENAI = "ONNX Runtime", "onnxruntime-genai"
ENGLISH = (
    "The committee met on Tuesday to discuss the new budget, and agreed that the city should spend "
    "more on schools, libraries and public transport over the next five years."
)
# With 8-bit activations, two right implementations differ by far more than in FP32.
NEAR_TIE, NEAR_TIE_IN_4_BITS = 0.001, 0.25
SPIN_SECONDS = 0.2  # for which a runner's threads may spin after its turn
METHOD = (
    f"Batch 1, greedy, {NEW_TOKENS} tokens. Milliseconds of wall time, in the median round; the "
    "first token includes the prompt and any encoder. The ratio is the faster peer's time over "
    "Tempra's. The shortfall is how far a token's logit lies below the best one, in standard "
    f"deviations of ONNX Runtime's logits with no cache. It may be {NEAR_TIE} in FP32, and "
    f"{NEAR_TIE_IN_4_BITS} in 4 bits."
)


class Prompted(NamedTuple):
    label: str
    prompt: list[int]
    source: Tensors  # what the encoder takes


def _smollm2(folder: Path, contexts: list[int]) -> tuple[Path, list[Prompted]]:
    ids = smollm2.english(path := smollm2.exported(folder, "int4"))
    return path, [Prompted(f"{n:,} tokens", np.resize(ids, n).tolist(), {}) for n in contexts]


def _whisper(folder: Path, contexts: list[int]) -> tuple[Path, list[Prompted]]:
    from transformers import AutoProcessor

    from benchmarks.clients.programs import prepare_whisper

    prepare_whisper(folder / "clients")
    processor = AutoProcessor.from_pretrained(path := folder / "clients/whisper")
    speech = np.load(folder / "clients/speech.npy")
    features = processor(speech, sampling_rate=16000, return_tensors="np").input_features
    processor.tokenizer.set_prefix_tokens(language="en", task="transcribe")
    prompt = processor.tokenizer.prefix_tokens
    return path, [Prompted("30 s of audio", prompt, {"input_features": features})]


def _t5(folder: Path, contexts: list[int]) -> tuple[Path, list[Prompted]]:
    from transformers import AutoTokenizer

    if not ((path := folder / "generation/t5-small") / runners.MERGED).exists():
        from optimum.exporters.onnx import main_export

        task = "text2text-generation-with-past"
        main_export("google-t5/t5-small", path, task, do_validation=False)
    tokenizer = AutoTokenizer.from_pretrained(path)
    source = tokenizer(f"translate English to German: {ENGLISH}", return_tensors="np")
    return path, [Prompted("a sentence", [tokenizer.pad_token_id], dict(source))]


MODELS: dict[str, Callable[[Path, list[int]], tuple[Path, list[Prompted]]]] = {
    "smollm2-int4": _smollm2,
    "whisper-tiny": _whisper,
    "t5-small": _t5,
}


def _rows(name: str, args: argparse.Namespace, notes: list[str]) -> Iterator[list[str]]:
    path, requests = in_own_process(MODELS[name], args.folder, args.contexts)
    threads, has_encoder = args.threads or machine.cores(), bool(requests[0].source)
    options = arguments.build_options(args)
    if not args.any_shape:
        length = "decoder_sequence_length" if has_encoder else "sequence_length"
        options["profiles"] = [{"batch_size": (1, 1, None), length: (1, 1, None)}]
    recipes: dict[str, tuple[Any, ...]] = {
        TEMPRA: (runners.TempraSource, path, threads, options),
        ORT: (runners.OrtEncoderDecoder if has_encoder else runners.OrtDecoder, path, threads),
    }
    if not has_encoder and not args.no_peers:
        recipes[GENAI] = runners.GenAiDecoder, path, threads
    with ExitStack() as stack:
        workers = {name: stack.enter_context(Worker(*x)) for name, x in recipes.items()}
        for worker in workers.values():
            worker.wait(args.timeout)
        timed = {TEMPRA: workers[TEMPRA]} if args.no_peers else workers
        for label, prompt, source in requests:
            runs = _interleaved(timed, prompt, source, args.rounds)
            tokens = runs[TEMPRA][-1].tokens
            worst = workers[ORT].call("shortfalls", prompt, tokens, source).max()
            is_right = worst <= (NEAR_TIE if has_encoder else NEAR_TIE_IN_4_BITS)
            same = agreement(tokens, runs[ORT][-1].tokens) if ORT in runs else ""
            checks = [same, f"{worst:.3f}" + ("" if is_right else ": WRONG")]
            measures = {"first": "first token", "each": "each later token", "total": "all"}
            for field, measure in [*measures.items()][: 3 if has_encoder else 2]:
                yield [f"{name}, {label}", measure, *_figures(runs, field), *checks]
                checks = ["", ""]
            if args.profile:
                table = workers[TEMPRA].call("kernels", prompt, source)
                notes.append(f"{name}, {label}, a kernel at a time:\n\n{table}")
        if not has_encoder:
            notes.append(_memory(name, path, workers[TEMPRA], threads))


def _interleaved(
    workers: dict[str, Worker], prompt: list[int], source: Tensors, rounds: int
) -> dict[str, list[Timed]]:
    runs: dict[str, list[Timed]] = {name: [] for name in workers}
    for worker in workers.values():
        worker.call("generate", prompt[:8], 4, source)
    for _ in range(rounds):
        for name, worker in workers.items():
            time.sleep(SPIN_SECONDS)
            runs[name].append(worker.call("generate", prompt, NEW_TOKENS, source))
    return runs


def _figures(runs: dict[str, list[Timed]], field: str) -> list[str]:
    times = {name: statistics.median(getattr(x, field) for x in own) for name, own in runs.items()}
    cells = [f"{times[name]:.2f}" if name in times else "" for name in (TEMPRA, ORT, GENAI)]
    own = times.pop(TEMPRA)
    return [*cells, f"{min(times.values()) / own:.2f}" if times else ""]


def _memory(name: str, path: Path, worker: Worker, threads: int) -> str:
    with tempfile.TemporaryDirectory() as folder:
        weights = worker.call("save", saved := Path(folder, "engine"))
        growth = in_own_process(runners.resident_growth, saved, threads)
    size = sum(file.stat().st_size for file in path.glob("model.onnx*"))
    return (
        f"In memory, the weights of {name} take {weights / size:.2f} times the ONNX file's size. "
        f"Loading and running add {growth / 1e6:.0f} MB to a process, or {growth / size:.2f} times."
    )


def run(args: argparse.Namespace) -> int:
    rows, notes = [], list[str]()
    for name in args.models:
        for row in _rows(name, args, notes):
            rows.append(row)
            note(" ".join(row))
    headings = ["Model", "Time of", TEMPRA, ORT, GENAI, "Ratio", "As the peer's", "Shortfall"]
    facts = machine.describe("cpu") | {"threads": str(args.threads or machine.cores())}
    print_table(headings, rows, facts, "\n\n".join([METHOD, *notes]))
    return int(any(row[-1].endswith("WRONG") for row in rows))
