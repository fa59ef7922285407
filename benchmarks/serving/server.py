"""The model that is served, and a server for it on a free port of loopback."""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx.parser
import psutil

import tempra
from benchmarks.measuring import arguments, machine
from benchmarks.measuring.reference import Reference
from benchmarks.models.files import exported
from benchmarks.models.model import Tensors, tokens

OUTPUT = "pooler_output"
PROFILE = {"batch": (1, 16, 64), "sequence": (1, 32, 512)}

# So little work that only the server is measured.
TRIVIAL = """<ir_version: 9, opset_import: ["": 18]>
trivial (int64[batch, sequence] input_ids, int64[batch, sequence] attention_mask)
    => (float[batch, sequence] pooler_output)
{ kept = Mul(input_ids, attention_mask)  pooler_output = Cast<to = 1>(kept) }"""


def add_server_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_folder(parser)
    arguments.add_device(parser)
    arguments.add_build_options(parser)
    parser.add_argument("--model", choices=["minilm", "trivial"], default="minilm")
    count = {"type": arguments.positive, "metavar": "N"}
    text = "front ends (default: for a GPU, one for every two cores; otherwise 1)"
    parser.add_argument("--workers", **count, help=text)
    text = "processes that send requests (default: one for every four cores)"
    parser.add_argument("--senders", **count, default=max(machine.cores() // 4, 1), help=text)


def workers_of(args: argparse.Namespace) -> int:
    return args.workers or (max(machine.cores() // 2, 1) if args.device == "cuda" else 1)


@dataclass
class ServedModel:
    engine: tempra.Engine
    saved: Path
    reference: Reference

    def sentences(self, random: np.random.Generator, *shape: int) -> tuple[Tensors, np.ndarray]:
        """Feeds, and what ONNX Runtime makes of them."""
        ids = tokens(random, list(shape))
        feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
        return feeds, self.reference.run(feeds)[OUTPUT]


@contextmanager
def served_model(args: argparse.Namespace) -> Iterator[ServedModel]:
    with tempfile.TemporaryDirectory() as folder:
        if args.model == "trivial":
            onnx.save(onnx.parser.parse_model(TRIVIAL), path := Path(folder, "trivial.onnx"))
        else:
            path = exported(args.folder, args.model)
        options = {"precision": "fp32" if args.device == "cpu" else "fp16"}
        options |= arguments.build_options(args)
        engine = tempra.build(path, device=args.device, profiles=[PROFILE], **options)
        engine.save(saved := Path(folder, "model.engine"))
        yield ServedModel(engine, saved, Reference(path, machine.cores()))


@contextmanager
def running_server(engine: Path, *options: str) -> Iterator[tuple[int, psutil.Process]]:
    """The port and the process."""
    command = [sys.executable, "-m", "tempra", "serve", engine, "--port=0", "--json", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            url = json.loads(process.stdout.readline())["url"]
            yield int(url.rpartition(":")[2]), psutil.Process(process.pid)
        finally:
            process.terminate()
