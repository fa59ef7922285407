"""What the generator needs to know about each generation of GPU."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from tempra.errors import InputError
from tempra.graph import primitives as p
from tempra.graph.value import Value
from tempra.program.records import Target
from tempra.symbolic import dims

REGISTERS = 2**16  # of a processor


@dataclass(frozen=True)
class Architecture:
    number: int
    processors: int  # on the best-known card; it steers choices, and is never relied on
    shared_bytes: int  # the most that one block can have
    # Whether it multiplies on the tensor cores that only sm_100 to sm_110 have. That code has run
    # nowhere, so it must be asked for, with NVIDIA's suffix for a card's own features: "sm_100a".
    uses_tcgen05: bool = False

    def shared_bytes_each(self, blocks_per_sm: int) -> int:
        """For the tiles of blocks that share a processor. The driver keeps 1 KiB for each."""
        return (self.shared_bytes + 1024) // blocks_per_sm - 1024 - 256

    def least_seconds(self, flops: int, moved_bytes: int, precision: str) -> float:
        """Roughly what the best card of this generation takes, bound by arithmetic or by memory."""
        is_narrow = precision not in ("float32", "float64")
        each_flops, each_bytes = (5e12, 22e9) if self.is_hopper_or_later else (2e12, 12e9)
        each_flops = each_flops if is_narrow else 3e11
        return max(flops / each_flops, moved_bytes / each_bytes) / self.processors

    @property
    def is_hopper_or_later(self) -> bool:
        """Whether it has TMA and programmatic dependent launch."""
        return self.number >= 90

    @property
    def has_wgmma(self) -> bool:
        """Whether a warpgroup can multiply in the background, as only Hopper's can."""
        return self.number == 90

    @property
    def has_fp8(self) -> bool:
        return self.number >= 89

    @property
    def has_fast_tf32(self) -> bool:
        """Whether three TF32 products beat one in FP32, as they do on data-centre cards."""
        return self.shared_bytes > 128 * 1024

    @property
    def has_wide_tensor_cores(self) -> bool:
        """Whether Triton can multiply TF32, BF16 and INT8 on its tensor cores."""
        return self.number >= 80


OLDEST = 75
# The number of processors on the best-known card of some generations.
_PROCESSORS = {75: 40, 80: 108, 86: 82, 87: 16, 89: 128, 90: 132, 110: 20, 120: 170, 121: 48}


def architecture_of(name: str) -> Architecture:
    """What follows from a compute capability. One that is new gets the limits of the smallest."""
    if (
        not (found := re.fullmatch(r"sm_([0-9]{2,3})(a?)", name))
        or (number := int(found[1])) < OLDEST
    ):
        raise InputError(
            f"Tempra cannot compile for the GPU {name!r}",
            hint=f"a target is a compute capability from sm_{OLDEST} on, such as 'sm_90'",
        )
    if number < 80:
        shared = 64
    elif number in (80, 87):
        shared = 163
    else:
        shared = 227 if 90 <= number < 120 else 99
    uses_tcgen05 = bool(found[2]) and 100 <= number < 120
    return Architecture(number, _PROCESSORS.get(number, 148), shared * 1024, uses_tcgen05)


def find_target(name: str) -> Target:
    gpu = architecture_of(name)
    return Target("cuda", f"sm_{gpu.number}{'a' * gpu.uses_tcgen05}")


def precisions_of(target: Target) -> tuple[str, ...]:
    gpu = architecture_of(target.name)
    wide = ["tf32", "bf16", "int8"] * gpu.has_wide_tensor_cores
    return "fp32", "fp16", *wide, *["fp8"] * gpu.has_fp8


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
