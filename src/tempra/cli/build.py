"""`tempra build`."""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tempra.cli.destinations import check_destination
from tempra.cli.groups import with_groups
from tempra.cli.options import Building, Loading
from tempra.cli.profiles import describe_profile
from tempra.errors import InputError

if TYPE_CHECKING:
    from tempra.api import Engine


@with_groups
def build(
    model: Annotated[
        Path, typer.Argument(metavar="MODEL", exists=True, dir_okay=False, help="An ONNX file.")
    ],
    output: Annotated[
        Path,
        typer.Option("--output", "-o", metavar="ENGINE", dir_okay=False, help="The file to write."),
    ],
    *,
    loading: Loading,
    building: Building,
) -> None:
    """Compile a model and save the engine."""
    from rich.filesize import decimal

    from tempra.api import is_engine
    from tempra.cli.engines import build_engine
    from tempra.cli.terminal import say

    if is_engine(model):
        raise InputError(
            f"{model} is already an engine", hint="give the ONNX model it was built from"
        )
    check_destination(output, model)

    began = time.perf_counter()
    engine = build_engine(model, loading, building)
    engine.save(output)
    seconds = time.perf_counter() - began

    _show_bindings(engine)
    size = decimal(output.stat().st_size)
    say(f"Built {output} ({size}) for {engine.device} in {engine.precision}, in {seconds:.1f} s")


def _show_bindings(engine: "Engine") -> None:
    from tempra.cli.terminal import describe_shape, say, show_table

    show_table(
        ["", "Name", "Type", "Shape"],
        [
            [role, binding.name, binding.dtype.name, describe_shape(binding.shape)]
            for role, bindings in [("input", engine.inputs), ("output", engine.outputs)]
            for binding in bindings
        ],
    )
    for number, profile in enumerate(engine.profiles):
        if profile:
            say(f"Profile {number}: {describe_profile(profile)}")
