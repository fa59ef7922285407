"""`tempra export`."""

from pathlib import Path
from typing import Annotated

from tempra.cli.groups import given, with_groups
from tempra.cli.options import Building, Feeding, Json, Loading, Source, option
from tempra.errors import InputError


@with_groups
def export(
    source: Source,
    *,
    output: Annotated[
        Path, option("FOLDER", "Where to write the project.", "--output", "-o", file_okay=False)
    ],
    name: Annotated[
        str | None,
        option("NAME", "The library is tempra_model_NAME. Default: the folder's name.", "--name"),
    ] = None,
    add_target: Annotated[
        list[str] | None,
        option("NAME", "Hold a program for this machine too, as avx2 or sm_90. Repeatable."),
    ] = None,
    loading: Loading,
    building: Building,
    feeding: Feeding,
    json: Json = False,
) -> None:
    """Write a CMake project that runs the engine from C, C++ or .NET, with no Python.

    The project tests itself on a sample: seeded inputs, or those of --inputs and --shapes.
    """
    from tempra.cli.session import Session
    from tempra.cli.terminal import say, show_json
    from tempra.export.project import model_name, write_project

    if loading.weight_budget is not None:
        raise InputError(
            "an exported library keeps all its weights on the device",
            hint="leave out --weight-budget",
        )
    model_name(output, name)  # A bad name need not wait for the build.
    session = Session(source, loading, building, feeding)
    session.will_write()
    engine = session.runnable
    for target in add_target or ():
        engine.add_target(target)
    samples = [session.feeds] if given(feeding) else None
    library = write_project(engine, output, name=name, samples=samples)
    if json:
        show_json({"folder": output, "library": library, "targets": list(engine.targets)})
    else:
        say(f"Exported {library} for {', '.join(engine.targets)} to {output}")
        say("Build it with CMake, as its README.md shows")
