"""An activation after a product, as the built-in operator and as each kind of plugin.

Stops with an error if a result is wrong, or a fused plugin is not fused.
"""

import argparse
import math
import statistics
import time
from collections.abc import Iterator

import numpy as np
import onnx
import onnx.parser

import tempra
from benchmarks.features.deployment import BoundContext
from benchmarks.measuring import machine
from benchmarks.measuring.arguments import add_device
from benchmarks.measuring.reference import check_close
from benchmarks.reporting.console import print_table
from tempra import plugins
from tempra.plugins import ops

SIZES = {"cpu": (128, 768, 3072), "cuda": (8192, 768, 3072)}  # rows, depth and columns
PRECISIONS = {"cpu": "fp32", "cuda": "fp16"}
ROUNDS, RUNS = 41, {"cpu": 3, "cuda": 20}
METHOD = (
    f"Times are medians of {ROUNDS} rounds in which the engines take turns. A round is several "
    "runs on device tensors, which a GPU queues without waiting in between."
)

REFERENCES = {
    "Gelu": lambda x: 0.5 * x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))),
    "Mish": lambda x: x * np.tanh(np.log1p(np.exp(x))),
    "Softsign": lambda x: x / (1 + np.abs(x)),
}


@plugins.fused("FusedGelu")
def gelu(x: ops.Tensor) -> ops.Tensor:
    return 0.5 * x * (1 + ops.erf(x * math.sqrt(0.5)))


@plugins.fused("FusedMish")
def mish(x: ops.Tensor) -> ops.Tensor:
    return x * ops.tanh(ops.softplus(x))


@plugins.fused("FusedSoftsign")
def softsign(x: ops.Tensor) -> ops.Tensor:
    return x / (1 + abs(x))


plugins.function("FunctionSoftsign")(REFERENCES["Softsign"])


def register_kernel() -> None:
    import triton
    import triton.language as tl

    @triton.jit
    def softsign_kernel(x, y, count, block: tl.constexpr):
        at = tl.program_id(0) * block + tl.arange(0, block)
        value = tl.load(x + at, at < count).to(tl.float32)
        tl.store(y + at, value / (1 + tl.abs(value)), at < count)

    @plugins.kernel("KernelSoftsign")
    def launched(x: plugins.Spec) -> plugins.Spec:
        y = x.like()
        plugins.launch(softsign_kernel, plugins.cdiv(x.size, 1024), x, y, x.size, block=1024)
        return y


def model_with(operator: str, weight: np.ndarray) -> onnx.ModelProto:
    kind = "float16" if weight.dtype == np.float16 else "float"
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 21]> layer ({kind}[rows, {len(weight)}] x) => (y)'
        f"{{ h = MatMul(x, w) y = {operator}(h) }}"
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    return model


def seconds_per_run(bound: BoundContext, device: str) -> float:
    run = bound.context.enqueue if device == "cuda" else bound.context.run
    began = time.perf_counter()
    for _ in range(RUNS[device]):
        run(bound.feeds, bound.outputs)
    bound.context.synchronize()
    return (time.perf_counter() - began) / RUNS[device]


def compare(activation: str, kinds: list[str], device: str, level: int) -> Iterator[list[str]]:
    (rows, depth, columns), precision = SIZES[device], PRECISIONS[device]
    rng, dtype = np.random.default_rng(0), np.float16 if precision == "fp16" else np.float32
    x = rng.normal(0, 1, (rows, depth)).astype(dtype)
    weight = rng.normal(0, depth**-0.5, (depth, columns)).astype(dtype)
    checked = slice(None, None, rows // 32)
    expected = REFERENCES[activation](x[checked].astype(float) @ weight).astype(dtype)
    options = {"precision": precision, "optimization_level": level}
    runners, kernels = {}, {}
    for kind in ["", *kinds]:
        model, profile = model_with(kind + activation, weight), {"rows": (1, rows, rows)}
        engine = tempra.build(model, device=device, profiles=[profile], **options)
        runners[kind], kernels[kind] = BoundContext(engine, {"x": x}), engine.summary().layer_count
        check_close({"y": runners[kind].results()["y"][checked]}, {"y": expected}, precision)
    if kernels["Fused"] != kernels[""]:
        raise SystemExit(f"the fused {activation} takes {kernels['Fused']} kernels")
    times: dict[str, list[float]] = {kind: [] for kind in runners}
    for number in range(ROUNDS):
        for kind in list(runners)[:: 1 if number % 2 else -1]:
            times[kind].append(seconds_per_run(runners[kind], device))
    medians = {kind: statistics.median(seconds) for kind, seconds in times.items()}
    for kind, median in medians.items():
        name = f"@{kind.lower()}" if kind else "built in"
        yield [activation, name, f"{median * 1e6:,.1f}", f"{median / medians['']:.3f}"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_device(parser)
    parser.add_argument("--optimization-level", type=int, default=3, metavar="N")


def run(args: argparse.Namespace) -> None:
    rows = []
    if args.device == "cuda":
        register_kernel()
    for activation in REFERENCES:
        unfused = ["Kernel" if args.device == "cuda" else "Function"] * (activation == "Softsign")
        rows += compare(activation, ["Fused", *unfused], args.device, args.optimization_level)
    product = "The product is {} x {} x {}".format(*SIZES[args.device])
    method = f"{product}, in {PRECISIONS[args.device]}. {METHOD}"
    print_table(
        ["Activation", "As", "Microseconds", "Against built in"],
        rows,
        machine.describe(args.device),
        method,
    )
