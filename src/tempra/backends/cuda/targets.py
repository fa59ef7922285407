"""What the generator needs to know about each generation of GPU."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tempra.errors import InputError, choose_from
from tempra.graph import primitives as p
from tempra.graph.value import Value
from tempra.program.records import Target
from tempra.symbolic import dims


@dataclass(frozen=True)
class Architecture:
    number: int
    processors: int  # on the best-known card; it steers choices, and is never relied on
    shared_bytes: int  # the most that one block can have

    def shared_bytes_each(self, blocks_per_sm: int) -> int:
        """For the tiles of blocks that share a processor. The driver keeps 1 KiB for each."""
        return (self.shared_bytes + 1024) // blocks_per_sm - 1024 - 256

    @property
    def is_hopper_or_later(self) -> bool:
        """Whether it has TMA and programmatic dependent launch."""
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


def precisions_of(target: Target) -> tuple[str, ...]:
    return "fp32", "tf32", "fp16", "bf16", "int8", *["fp8"] * ARCHITECTURES[target.name].has_fp8


def packs_tightly(windows: Sequence[p.Window], channels: int) -> bool:
    """Whether two rows by two columns of an 8-bit image make one aligned vector."""
    steps = [(window.stride, window.dilation) for window in windows]
    return channels <= 4 and steps == [(2, 1), (2, 1)]


def why_slower(target: Target, product: Value, otherwise: str) -> str:
    """Why a product gains nothing from 8 bits, if so. Tensor cores take 32 of those at a time."""
    if not isinstance(product.op, p.Conv):
        return ""
    channels = dims.typical(product.inputs[1].shape[1])
    if product.op.groups > 1 and channels < 8:
        return "groups of few channels are limited by memory, not by arithmetic"
    if channels < 8 and otherwise != "fp32" and not packs_tightly(product.op.windows, channels):
        return "so few channels would be padded to as many bytes as they have in half precision"
    return ""
