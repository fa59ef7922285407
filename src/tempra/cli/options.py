"""Options that mean the same in every command. Each field's name is its flag.

Each defaults to None: the library keeps the real defaults, and a command can tell what was given.
"""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

_UNITS = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30}


def option(metavar: str, meaning: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, metavar=metavar, help=meaning, show_default=False, **more)


def switch(name: str, meaning: str) -> Any:
    return typer.Option(name, help=meaning)


def readable(metavar: str, meaning: str, *names: str) -> Any:
    return option(metavar, meaning, *names, exists=True, dir_okay=False)


def writable(metavar: str, meaning: str, *names: str) -> Any:
    return option(metavar, meaning, *names, dir_okay=False)


def byte_count(text: str) -> int:
    if not (parts := re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?([kmg]?)(?:i?b)?", text.strip().lower())):
        raise typer.BadParameter(f"{text!r} is not a size such as 4096, 512K, 64M or 1.5G")
    return int(float(parts[1]) * _UNITS[parts[2]])


Source = Annotated[
    Path,
    typer.Argument(
        metavar="MODEL_OR_ENGINE",
        exists=True,
        dir_okay=False,
        help="A saved engine, or an ONNX file to build first.",
    ),
]
Json = Annotated[bool, switch("--json", "Print the result as JSON.")]


@dataclass(frozen=True)
class Loading:
    """For a model and an engine alike."""

    device: Annotated[
        str | None, option("DEVICE", "cpu, cuda or cuda:N. Default: a GPU if usable.", "--device")
    ] = None
    threads: Annotated[
        int | None, option("N", "CPU threads. Default: one for each core.", min=1)
    ] = None


@dataclass(frozen=True)
class Building:
    """Only for a model."""

    range: Annotated[
        list[str] | None,
        option(
            "NAME=MIN:OPT:MAX,...",
            "A profile: the sizes that may run, and the one to tune for, as batch=1:8:64 or "
            "x:1x3x224x224:8x3x224x224:64x3x224x224. One size fixes it. Repeat for several "
            "profiles. Default: any size runs.",
        ),
    ] = None
    precision: Annotated[
        str | None,
        option("TYPE", "fp32 (the default), tf32, fp16, bf16, int8 or fp8.", "--precision"),
    ] = None
    optimization_level: Annotated[
        int | None,
        option("N", "0 to 5: how hard to search for fast GPU kernels. Default: 3.", min=0),
    ] = None
    timing_cache: Annotated[
        Path | None, writable("FILE", "Keep kernel timings here, to shorten later builds.")
    ] = None
    target: Annotated[
        str | None,
        option("NAME", "Compile for another machine, such as sm_90 or avx512.", "--target"),
    ] = None
