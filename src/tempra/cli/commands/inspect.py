"""`tempra inspect`."""

from pathlib import Path
from typing import Annotated

from tempra.cli.groups import flag, given, with_groups
from tempra.cli.options import Building, Json, Loading, Source, readable, switch, writable
from tempra.errors import InputError


@with_groups
def inspect(
    source: Source,
    *,
    tensors: Annotated[bool, switch("--tensors", "List the tensors that --outputs takes.")] = False,
    html: Annotated[
        Path | None, writable("FILE", "Write a page of the kernels. A model is built for it.")
    ] = None,
    times: Annotated[
        Path | None, readable("FILE", "For the page: the report of `bench --profile --json`.")
    ] = None,
    loading: Loading,
    building: Building,
    json: Json = False,
) -> None:
    """Describe a model, or an engine without running any of its code."""
    from tempra.cli import descriptions
    from tempra.cli.session import Session
    from tempra.cli.terminal import say, show_json
    from tempra.tools.destinations import write_text
    from tempra.tools.inspect.facts import inspect_engine, inspect_file, inspect_model
    from tempra.tools.inspect.page import page, with_times

    session = Session(source, loading, building)
    session.will_write(html, reads=times)
    builds = html and not session.is_engine
    if times and not html:
        raise InputError("--times needs --html")
    if not builds and (idle := sorted({*given(loading), *given(building)} - {"plugins"})):
        raise InputError(f"{flag(idle[0])} has an effect only when a model is built for --html")

    facts = inspect_file(source) if session.is_engine else inspect_model(session.model)
    if html:
        shown = inspect_engine(session.engine) if builds else facts
        if "kernels" not in shown:
            raise InputError(
                f"the kernels of {source} are from another release",
                hint=f"`tempra build {source} -o NEW` gives it some that can be shown",
            )
        text = page(source.name, with_times(shown, times) if times else shown, session.model)
        write_text(html, text)

    if json:
        show_json(facts)
        return
    if tensors:
        stored = [name for kernel in facts.get("kernels", ()) for name in kernel["tensors"]]
        for name in facts.get("tensors", stored):
            say(name)
    elif not session.is_engine:
        descriptions.show_model(facts)
    else:
        descriptions.show_origin(facts)
        if "kernels" in facts:
            descriptions.show_engine(facts)
            descriptions.show_kernels(facts)
    if html:
        say(f"Wrote {html}")
