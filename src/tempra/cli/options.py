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
    plugins: Annotated[
        list[str] | None,
        option("FILE_OR_MODULE", "Load the plugins of a .py file, a module or a .so. Repeatable."),
    ] = None
    distrust_code: Annotated[
        bool, switch("--distrust-code", "Ignore an engine's native code, and compile its model.")
    ] = False
    weights: Annotated[
        Path | None,
        readable("FILE", "Refit from this ONNX or safetensors file, as a stripped engine needs."),
    ] = None
    keep_ranges: Annotated[
        bool, switch("--keep-ranges", "The calibrated ranges still hold for those --weights.")
    ] = False
    weight_budget: Annotated[
        str | None,
        option("BYTES", "Keep only so much of the weights on the device, as 512M, or auto."),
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
    input_shape: Annotated[
        list[str] | None,
        option(
            "NAME:[DIM,...]",
            "Replace an input's declared shape, as x:[batch,3,any,any]. Repeatable.",
        ),
    ] = None
    state: Annotated[
        list[str] | None,
        option(
            "INPUT=OUTPUT",
            "A state keeps this output, and feeds it to this input in the next run. Repeatable. "
            "Default: pairs with names like past_key_values.* and present.*.",
        ),
    ] = None
    precision: Annotated[
        str | None,
        option("TYPE", "fp32 (the default), tf32, fp16, bf16, int8, fp8 or int4.", "--precision"),
    ] = None
    override: Annotated[
        list[str] | None,
        option("PATTERN=TYPE", "Another precision for nodes or operators that match. Repeatable."),
    ] = None
    calibration: Annotated[
        list[Path] | None,
        option("PATH", "Sample inputs: a file, or a folder of .npz. Repeatable.", exists=True),
    ] = None
    calibration_cache: Annotated[
        Path | None,
        writable("FILE", "TensorRT's ranges: read, or written from --calibration."),
    ] = None
    calibration_method: Annotated[str | None, option("NAME", "entropy, minmax or percentile.")] = (
        None
    )
    max_error: Annotated[
        float | None,
        option("X", "Raise layers' precision until the relative error is below this.", min=0),
    ] = None
    plugin_override: Annotated[
        bool, switch("--plugin-override", "Let plugins replace built-in operators.")
    ] = False
    skip_rewrite: Annotated[
        list[str] | None, option("NAME", "Turn a rewrite off, as `debug` suggests. Repeatable.")
    ] = None
    optimization_level: Annotated[
        int | None,
        option("N", "0 to 5: how hard to search for fast GPU kernels. Default: 3.", min=0),
    ] = None
    timing_cache: Annotated[
        Path | None, writable("FILE", "Keep kernel timings here, to shorten later builds.")
    ] = None
    no_cache: Annotated[
        bool, switch("--no-cache", "Compile even if this build is in the build cache.")
    ] = False
    target: Annotated[
        str | None,
        option("NAME", "Compile for another machine, such as sm_90 or avx512.", "--target"),
    ] = None


@dataclass(frozen=True)
class Feeding:
    """What to run on."""

    shapes: Annotated[
        list[str] | None,
        option(
            "NAME:SHAPE,...",
            "The sizes to run at, as x:1x3x224x224, x:[1,3,224,224] or batch=8. A model without "
            "--range is tuned for them. Default: the profile's optimum.",
        ),
    ] = None
    inputs: Annotated[
        list[str] | None,
        option(
            "[NAME=]FILE",
            "An .npz, Polygraphy's .json or a folder of input_N.pb; or one input's .npy, .pb or "
            "raw bytes. Repeatable. Default: seeded values.",
        ),
    ] = None
    iteration: Annotated[
        int | None, option("N", "Which set of a .json file's several. Default: 0.", min=0)
    ] = None
    seed: Annotated[int | None, option("N", "For seeded inputs. Default: 0.", min=0)] = None
    use_profile: Annotated[
        int | None, option("N", "Run within this profile. Default: the first that fits.", min=0)
    ] = None


@dataclass(frozen=True)
class Choosing:
    """Which tensors are the outputs."""

    outputs: Annotated[
        list[str] | None,
        option("NAME", "Give this tensor, or those that match it, as an output. Repeatable."),
    ] = None
    all_outputs: Annotated[bool, switch("--all-outputs", "Give every tensor.")] = False
    exclude: Annotated[list[str] | None, option("NAME", "Leave this output out. Repeatable.")] = (
        None
    )


@dataclass(frozen=True)
class Judging:
    """What counts as right."""

    against: Annotated[
        str | None,
        option(
            "REFERENCE",
            "onnxruntime (the default), an .onnx file for it to run, an engine, or saved outputs.",
        ),
    ] = None
    rtol: Annotated[
        list[str] | None,
        option("[NAME=]X", "Relative tolerance, for all or one. Default: by precision."),
    ] = None
    atol: Annotated[
        list[str] | None,
        option("[NAME=]X", "Absolute tolerance. Default: rtol times the output's RMS."),
    ] = None
