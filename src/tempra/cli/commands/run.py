"""`tempra run`."""

from pathlib import Path
from typing import Annotated, Any

from tempra.cli.groups import with_groups
from tempra.cli.options import Building, Choosing, Feeding, Json, Loading, Source, writable
from tempra.errors import InputError, listed


@with_groups
def run(
    source: Source,
    *,
    feeding: Feeding,
    choosing: Choosing,
    save_inputs: Annotated[Path | None, writable("FILE", "As .npz or Polygraphy's .json.")] = None,
    save_outputs: Annotated[Path | None, writable("FILE", "As .npz or Polygraphy's .json.")] = None,
    loading: Loading,
    building: Building,
    json: Json = False,
) -> None:
    """Run once, and describe the outputs."""
    from tempra.cli.session import Session
    from tempra.cli.terminal import describe_shape, say, show_json, show_table
    from tempra.tools.inspect.facts import statistics
    from tempra.tools.tensor_files import check_writable, write_tensors

    session = Session(source, loading, building, feeding, choosing)
    session.will_write(save_inputs, save_outputs)
    files = {"input": save_inputs, "output": save_outputs}
    for path in filter(None, files.values()):
        check_writable(path)
    if save_outputs and feeding.inputs and feeding.seed is None and session.missing_inputs:
        raise InputError(
            f"no file gives {listed(session.missing_inputs)}, so the outputs would be made up",
            hint="give every input, or --seed N to fill in the rest",
        )

    tensors = {"input": session.feeds, "output": session.run()}
    for role, file in files.items():
        if file:
            write_tensors(file, tensors[role], role)

    engine = session.engine
    facts = {role: [statistics(*x) for x in named.items()] for role, named in tensors.items()}
    if json:
        place = {"device": engine.device, "precision": engine.precision, "profile": session.profile}
        show_json(place | {f"{role}s": rows for role, rows in facts.items()})
        return
    show_table(
        ["", "Name", "Type", "Shape", "Min", "Mean", "Max"],
        [
            [role, x["name"], x["dtype"], describe_shape(x["shape"]), *_figures(x)]
            for role, rows in facts.items()
            for x in rows
        ],
    )
    data = ", ".join(feeding.inputs or ["seeded inputs"])
    say(f"Ran on {engine.device} in {engine.precision}, with {data}")
    for role, file in files.items():
        if file:
            say(f"Saved the {role}s to {file}")


def _figures(tensor: dict[str, Any]) -> list[str]:
    return [f"{tensor[name]:.5g}" if name in tensor else "" for name in ("min", "mean", "max")]
