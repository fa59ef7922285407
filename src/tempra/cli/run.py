"""`tempra run`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tempra.cli.destinations import check_destination
from tempra.cli.groups import with_groups
from tempra.cli.options import Building, Loading

if TYPE_CHECKING:
    import numpy as np


@with_groups
def run(
    source: Annotated[
        Path,
        typer.Argument(
            metavar="MODEL_OR_ENGINE",
            exists=True,
            dir_okay=False,
            help="A saved engine, or an ONNX file to build first.",
        ),
    ],
    inputs: Annotated[
        Path | None,
        typer.Option(
            "--inputs",
            metavar="X.npz",
            exists=True,
            dir_okay=False,
            help="An array for each input, by name. Default: seeded values, at the first "
            "profile's optimum.",
        ),
    ] = None,
    save_outputs: Annotated[
        Path | None,
        typer.Option(
            "--save-outputs", metavar="Y.npz", dir_okay=False, help="Write the outputs, by name."
        ),
    ] = None,
    *,
    loading: Loading,
    building: Building,
) -> None:
    """Run a model or an engine once, and describe its outputs."""
    from tempra.cli.archives import read_tensors, write_tensors
    from tempra.cli.engines import open_engine
    from tempra.cli.terminal import describe_shape, say, show_table
    from tempra.tools.feeds import seeded_feeds

    if save_outputs:
        check_destination(save_outputs, source, inputs)
    given_feeds = read_tensors(inputs) if inputs else None

    engine = open_engine(source, loading, building)
    feeds = seeded_feeds(engine) if given_feeds is None else given_feeds
    outputs = engine.run(feeds)

    show_table(
        ["", "Name", "Type", "Shape", "Min", "Mean", "Max"],
        [
            [role, name, tensor.dtype.name, describe_shape(tensor.shape), *_statistics(tensor)]
            for role, tensors in [("input", feeds), ("output", outputs)]
            for name, tensor in tensors.items()
        ],
    )
    say(f"Ran on {engine.device} in {engine.precision}, with {inputs or 'seeded inputs'}")
    if save_outputs:
        write_tensors(save_outputs, outputs)
        say(f"Saved the outputs to {save_outputs}")


def _statistics(tensor: "np.ndarray") -> list[str]:
    import numpy as np

    if tensor.size == 0:
        return ["", "", ""]
    values = tensor.astype(np.float64)
    with np.errstate(all="ignore"):  # Infinities of both signs have no mean; "nan" says so.
        return [f"{value:.5g}" for value in (values.min(), values.mean(), values.max())]
