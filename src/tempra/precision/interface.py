"""What this package needs from a back end and from the builder, which it does not import."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from tempra.graph.value import Value
from tempra.passes.rewrite import Rule
from tempra.passes.staging import Staged
from tempra.precision.formats import INT4
from tempra.program.engine_file import Durable
from tempra.program.records import Target

Passes: TypeAlias = Mapping[str, Sequence[Rule]]
Run: TypeAlias = Callable[[Mapping[str, Any]], Mapping[str, Any]]


class PrecisionSupport(Protocol):
    """The part of a back end that knows its targets' arithmetic."""

    def precisions_of(self, target: Target, /) -> tuple[str, ...]:
        """The precisions that the target multiplies in."""

    def why_slower(self, target: Target, product: Value, otherwise: str, /) -> str:
        """Why a product is no faster in 8 bits than in the precision `otherwise`, or ""."""


@dataclass(frozen=True)
class Hardware:
    """What one target multiplies in, and where that pays."""

    backend: PrecisionSupport
    target: Target

    def has(self, precision: str) -> bool:
        return precision == INT4 or precision in self.backend.precisions_of(self.target)

    def why_unsupported(self, precision: str) -> str:
        return "" if self.has(precision) else f"{self.target.name} does not multiply in {precision}"

    def why_slower(self, product: Value, precision: str, otherwise: str) -> str:
        if not self.has(precision):
            return ""
        return self.backend.why_slower(self.target, product, otherwise)

    def refusal_reason(self, product: Value, precision: str, otherwise: str) -> str:
        """Why a product should not multiply in an 8-bit precision, or "" if it should."""
        return self.why_unsupported(precision) or self.why_slower(product, precision, otherwise)


class TrialBuilder(Protocol):
    """Builds variants of a model, for calibration and for the accuracy budget."""

    @property
    def hardware(self) -> Hardware: ...

    @property
    def runs_here(self) -> bool:
        """Whether this machine runs the target. If it does not, trials run on its CPU."""

    @property
    def optimized(self) -> Callable[[Durable], Staged]:
        """Gives the model after the graph passes that come before quantization."""

    @property
    def compiled(self) -> Callable[[Durable], Run]:
        """Gives the `run` of an untuned engine."""

    @property
    def report(self) -> Callable[[str, int, int], None]:
        """Tells the caller about progress, and raises if the caller cancels the build."""

    def planned(self, durable: Durable) -> Durable:
        """The model with the precisions that a build would record for it."""
