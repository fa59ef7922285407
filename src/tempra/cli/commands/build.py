"""`tempra build`."""

import time
from pathlib import Path
from typing import Annotated

import typer

from tempra.cli.groups import flag, given, with_groups
from tempra.cli.options import (
    Building,
    Choosing,
    Feeding,
    Json,
    Judging,
    Loading,
    Source,
    switch,
    writable,
)
from tempra.errors import InputError


@with_groups
def build(
    source: Source,
    *,
    output: Annotated[Path, writable("ENGINE", "The file to write.", "--output", "-o")],
    strip: Annotated[
        bool, switch("--strip", "Leave out the weights, for --weights to give.")
    ] = False,
    verify: Annotated[
        bool, switch("--verify", "Run it against a reference first; on a mismatch, write nothing.")
    ] = False,
    loading: Loading,
    building: Building,
    choosing: Choosing,
    feeding: Feeding,
    judging: Judging,
    json: Json = False,
) -> None:
    """Compile a model and save the engine.

    Given an engine, save it again: stripped, refitted, or with a program for this machine.
    """
    from rich.filesize import decimal

    from tempra.cli.descriptions import show_engine
    from tempra.cli.session import Session
    from tempra.cli.terminal import say, show_json
    from tempra.cli.verdicts import MISMATCH, Judge, show_verdict
    from tempra.tools.inspect.facts import inspect_engine

    session = Session(source, loading, building, feeding, choosing)
    if not verify and (idle := [*given(judging), *session.only_for_runs()]):
        raise InputError(f"{flag(idle[0])} is not saved in an engine, and so needs --verify")
    if session.is_engine and given(choosing):
        raise InputError(
            f"{source} is already built, so its outputs are fixed", hint="give the model"
        )
    judge = Judge(session, judging) if verify else None
    session.will_write(output, reads=judge.file if judge else None)

    began = time.perf_counter()
    engine, seconds = session.engine, time.perf_counter() - began
    verdict = judge.verdict() if judge else None
    if is_good := verdict is None or verdict.passed:
        engine.save(output, strip=strip)

    facts = inspect_engine(engine)
    facts |= {"seconds": seconds, "verification": verdict}
    if is_good:
        facts |= {
            "file": output,
            "file_bytes": output.stat().st_size,
            "stripped": strip or facts["stripped"],
        }
    if json:
        show_json(facts)
    else:
        show_engine(facts)
        if verdict:
            show_verdict(verdict)
        if is_good:
            what = f"{output} ({decimal(facts['file_bytes'])}) for {facts['target']}"
            say(f"Built {what} in {engine.precision}, in {seconds:.1f} s")
        else:
            say(f"{output} was not written; `tempra debug` finds the cause")
    if not is_good:
        raise typer.Exit(MISMATCH)
