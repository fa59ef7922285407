"""How close 4-bit weights keep a language model to FP32, beside onnxruntime-genai's quantizer.

SmolLM2-135M-Instruct predicts each token of an English text. The divergence is Kullback and
Leibler's, in nats, from ONNX Runtime's FP32 prediction. Needs onnxruntime-genai and transformers.
"""

import argparse

import numpy as np

from benchmarks.measuring.arguments import add_device, add_folder
from benchmarks.models import smollm2
from benchmarks.precision.accuracy import Run, with_onnx_runtime, with_tempra

TOKENS = 512
LAYERS, KEY_HEADS, HEAD_SIZE = 30, 3, 64


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_device(parser)
    add_folder(parser)


def run(args: argparse.Namespace) -> None:
    floats, theirs = (smollm2.exported(args.folder, x) / "model.onnx" for x in ("fp32", "int4"))
    ids = np.array([smollm2.english(floats.parent)[:TOKENS]])
    caches = (f"past_key_values.{n}.{kind}" for n in range(LAYERS) for kind in ("key", "value"))
    feeds = dict.fromkeys(caches, np.zeros((1, KEY_HEADS, 0, HEAD_SIZE), np.float32))
    feeds |= {"input_ids": ids, "attention_mask": np.ones_like(ids)}

    def log_probabilities(model: Run) -> np.ndarray:
        logits = model(feeds)[0, :-1]
        logits -= logits.max(1, keepdims=True)
        return logits - np.log(np.exp(logits).sum(1, keepdims=True))

    def row(name: str, found: np.ndarray) -> None:
        perplexity = np.exp(-np.take_along_axis(found, ids[0, 1:, None], 1).mean())
        divergence = (np.exp(expected) * (expected - found)).sum(1).mean()
        same = np.mean(found.argmax(1) == expected.argmax(1))
        print(f"| {name} | {perplexity:.2f} | {divergence:.3f} | {same:.1%} |", flush=True)

    print(f"| SmolLM2-135M, {TOKENS} tokens | Perplexity | Divergence | Same top choice |")
    print("| --- | --- | --- | --- |")
    row("FP32", expected := log_probabilities(with_onnx_runtime(floats, optimized=True)))
    builds = {
        "Tempra's `int4`": (floats, {"precision": "int4"}),
        "The same, with the output layer in `fp16`": (
            floats,
            {"precision": "int4", "precision_overrides": {"*lm_head*": "fp16"}},
        ),
        "onnxruntime-genai's file, under Tempra": (theirs, {}),
    }
    for name, (path, options) in builds.items():
        row(name, log_probabilities(with_tempra(path, device=args.device, **options)))
    row(
        "The same, under ONNX Runtime", log_probabilities(with_onnx_runtime(theirs, optimized=True))
    )
