"""The arguments that the speed and accuracy commands share."""

import argparse
from pathlib import Path
from typing import Any

from benchmarks.zoo import MODELS


def common_parser(program: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        program, description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "models",
        nargs="*",
        type=_model_name,
        default=list(MODELS),
        metavar="MODEL",
        help=f"default: all of {', '.join(MODELS)}",
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    add_folder(parser)
    parser.add_argument("--optimization-level", type=int, metavar="N", help="for Tempra's builds")
    parser.add_argument("--timing-cache", type=Path, metavar="FILE", help="for Tempra's builds")
    parser.add_argument(
        "--timeout",
        type=float,
        default=900,
        metavar="SECONDS",
        help="give up on a case that takes longer than this (default: %(default)s)",
    )
    return parser


def add_folder(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--folder",
        type=Path,
        default=Path(__file__).parent.parent / "build" / "zoo",
        help="where models are kept, as FOLDER/EXPORTER/MODEL.onnx (default: build/zoo)",
    )


def build_options(args: argparse.Namespace) -> dict[str, Any]:
    """Keyword arguments for `tempra.build`; it keeps its own defaults for the rest."""
    options = {"optimization_level": args.optimization_level, "timing_cache": args.timing_cache}
    return {name: value for name, value in options.items() if value is not None}


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is less than 1")
    return int(text)


def _model_name(text: str) -> str:
    if text not in MODELS:
        raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(MODELS)}")
    return text
