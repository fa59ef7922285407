"""Export the zoo, check Tempra's outputs, and time it beside its peers.

The peers are ONNX Runtime and OpenVINO on the CPU, and torch.compile on a GPU. Prints Markdown.
Exits with status 1 if any runner fails, or if Tempra's outputs are wrong.

    pip install -e '.[bench,cuda]' && pip install --no-deps openvino
"""

import argparse
import functools
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks import cpu, gpu, machine, report
from benchmarks.arguments import build_options, common_parser, positive
from benchmarks.cases import Case, Result
from benchmarks.console import note, sentence
from benchmarks.cpu_peers import PEERS
from benchmarks.export import EXPORTERS, export_missing, onnx_path
from benchmarks.zoo import MODELS, TOKENS

PROGRAM = "python -m benchmarks"
DEFAULT_BATCHES = {"cpu": [1, 8], "cuda": [1, 64]}
LEGEND = (
    f"Images are 224 by 224 and sequences have {TOKENS} tokens. Tempra's engines take any batch "
    "and length within a profile whose optimum is the measured shape; the peers' shapes are fixed. "
    "Speed-up is the fastest peer's time over Tempra's. Error is the relative L2 distance from "
    "ONNX Runtime."
)


def parse_arguments() -> argparse.Namespace:
    parser = common_parser(PROGRAM, __doc__)
    add = parser.add_argument
    several = {"nargs": "+", "type": positive, "metavar": "N"}
    add("--batches", **several, help="default: 1 and 8 on the CPU, 1 and 64 on a GPU")
    add("--threads", **several, help="CPU only (default: one for each core)")
    add("--exporter", choices=EXPORTERS, default=EXPORTERS[0])
    add("--rounds", type=positive, help=f"default: {cpu.ROUNDS} on the CPU, {gpu.ROUNDS} on a GPU")
    add("--json", type=Path, metavar="FILE", help="also write the results here, after each case")
    peers = parser.add_mutually_exclusive_group()
    peers.add_argument("--no-peers", action="store_true", help="check and time Tempra alone")
    peers.add_argument(
        "--max-autotune",
        nargs="*",
        choices=MODELS,
        metavar="MODEL",
        help="GPU only: add that mode of torch.compile, for these models or else for all",
    )
    add(
        "--peer-deadline",
        type=float,
        default=480,
        metavar="SECONDS",
        help="GPU only: go on without peers that have not compiled by then (default: %(default)s)",
    )
    args = parser.parse_args()
    if args.threads and args.device != "cpu":
        parser.error("--threads needs --device cpu")
    if args.max_autotune is not None and args.device != "cuda":
        parser.error("--max-autotune needs --device cuda")
    return args


def choose_cases(args: argparse.Namespace) -> list[Case]:
    thread_counts = (args.threads or [machine.cores()]) if args.device == "cpu" else [None]
    return [
        Case(
            model,
            onnx_path(args.folder, args.exporter, model),
            args.device,
            batch,
            threads,
            build_options(args),
        )
        for batch in args.batches or DEFAULT_BATCHES[args.device]
        for threads in thread_counts
        for model in args.models
    ]


def choose_peers(args: argparse.Namespace) -> list[str]:
    if args.no_peers:
        return []
    if args.device == "cpu":
        return list(PEERS)
    return [gpu.DEFAULT_PEER, *[gpu.AUTOTUNED_PEER] * (args.max_autotune is not None)]


def measure(args: argparse.Namespace, peers: list[str]) -> Iterator[Result]:
    cases = choose_cases(args)
    export = functools.partial(export_missing, args.folder, [args.exporter], args.models)
    if args.device == "cuda":
        rounds, autotuned = args.rounds or gpu.ROUNDS, args.max_autotune or args.models
        entries = [
            (case, [x for x in peers if x == gpu.DEFAULT_PEER or case.model in autotuned])
            for case in cases
        ]
        return gpu.measure(entries, rounds, args.timeout, args.peer_deadline, export)
    export()
    return cpu.measure(cases, peers, args.rounds or cpu.ROUNDS, args.timeout)


def main() -> int:
    args = parse_arguments()
    command = f"{PROGRAM} {shlex.join(sys.argv[1:])}".strip()
    facts, peers = machine.describe(args.device), choose_peers(args)
    context = {"command": command, "device": args.device, "machine": facts}

    results: list[Result] = []
    if args.json:
        report.write_json(args.json, results, context)  # A bad path should fail before the work.
    for result in measure(args, peers):
        note(report.one_line(result))
        results.append(result)
        if args.json:
            report.write_json(args.json, results, context)

    method = cpu.METHOD if args.device == "cpu" else gpu.METHOD
    print(report.markdown(results, peers), f"{method} {LEGEND}", sentence(facts), sep="\n\n")
    print(f"\nMeasured by `{command}`.")
    return 1 if any(result.failures for result in results) else 0


if __name__ == "__main__":
    sys.exit(main())
