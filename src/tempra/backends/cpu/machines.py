"""The processors that code is generated for. `docs/targets.md` says where each one has run."""

from __future__ import annotations

import platform
from dataclasses import KW_ONLY, dataclass, replace

from tempra.errors import DeviceError, InputError, choose_from
from tempra.host import processor_features
from tempra.program.records import Target


@dataclass(frozen=True)
class Machine:
    """What decides the shape of the code, and the instructions that it may use."""

    lanes: int  # floats in a vector register
    tiles: tuple[tuple[int, int], ...]  # the register tiles of products, as rows by vectors
    cache: int  # bytes of private cache that a core can be counted on to have
    features: tuple[str, ...]  # by LLVM's names
    _: KW_ONLY
    has_vnni: bool = False
    has_sdot: bool = False
    has_bfloat16: bool = False

    @property
    def fetch_cost(self) -> int:
        """How many vector FMAs a core does while one vector arrives from memory."""
        return 40 if self.lanes == 16 else 16

    @property
    def is_arm(self) -> bool:
        return "neon" in self.features

    @property
    def architecture(self) -> str:
        return "aarch64" if self.is_arm else "x86_64"

    @property
    def converts_halves(self) -> bool:
        return self.is_arm or "f16c" in self.features

    @property
    def multiplies_bytes(self) -> bool:
        """Whether one instruction adds four products of bytes to each 32-bit sum."""
        return self.has_vnni or self.has_sdot


_SSE4 = ("sse4.2", "popcnt")
_AVX2 = (*_SSE4, "avx2", "fma", "f16c", "bmi", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512vl", "avx512bw", "avx512dq")
_VNNI = (*_AVX512, "avx512vnni")
_BF16 = (*_VNNI, "avx512bf16")

# A tile's sums, one row of the right operand and one element of the left must fit the registers.
# There are 32 with AVX-512 and NEON, and otherwise 16. Without FMA, a product needs one more.
_AVX2_TILES = ((4, 3), (6, 2))
_AVX512_TILES = ((6, 4), (8, 3), (8, 2))
_NEON_TILES = ((4, 4), (6, 3), (8, 2))

# The best comes first.
MACHINES = {
    "avx512_bf16": Machine(16, _AVX512_TILES, 2**20, _BF16, has_vnni=True, has_bfloat16=True),
    "avx512_vnni": Machine(16, _AVX512_TILES, 2**20, _VNNI, has_vnni=True),
    "avx512": Machine(16, _AVX512_TILES, 2**20, _AVX512),
    "avx2_vnni": Machine(8, _AVX2_TILES, 2**19, (*_AVX2, "avxvnni"), has_vnni=True),
    "avx2": Machine(8, _AVX2_TILES, 2**19, _AVX2),
    "sse4": Machine(4, ((4, 2),), 2**18, _SSE4),
    "neon_dot": Machine(4, _NEON_TILES, 2**19, ("neon", "dotprod"), has_sdot=True),
    "neon": Machine(4, _NEON_TILES, 2**19, ("neon",)),
}
# What every supported processor of an architecture runs.
BASELINES = {"x86_64": MACHINES["sse4"], "aarch64": MACHINES["neon"]}


def find_target(name: str | None) -> Target:
    """The target of that name, or else the best one for this host."""
    if name is None:
        name = _best_here()
    if name not in MACHINES:
        raise InputError(f"there is no CPU target {name!r}", hint=choose_from(name, MACHINES))
    return Target("cpu", name, MACHINES[name].features)


def machine_of(target: Target) -> Machine:
    """The name gives the shapes and the features give the instructions, so tests can mix them."""
    return replace(MACHINES[target.name], features=target.features)


def _best_here() -> str:
    for name, machine in MACHINES.items():
        if processor_features().issuperset(machine.features):
            return name
    raise DeviceError(
        f"Tempra cannot generate code for this {platform.machine()} processor",
        hint="it needs x86-64 with SSE4.2, or 64-bit ARM",
    )
