"""Check Tempra's outputs, and time `Engine.run` beside ONNX Runtime and OpenVINO.

Exits with status 1 if any runner fails, or if Tempra's outputs are wrong.
"""

import argparse
from collections.abc import Iterator

import tempra
from benchmarks.cpu.peers import PEERS
from benchmarks.measuring import machine
from benchmarks.measuring.arguments import add_saved_engines, engine_folder, positive
from benchmarks.measuring.cases import TEMPRA, Case, Result, add_case_arguments, chosen_cases
from benchmarks.measuring.rounds import Runner, interleaved
from benchmarks.measuring.workers import WorkerError, describe_exception, in_own_process
from benchmarks.reporting.speed import report

ROUNDS = 7
JUDGE = "ONNX Runtime"
METHOD = (
    "FP32. Milliseconds for one call, with NumPy arrays in and out: the median call of each "
    "runner's fastest round, as other work on a machine only ever adds time."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_case_arguments(parser, ROUNDS)
    add_saved_engines(parser)
    text = "default: one for each core"
    parser.add_argument("--threads", nargs="+", type=positive, metavar="N", help=text)


def run(args: argparse.Namespace) -> int:
    counts = args.threads or [machine.cores()]
    cases = [case for threads in counts for case in chosen_cases(args, "cpu", "fp32", threads)]
    if (folder := engine_folder(args)) and args.build_only:
        for case in cases:
            in_own_process(case.saved_engine, folder, seconds=args.timeout)
        return 0

    def results() -> Iterator[Result]:
        for case in cases:
            try:
                yield in_own_process(measure, case, args, seconds=args.timeout)
            except WorkerError as error:
                yield Result(case, failures={TEMPRA: str(error)})

    return report(results(), "cpu", METHOD, args.json)


def measure(case: Case, args: argparse.Namespace) -> Result:
    result, feeds = Result(case), case.feeds()
    if args.engines:
        engine = tempra.load(case.saved_engine(args.engines), threads=case.threads)
    else:
        engine, result.build_seconds = case.build()

    runners: dict[str, Runner] = {TEMPRA: engine.run}
    for name in [] if args.no_peers else PEERS:
        try:
            runners[name] = PEERS[name](case)
        except Exception as error:  # noqa: BLE001 - the table says so, and keeps the others
            result.failures[name] = describe_exception(error)

    judge = runners.get(JUDGE) or PEERS[JUDGE](case)
    result.record_error(case.error(engine.run(feeds), judge(feeds)))
    result.rounds = interleaved(runners, feeds, args.rounds)
    result.milliseconds = {name: min(times) for name, times in result.rounds.items()}
    if args.profile:
        result.kernels = case.kernel_profile(engine)
    return result
