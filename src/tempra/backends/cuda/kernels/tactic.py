"""A tactic is one way to write a kernel: a template with its tile sizes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from tempra.backends.cuda.triton.writer import Writer
from tempra.symbolic.dims import Dim

Size = Callable[[Dim], int]  # the sizes at which tactics are ranked


class Release(IntEnum):
    """When a block lets the next kernel's blocks start, in programmatic dependent launch.

    Those then do their set-up early. But they also take the processors that are free by then,
    which may spread them unevenly, so only timing can tell what is best.
    """

    USUAL = 0  # where its template does, which is mostly before the epilogue
    AFTER_WAIT = 1  # once the previous kernel has finished
    AT_START = 2

    def __repr__(self) -> str:
        return self.name.lower()


@dataclass(frozen=True, kw_only=True)
class Tactic(ABC):
    warps: int
    stages: int = 1  # how many rounds of a loop's loads are in flight
    release: Release = Release.USUAL  # It is an argument, so it needs no binary of its own.

    @property
    def is_gluon(self) -> bool:
        return False

    @property
    def registers(self) -> int | None:
        """The most that a thread may start with."""
        return None

    @abstractmethod
    def write(self, kernel: Any, out: Writer) -> Dim:
        """Write the kernel's body, and give its number of blocks."""


def power_of_two_above(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()


def power_of_two_below(number: int) -> int:
    return 1 << max(number, 1).bit_length() - 1
