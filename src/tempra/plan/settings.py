"""The build settings, which an engine keeps so that it can be rebuilt."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from tempra.plan.program import Profile


@dataclass(frozen=True)
class Settings:
    precision: str
    profiles: tuple[Profile, ...]  # each gives every free dimension of the model its range
    optimization_level: int
    skipped_rewrites: tuple[str, ...] = ()

    def as_json(self) -> dict[str, Any]:
        return asdict(self)

    @staticmethod
    def from_json(given: Mapping[str, Any]) -> Settings:
        profiles = tuple({name: tuple(span) for name, span in p.items()} for p in given["profiles"])
        skipped = tuple(given.get("skipped_rewrites", ()))
        return Settings(given["precision"], profiles, given["optimization_level"], skipped)
