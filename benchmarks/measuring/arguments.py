"""The arguments that several commands take."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.models import MODELS, SETS


def add_models(
    parser: argparse.ArgumentParser, default: Sequence[str] = ("zoo",), sets: Sequence[str] = SETS
) -> None:
    """Models and sets of them by name. `chosen_models` reads the answer."""
    known = [*sets, *(name for chosen in sets for name in SETS[chosen])]

    def model(text: str) -> str:
        if text not in known:
            raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(known)}")
        return text

    listed = "; ".join(f"{name}, or its {', '.join(SETS[name])}" for name in sets)
    text = f"{listed} (default: {' '.join(default)})"
    parser.add_argument("models", nargs="*", type=model, default=default, help=text)
    add_folder(parser)


def chosen_models(args: argparse.Namespace) -> list[str]:
    names = (name for x in args.models for name in ([x] if x in MODELS else SETS[x]))
    return list(dict.fromkeys(names))


def add_folder(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--folder",
        type=Path,
        default=Path(__file__).parents[2] / "build" / "zoo",
        help="where models are kept, as FOLDER/EXPORTER/MODEL.onnx (default: build/zoo)",
    )


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")


def add_build_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--optimization-level", type=int, metavar="N", help="for Tempra's builds")
    parser.add_argument("--timing-cache", type=Path, metavar="FILE", help="for Tempra's builds")


def add_saved_engines(parser: argparse.ArgumentParser) -> None:
    text = "load the engines that are in this folder, and save the others there"
    parser.add_argument("--engines", type=Path, metavar="FOLDER", help=text)
    text = "fill the folder of engines, and time nothing"
    parser.add_argument("--build-only", action="store_true", help=text)


def engine_folder(args: argparse.Namespace) -> Path | None:
    if args.engines:
        args.engines.mkdir(parents=True, exist_ok=True)
    elif args.build_only:
        raise SystemExit("--build-only needs --engines FOLDER, which it fills")
    return args.engines


def build_options(args: argparse.Namespace) -> dict[str, Any]:
    """Keyword arguments for `tempra.build`; it keeps its own defaults for the rest."""
    options = {"optimization_level": args.optimization_level, "timing_cache": args.timing_cache}
    return {name: value for name, value in options.items() if value is not None}


def add_timeout(parser: argparse.ArgumentParser) -> None:
    text = "give up on a runner that takes longer than this (default: %(default)s)"
    parser.add_argument("--timeout", type=float, default=900, metavar="SECONDS", help=text)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is less than 1")
    return int(text)
