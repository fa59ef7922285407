"""A script in TensorRT's usual style, beside the same work through Tempra's own API. Needs a GPU.

Each builds the model in FP16 and queues runs on a PyTorch stream, in turns. It stops
with an error if an output differs from ONNX Runtime's.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

import tempra
from benchmarks.measuring import machine
from benchmarks.measuring.arguments import add_folder
from benchmarks.measuring.reference import Reference, check_close
from benchmarks.models.files import exported
from benchmarks.models.zoo import ZOO
from benchmarks.reporting.console import print_table
from tempra.compat import tensorrt as trt

MODEL = "resnet50"
BATCHES = (1, 8)
SHAPES = [(batch, 3, 224, 224) for batch in (1, 8, 8)]
ROUNDS, RUNS = 21, 50

Enqueue = Callable[[torch.Tensor, torch.Tensor, int], None]


def as_tensorrt(path: Path, level: int, timings: Path) -> Enqueue:
    logger = trt.Logger(trt.Logger.WARNING)
    builder = trt.Builder(logger)
    network, config = builder.create_network(0), builder.create_builder_config()
    if not trt.OnnxParser(network, logger).parse_from_file(str(path)):
        raise SystemExit("the model was not parsed")
    profile = builder.create_optimization_profile()
    profile.set_shape("image", *SHAPES)
    config.add_optimization_profile(profile)
    config.set_flag(trt.BuilderFlag.FP16)
    config.builder_optimization_level = level
    config.set_timing_cache(config.create_timing_cache(timings.read_bytes()), False)
    plan = builder.build_serialized_network(network, config)
    context = trt.Runtime(logger).deserialize_cuda_engine(plan).create_execution_context()

    def enqueue(image: torch.Tensor, logits: torch.Tensor, stream: int) -> None:
        context.set_input_shape("image", image.shape)
        context.set_tensor_address("image", image.data_ptr())
        context.set_tensor_address("logits", logits.data_ptr())
        if not context.execute_async_v3(stream):
            raise SystemExit("the run failed")

    return enqueue


def as_tempra(path: Path, level: int, timings: Path) -> Enqueue:
    options = {"optimization_level": level, "timing_cache": timings, "precision": "fp16"}
    context = tempra.build(path, device="cuda", profiles=[{"image": SHAPES}], **options).context()
    return lambda x, y, stream: context.enqueue({"image": x}, {"logits": y}, stream=stream)


def rows(sides: list[Enqueue], reference: Reference, batch: int) -> list[list[str]]:
    feeds, stream = ZOO[MODEL].feeds({"batch": batch}), torch.cuda.Stream()
    image, logits = torch.from_numpy(feeds["image"]).cuda(), torch.empty(batch, 1000).cuda()

    def microseconds(enqueue: Enqueue, waits: bool) -> float:
        began = time.perf_counter()
        for _ in range(RUNS):
            enqueue(image, logits, stream.cuda_stream)
            if waits:
                stream.synchronize()
        stream.synchronize()
        return (time.perf_counter() - began) / RUNS * 1e6

    for enqueue in sides:
        logits.zero_()
        torch.cuda.synchronize()
        microseconds(enqueue, waits=False)
        check_close({"logits": logits.cpu().numpy()}, reference.run(feeds), "fp16")
    found = []
    for waits, label in ((True, "waiting for each"), (False, "back to back")):
        turns = [[microseconds(side, waits) for side in sides] for _ in range(ROUNDS)]
        own, facade = map(statistics.median, zip(*turns, strict=True))
        found.append([f"{batch}, {label}", f"{own:.1f}", f"{facade:.1f}", f"{facade / own:.3f}"])
    return found


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_folder(parser)
    parser.add_argument("--optimization-level", type=int, default=3, metavar="N")


def run(args: argparse.Namespace) -> None:
    path = exported(args.folder, MODEL)
    with tempfile.TemporaryDirectory() as scratch:  # one cache, so that both choose alike
        timings = Path(scratch, "timings")
        sides = [make(path, args.optimization_level, timings) for make in (as_tempra, as_tensorrt)]
    reference = Reference(path, machine.cores())
    body = [row for batch in BATCHES for row in rows(sides, reference, batch)]
    print_table(
        ["Batch", "Tempra's API, µs", "TensorRT's API, µs", "Ratio"], body, machine.describe("cuda")
    )
