"""What the `cpu` and `gpu` commands time, and what came of it."""

import argparse
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import tempra
from benchmarks.measuring import arguments
from benchmarks.measuring.reference import TOLERANCES, worst_error
from benchmarks.models import MODELS
from benchmarks.models.files import EXPORTERS, exported
from benchmarks.models.model import Model, Sizes, Tensors

TEMPRA = "Tempra"
PROFILE_SECONDS = 1


@dataclass(frozen=True)
class Case:
    name: str
    folder: Path
    device: str
    precision: str
    batch: int
    threads: int | None = None
    exporter: str = EXPORTERS[0]
    build_options: dict[str, Any] = field(default_factory=dict)

    @property
    def model(self) -> Model:
        return MODELS[self.name]

    @property
    def path(self) -> Path:
        """The ONNX file, which is exported if it is missing."""
        return exported(self.folder, self.name, self.exporter, self.batch)

    @property
    def sizes(self) -> Sizes:
        return self.model.sizes(self.batch)

    def feeds(self) -> Tensors:
        return self.model.feeds(self.sizes)

    def build(self, **options: Any) -> tuple["tempra.Engine", float]:
        """The engine, and the seconds that it took to build."""
        path, began = self.path, time.perf_counter()
        engine = tempra.build(
            path,
            device=self.device,
            precision=self.precision,
            threads=self.threads,
            cache=False,
            **self.build_options,
            **{"profiles": self.model.profiles(self.sizes)} | options,
        )
        return engine, time.perf_counter() - began

    def saved_engine(self, folder: Path, *, is_fixed: bool = False) -> Path:
        """The file, which is built if it is missing. A fixed engine takes no other sizes."""
        path = folder / f"{self.name}-{self.exporter}-{self.batch}{'-fixed' * is_fixed}.engine"
        if not path.exists():
            exact = {"profiles": [{name: (size,) * 3 for name, size in self.sizes.items()}]}
            self.build(**exact if is_fixed else {})[0].save(path)
        return path

    def error(self, actual: Tensors, expected: Tensors) -> float:
        return worst_error(self.model.compared(actual), self.model.compared(expected))

    def kernel_profile(self, engine: "tempra.Engine") -> list[dict[str, Any]]:
        """Each kernel's time, tactic, nodes, bytes and flops, as `tempra bench --profile` gives."""
        from tempra.tools.bench.profiling import profile_kernels
        from tempra.tools.bench.timing import TimingPlan

        kernels, _ = profile_kernels(engine, self.feeds(), TimingPlan(seconds=PROFILE_SECONDS))
        return [*map(asdict, kernels)]

    def __str__(self) -> str:
        threads = f", {self.threads} thread{'s' * (self.threads > 1)}" if self.threads else ""
        return f"{self.name}, batch {self.batch}{threads}"


@dataclass
class Result:
    """Times and failures are keyed by runner: Tempra, or a peer."""

    case: Case
    milliseconds: dict[str, float] = field(default_factory=dict)
    rounds: dict[str, list[float]] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    error: float | None = None
    build_seconds: float | None = None
    kernels: list[dict[str, Any]] | None = None

    def record_error(self, error: float, peer_error: float = 0) -> None:
        self.error, tolerance = error, max(TOLERANCES[self.case.precision], peer_error)
        if error > tolerance:
            self.failures[TEMPRA] = f"relative error {error:.1e} is above {tolerance:.0e}"

    @property
    def speedup(self) -> float | None:
        """The fastest peer's time over Tempra's. A wrong answer earns none."""
        peers = [time for runner, time in self.milliseconds.items() if runner != TEMPRA]
        if not peers or TEMPRA in self.failures:
            return None
        return min(peers) / self.milliseconds[TEMPRA]


def add_case_arguments(parser: argparse.ArgumentParser, rounds: int) -> None:
    arguments.add_models(parser)
    arguments.add_build_options(parser)
    arguments.add_timeout(parser)
    add, count = parser.add_argument, {"type": arguments.positive, "metavar": "N"}
    add("--batches", nargs="+", **count, help="default: each model's own")
    add("--exporter", choices=EXPORTERS, default=EXPORTERS[0], help="for the zoo")
    add("--rounds", **count, default=rounds, help="default: %(default)s")
    add("--no-peers", action="store_true", help="check and time Tempra alone")
    add("--json", type=Path, metavar="FILE", help="also write the results here, after each case")
    add("--profile", action="store_true", help="add the time of each kernel to the JSON file")


def chosen_cases(
    args: argparse.Namespace, device: str, precision: str, threads: int | None = None
) -> Iterator[Case]:
    if args.profile and not args.json:
        raise SystemExit("--profile needs --json FILE, to which it adds")
    for name in arguments.chosen_models(args):
        model, options = MODELS[name], arguments.build_options(args)
        for batch in (model.is_batched and args.batches) or model.batches[device]:
            yield Case(name, args.folder, device, precision, batch, threads, args.exporter, options)
