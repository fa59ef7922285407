"""What the generator needs to know about each generation of GPU."""

from __future__ import annotations

from dataclasses import dataclass

from tempra.errors import InputError, choose_from
from tempra.plan.program import Target


@dataclass(frozen=True)
class Architecture:
    number: int
    processors: int  # on the best-known card; it steers choices, and is never relied on
    shared_bytes: int  # the most that one block can have

    def shared_bytes_each(self, residents: int) -> int:
        """For the tiles of blocks that share a processor. The driver keeps 1 KiB for each."""
        return (self.shared_bytes + 1024) // residents - 1024 - 256

    @property
    def is_hopper_or_later(self) -> bool:
        """Whether it has the tensor copy engine, and can overlap a kernel with the one before."""
        return self.number >= 90

    @property
    def has_fp8(self) -> bool:
        return self.number >= 89


ARCHITECTURES = {
    f"sm_{architecture.number}": architecture
    for architecture in (
        Architecture(80, 108, 163 * 1024),
        Architecture(86, 82, 99 * 1024),
        Architecture(89, 128, 99 * 1024),
        Architecture(90, 132, 227 * 1024),
        Architecture(100, 148, 227 * 1024),
        Architecture(120, 170, 99 * 1024),
    )
}


def find_target(name: str) -> Target:
    if name not in ARCHITECTURES:
        raise InputError(
            f"Tempra cannot compile for the GPU {name!r}", hint=choose_from("", ARCHITECTURES)
        )
    return Target("cuda", name)
