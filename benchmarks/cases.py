"""What is timed, and what came of it."""

import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tempra
from benchmarks.reference import TOLERANCES
from benchmarks.zoo import MODELS, Sizes, Tensors, profile

TEMPRA = "Tempra"


@dataclass(frozen=True)
class Case:
    model: str
    path: Path
    device: str
    batch: int
    threads: int | None
    build_options: dict[str, Any]

    @property
    def precision(self) -> str:
        return "fp32" if self.device == "cpu" else "fp16"

    @property
    def sizes(self) -> Sizes:
        return MODELS[self.model].sizes(self.batch)

    @property
    def conditions(self) -> str:
        threads = f", {self.threads} thread{'s' * (self.threads > 1)}" if self.threads else ""
        return f"batch {self.batch}{threads}"

    def feeds(self) -> Tensors:
        return MODELS[self.model].feeds(self.sizes)

    def build(self, **options: Any) -> tuple["tempra.Engine", float]:
        """The engine, and the seconds that it took to build."""
        began = time.perf_counter()
        engine = tempra.build(
            self.path,
            device=self.device,
            precision=self.precision,
            threads=self.threads,
            profiles=[profile(self.sizes)],
            **self.build_options,
            **options,
        )
        return engine, time.perf_counter() - began

    def __str__(self) -> str:
        return f"{self.model}, {self.conditions}"


@dataclass
class Result:
    """Times and failures are keyed by runner: Tempra, or a peer."""

    case: Case
    milliseconds: dict[str, float] = field(default_factory=dict)
    rounds: dict[str, list[float]] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    error: float | None = None
    build_seconds: float | None = None

    def record_error(self, error: float) -> None:
        self.error, tolerance = error, TOLERANCES[self.case.precision]
        if error > tolerance:
            self.failures[TEMPRA] = f"relative error {error:.1e} is above {tolerance:.0e}"

    @property
    def speedup(self) -> float | None:
        """The fastest peer's time over Tempra's. A wrong answer earns none."""
        peers = [time for runner, time in self.milliseconds.items() if runner != TEMPRA]
        if not peers or TEMPRA in self.failures:
            return None
        return min(peers) / self.milliseconds[TEMPRA]
