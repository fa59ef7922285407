"""`tempra bench`."""

import functools
from dataclasses import asdict
from json import dumps
from pathlib import Path
from typing import Annotated, Any

from tempra.cli.groups import with_groups
from tempra.cli.options import (
    Building,
    Feeding,
    Json,
    Judging,
    Loading,
    Source,
    option,
    switch,
    writable,
)
from tempra.errors import InputError

_A_DAY = 86_400


@with_groups
def bench(
    source: Source,
    *,
    warm_up: Annotated[float, option("SECONDS", "Default: 0.2.", min=0, max=_A_DAY)] = 0.2,
    duration: Annotated[float, option("SECONDS", "At least. Default: 3.", min=0, max=_A_DAY)] = 3,
    iterations: Annotated[int, option("N", "At least. Default: 10.", min=1)] = 10,
    streams: Annotated[int, option("N", "Callers at once. Default: 1.", min=1, max=1000)] = 1,
    against: Annotated[
        str | None, option("PEER", "Time this beside it: onnxruntime, an .onnx file or an engine.")
    ] = None,
    profile: Annotated[bool, switch("--profile", "Time each kernel too, slowest first.")] = False,
    trace: Annotated[
        Path | None, writable("FILE", "Write the kernels' times for Perfetto.")
    ] = None,
    html: Annotated[Path | None, writable("FILE", "Write a page with the kernels' times.")] = None,
    feeding: Feeding,
    loading: Loading,
    building: Building,
    json: Json = False,
) -> None:
    """Measure throughput and latency.

    It times engine.run, from arrays on the host to arrays on the host.
    """
    from tempra.cli.session import Session
    from tempra.cli.terminal import progress_bar, show_json
    from tempra.cli.verdicts import Judge, judged
    from tempra.tools.bench.profiling import profile_kernels
    from tempra.tools.bench.timing import TimingPlan, latency_parts, race
    from tempra.tools.compare.reference import OnnxRuntime
    from tempra.tools.destinations import write_text
    from tempra.tools.inspect.facts import inspect_engine
    from tempra.tools.inspect.page import page

    session = Session(source, loading, building, feeding, only_times=True)
    judge = Judge(session, Judging(against))
    session.will_write(trace, html, reads=judge.file)
    engine, feeds, outputs = session.engine, session.feeds, session.run()
    schedule = TimingPlan(warm_up, duration, iterations, streams)

    calls: list[Any] = [functools.partial(engine.run, feeds)]
    verdict = None
    if against and judge.is_a_model:
        peer = OnnxRuntime(model := judge.model(), model.outputs, rival_of=engine)
        verdict = judged(peer.name, outputs, peer.run(feeds), judge.tolerances())
        calls.append(functools.partial(peer.call, peer.prepared(feeds)))
    elif other := judge.other_engine():
        verdict = judged(str(judge.file), outputs, other.run(feeds), judge.tolerances(other))
        calls.append(functools.partial(other.run, feeds))
    elif against:
        raise InputError(
            f"{against} cannot be timed", hint="give onnxruntime, a model or an engine"
        )

    facts = inspect_engine(engine)
    report = {name: facts[name] for name in ("target", "precision", "fingerprint")}
    report |= {"device": engine.device, "sizes": session.sizes, "streams": streams}
    with progress_bar() as progress:
        if profile or trace or html:
            progress("timing kernels", 0, 1)
            kernels, events = profile_kernels(engine, feeds, schedule)
            report["kernels"] = [*map(asdict, kernels)]
        own, *rivals = race(calls, schedule, progress)
        parts = latency_parts(engine, feeds, session.profile, schedule)
    report |= asdict(own) | {"parts": {name: asdict(spread) for name, spread in parts.items()}}
    if verdict:
        speedup = own.runs_per_second / rivals[0].runs_per_second
        report["peer"] = {"name": verdict.against, "agrees": verdict.passed, "speedup": speedup}
        report["peer"] |= asdict(rivals[0])
    if trace:
        write_text(trace, dumps(events))
    if html:
        write_text(html, page(source.name, facts | report, session.model))
    (show_json if json else _show)(report)


def _show(report: dict[str, Any]) -> None:
    from tempra.cli.terminal import describe_some, say, show_table

    if kernels := report.get("kernels"):
        show_table(
            ["#", "Kind", "µs", "Share", "GFLOP/s", "GB/s", "ONNX nodes"],
            [
                [
                    *(str(x["number"]), x["kind"], f"{x['microseconds']:.1f}", f"{x['share']:.1%}"),
                    *(f"{x['gflops_per_second']:.1f}", f"{x['gb_per_second']:.1f}"),
                    describe_some(x["nodes"]),
                ]
                for x in sorted(kernels, key=lambda x: -x["microseconds"])
            ],
        )
        total = sum(x["microseconds"] for x in kernels) / 1e3
        say(f"Run one at a time, the kernels take {total:.4g} ms")
    peer = report.get("peer")
    spreads = {"latency": report["latency"]}
    spreads |= {f"  {name}": spread for name, spread in report["parts"].items()}
    spreads |= {peer["name"]: peer["latency"]} if peer else {}
    show_table(
        ["ms", *report["latency"]],
        [[name, *(f"{time:.4g}" for time in times.values())] for name, times in spreads.items()],
    )
    sizes = "".join(f", {name} = {size}" for name, size in report["sizes"].items())
    say(
        f"Throughput: {report['runs_per_second']:,.1f} runs/s over {report['runs']} runs, on "
        f"{report['device']} in {report['precision']}, {report['streams']} stream(s){sizes}"
    )
    if peer:
        agreement = "their outputs agree" if peer["agrees"] else "but THEIR OUTPUTS DIFFER"
        rate = f"{peer['runs_per_second']:,.1f} runs/s"
        say(f"{peer['speedup']:.2f} times the {rate} of {peer['name']}; {agreement}")
