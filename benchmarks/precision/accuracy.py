"""How close INT8 is to FP32 on real data, beside ONNX Runtime's quantizer on the same data.

ONNX Runtime's Q/DQ files are run with its optimizations off, so that the figure is its quantizer's
and is not spoilt by kernels that saturate.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import numpy as np

import tempra
from benchmarks.measuring import machine
from benchmarks.measuring.arguments import add_device, add_folder
from benchmarks.measuring.reference import Reference
from benchmarks.models.model import Tensors
from benchmarks.precision import subjects
from benchmarks.precision.subjects import Subject

Run = Callable[[Tensors], np.ndarray]
METHODS = ("percentile", "entropy", "minmax")


def with_onnx_runtime(path: Path, *, optimized: bool) -> Run:
    reference = Reference(path, machine.cores(), optimized=optimized)
    return lambda feeds: next(iter(reference.run(feeds).values()))


def with_tempra(path: Path, **options: object) -> Run:
    engine = tempra.build(path, optimization_level=0, **options)
    return lambda feeds: next(iter(engine.run(feeds).values()))


def vectors(run: Run, subject: Subject) -> np.ndarray:
    """One for each sample: its logits, or the sum of its tokens' vectors."""

    def of(feeds: Tensors) -> np.ndarray:
        mask = feeds.get("attention_mask")
        return run(feeds) if mask is None else (run(feeds) * mask[..., np.newaxis]).sum(1)

    return np.concatenate([of(feeds) for feeds in subject.judging]).astype(np.float64)


def report(subject: Subject, labels: np.ndarray | None, args: argparse.Namespace) -> None:
    expected = vectors(with_onnx_runtime(subject.path, optimized=True), subject)
    right = expected.argmax(1) if labels is None else labels
    heading = "Same top choice" if labels is None else "Accuracy"
    print(f"\n| {subject.name}, {len(expected)} samples | Error | Mean cosine | {heading} |")
    print("| --- | --- | --- | --- |")

    def row(name: str, found: np.ndarray) -> None:
        error = np.linalg.norm(found - expected) / np.linalg.norm(expected)
        lengths = np.linalg.norm(found, axis=1) * np.linalg.norm(expected, axis=1)
        cosine = np.mean((found * expected).sum(1) / lengths)
        choice = "" if subject.name == "minilm" else f"{np.mean(found.argmax(1) == right):.1%}"
        print(f"| {name} | {error:.4f} | {cosine:.5f} | {choice} |", flush=True)

    row("FP32", expected)
    where = {"device": args.device, "target": args.target}
    for method in args.methods:
        options = {"calibration": subject.calibration, "calibration_method": method}
        run = with_tempra(subject.path, precision=args.precision, **options, **where)
        row(f"Tempra, {method}", vectors(run, subject))
    for products_only in (False, True):
        path = subjects.quantized_by_onnx_runtime(subject, args.folder, products_only=products_only)
        name = f"ONNX Runtime's quantizer, {'products only' if products_only else 'all operators'}"
        row(name, vectors(with_onnx_runtime(path, optimized=False), subject))
    if subject.name == "minilm":
        path = subjects.from_hub("onnx/model_quantized.onnx")
        row("Published file, under Tempra", vectors(with_tempra(path, **where), subject))
        row(
            "The same, under ONNX Runtime",
            vectors(with_onnx_runtime(path, optimized=True), subject),
        )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", nargs="*", default=["digits", "resnet50", "minilm"])
    add_device(parser)
    parser.add_argument("--target")
    parser.add_argument("--precision", choices=["int8", "fp8"], default="int8")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    add_folder(parser)


def run(args: argparse.Namespace) -> None:
    makers = {
        "digits": subjects.digits,
        "resnet50": lambda: (subjects.resnet50(args.folder), None),
        "minilm": lambda: (subjects.minilm(), None),
    }
    if unknown := set(args.models) - makers.keys():
        raise SystemExit(f"{sorted(unknown)} are not among {list(makers)}")
    for name in args.models:
        report(*makers[name](), args)
