"""`tempra debug`."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tempra.cli.groups import flag, given, with_groups
from tempra.cli.options import Building, Feeding, Json, Judging, Loading, Source, option, switch
from tempra.errors import InputError

if TYPE_CHECKING:
    from tempra.tools.debug.debugger import Finding


@with_groups
def debug(
    source: Source,
    *,
    cut: Annotated[
        Path | None,
        option("FOLDER", "Write the failing part, with its inputs and outputs.", file_okay=False),
    ] = None,
    no_bisect: Annotated[
        bool, switch("--no-bisect", "Do not build again to find a guilty rewrite.")
    ] = False,
    dump: Annotated[
        Path | None,
        option("FOLDER", "Only write the graph after each pass, and the code.", file_okay=False),
    ] = None,
    judging: Judging,
    feeding: Feeding,
    loading: Loading,
    building: Building,
    json: Json = False,
) -> None:
    """Find the node where the results go wrong, and why. A fault exits with status 1."""
    from tempra.cli.session import Session
    from tempra.cli.terminal import announce, say, show_json
    from tempra.cli.verdicts import MISMATCH, Judge, show_differences
    from tempra.tools.debug.debugger import Debugger
    from tempra.tools.debug.parts import PART_FILES
    from tempra.tools.debug.rebuilding import dumps_of
    from tempra.tools.destinations import write_text

    session = Session(source, loading, building, feeding)
    session.will_write(cut, dump)
    if dump:
        own = ["cut"] * bool(cut) + ["no_bisect"] * no_bisect
        if idle := [*own, *given(judging), *session.only_for_runs()]:
            raise InputError(f"--dump runs nothing, so {flag(idle[0])} would have no effect")
        files = dumps_of(session.engine)
        dump.mkdir(exist_ok=True)
        session.will_write(*(dump / name for name in files))
        for name, text in files.items():
            write_text(dump / name, text)
        show_json({"files": [*files]}) if json else say(f"Wrote {len(files)} files to {dump}")
        return
    judge = Judge(session, judging)
    if not judge.is_a_model:
        raise InputError(
            f"{judge.file} cannot give the inner tensors", hint="give --against an .onnx file"
        )
    part_files = [cut / name for name in PART_FILES] if cut and cut.exists() else []
    session.will_write(*part_files, reads=judge.file)

    announce(f"{'loading' if session.is_engine else 'building'} {source}")
    debugger = Debugger(session.engine, judge.model(), session.feeds, judge.tolerances(), announce)
    if not json:
        show_differences(debugger.differences)
    diagnosis = debugger.diagnose()
    finding, saved = diagnosis.finding if diagnosis else None, None
    if not json:  # What follows builds again, so the diagnosis does not wait for it.
        _show_cause(finding) if finding else say("The outputs are right and finite")

    if diagnosis and (cut or diagnosis.finding.is_a_fault):
        finding, part = debugger.cut(diagnosis)
        if cut:
            part.save(cut)
            nodes = len(part.model.graph)
            saved = {"folder": cut, "nodes": nodes, "fails_alone": bool(part.failing)}
        if not json and finding.is_a_fault and part.failing:
            say(f"The first to fail by itself is {finding.tensor!r}, at {finding.node}")
        if not json and cut:
            alone = "fails by itself" if part.failing else "matches the reference by itself"
            say(f"Wrote {nodes} node(s) to {cut}, with their inputs; that part {alone}")
        if finding.is_a_fault and not no_bisect:
            finding = debugger.blame(finding, part)
            if not json:
                _show_blame(finding)

    if json:
        show_json({"outputs": debugger.differences, "finding": finding, "part": saved})
    if finding:
        raise typer.Exit(MISMATCH)


def _show_cause(finding: "Finding") -> None:
    from tempra.cli.terminal import describe_some, say
    from tempra.cli.verdicts import show_differences

    if finding.step and finding.first_stored and (kernel := finding.kernel):
        before, after = finding.step.inherited, finding.step.error
        what = (
            "The first infinity or NaN in memory is from"
            if math.isinf(after)
            else f"The relative error grows most, from {before:.2g} to {after:.2g}, in"
        )
        say(
            f"{what} kernel {kernel.number}, {kernel.precision} {kernel.kind} "
            f"of {describe_some(kernel.nodes)}:"
        )
        show_differences([finding.first_stored])
    place = f"{finding.tensor!r}, at {finding.node}"
    match finding.cause:
        case "model":
            say(f"Infinity or NaN begins in {place}, as it does in the reference")
            say("So the cause is in the model or its inputs: an overflow, or an undefined result")
        case "overflow":
            reach = f"reaches {finding.magnitude:.4g}" if finding.magnitude > 65504 else "is larger"
            say(f"Overflow in {place}: it {reach}, and FP16 ends at 65504")
            say("Keep that node and its users in FP32 with --override PATTERN=fp32, or use bf16")
        case "non-finite":
            say(f"Infinity or NaN begins in {place}, where the reference has numbers")
        case "divergence":
            say(f"Divergence in the step that ends in {place}")
        case "tie":
            say(f"A tie or a threshold in {place}, is the cause: rounding tips it either way")
            say("The reference changes as much under harmless noise, so neither result is wrong")
        case "sensitivity":
            say(f"Earlier rounding errors are magnified in {place}")
            say("The reference changes as much under such errors, so neither result is wrong")
        case "rounding":
            say("No step stands out: rounding errors add up, and pass the tolerance in the end")


def _show_blame(finding: "Finding") -> None:
    from tempra.cli.terminal import say

    if finding.is_stale:
        say("A fresh build of the same model is right, so build the engine again")
    elif finding.rewrites:
        flags = " ".join(f"--skip-rewrite {name}" for name in finding.rewrites)
        say(f"The rewrite {' and '.join(finding.rewrites)} is to blame: it is right with {flags}")
    else:
        say("No rewrite is to blame: it is wrong without any")
