"""Time `tempra.generate` at batch 1 beside its peers, and check its tokens.

On a GPU: two Llama shapes with seeded weights, in FP16 and in 4 bits, beside compiled PyTorch. That
needs no network. On the CPU: SmolLM2 in 4 bits beside ONNX Runtime and onnxruntime-genai, and
optimum's exports of Whisper and T5 beside ONNX Runtime. The first run downloads and exports those,
which needs optimum-onnx. Exits with status 1 if a runner fails, or if Tempra's tokens are wrong.
"""

import argparse

from benchmarks.generation import cpu, gpu
from benchmarks.measuring import arguments

_MODELS = {"cpu": cpu.MODELS, "cuda": gpu.MODELS}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    text = "; ".join(f"on {device}: {', '.join(names)}" for device, names in _MODELS.items())
    parser.add_argument("models", nargs="*", help=f"{text} (default: all)")
    arguments.add_device(parser)
    arguments.add_folder(parser)
    arguments.add_build_options(parser)
    arguments.add_timeout(parser)
    parser.add_argument("--rounds", type=arguments.positive, default=5, metavar="N")
    parser.add_argument("--no-peers", action="store_true", help="time Tempra alone")
    parser.add_argument("--profile", action="store_true", help="list the kernels of one token")
    text = "build with no profile, as a first-time user would"
    parser.add_argument("--any-shape", action="store_true", help=text)
    on_gpu = parser.add_argument_group("on a GPU")
    on_gpu.add_argument("--precisions", nargs="+", choices=gpu.PRECISIONS, default=gpu.PRECISIONS)
    on_cpu = parser.add_argument_group("on the CPU")
    on_cpu.add_argument("--threads", type=arguments.positive, metavar="N", help="default: all")
    on_cpu.add_argument(
        "--contexts", nargs="+", type=arguments.positive, default=cpu.CONTEXTS, metavar="TOKENS"
    )


def run(args: argparse.Namespace) -> int:
    known = _MODELS[args.device]
    if unknown := [name for name in args.models if name not in known]:
        raise SystemExit(f"on {args.device}, {unknown[0]!r} is not one of {', '.join(known)}")
    args.models = args.models or [*known]
    return (cpu if args.device == "cpu" else gpu).run(args)
