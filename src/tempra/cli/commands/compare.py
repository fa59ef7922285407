"""`tempra compare`."""

import typer

from tempra.cli.groups import with_groups
from tempra.cli.options import Building, Choosing, Feeding, Json, Judging, Loading, Source


@with_groups
def compare(
    source: Source,
    *,
    judging: Judging,
    feeding: Feeding,
    choosing: Choosing,
    loading: Loading,
    building: Building,
    json: Json = False,
) -> None:
    """Check the outputs against a reference. A mismatch exits with status 1."""
    from tempra.cli.session import Session
    from tempra.cli.terminal import show_json
    from tempra.cli.verdicts import MISMATCH, Judge, show_verdict

    session = Session(source, loading, building, feeding, choosing)
    judge = Judge(session, judging)
    session.will_write(reads=judge.file)
    verdict = judge.verdict()
    (show_json if json else show_verdict)(verdict)
    if not verdict.passed:
        raise typer.Exit(MISMATCH)
