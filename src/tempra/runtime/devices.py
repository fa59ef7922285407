"""Which devices there are, and which programs they run. Each device's driver loads on first use."""

from __future__ import annotations

import functools
import importlib.util
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from tempra.errors import DeviceError, InputError, install
from tempra.program.plugin_call import plugin_calls
from tempra.program.records import Target
from tempra.runtime.drivers.interface import Executable
from tempra.runtime.execution.streaming import Residency
from tempra.symbolic.dtypes import Array

if TYPE_CHECKING:
    from tempra.runtime.drivers.cuda.gpu import Gpu

MOST_CLUSTERS = 8


class Device(NamedTuple):
    kind: str  # "cpu" or "cuda"
    ordinal: int = 0

    @staticmethod
    def named(name: str) -> Device:
        parts = re.fullmatch(r"cpu|cuda(?::(\d{1,4}))?", str(name).strip().lower())
        if not parts:
            raise InputError(
                f"there is no device {name!r}", hint='choose "cpu", "cuda" or "cuda:N"'
            )
        return Device(parts[0].partition(":")[0], int(parts[1] or 0))

    def __str__(self) -> str:
        return self.kind if self.kind == "cpu" else f"{self.kind}:{self.ordinal}"

    def gpu(self) -> Gpu:
        """If it cannot be used, the error says what is missing."""
        return _open_gpu(self.ordinal)

    def gpu_target(self) -> Target:
        return self.gpu().target

    def cluster_sizes(self) -> tuple[int, ...]:
        """How many cores or multiprocessors each cluster has."""
        if self.kind == "cuda":
            return tuple(group.sm.smCount for group in self.gpu().clusters(MOST_CLUSTERS))
        from tempra.runtime.drivers.cpu.host import core_clusters

        return tuple(map(len, core_clusters(MOST_CLUSTERS)))

    def free_bytes(self) -> int:
        from tempra.host import free_bytes

        return self.gpu().free_bytes() if self.kind == "cuda" else free_bytes()

    @property
    def is_usable(self) -> bool:
        try:
            return self.kind == "cpu" or bool(self.gpu_target())
        except DeviceError:
            return False

    def runs(self, target: Target) -> bool:
        if target.device != self.kind or not self.is_usable:
            return False
        if self.kind == "cuda":
            return target == self.gpu_target()
        from tempra.runtime.drivers.cpu import runs_here

        return runs_here(target)

    def link(
        self, residency: Residency, weights: Mapping[str, Array], threads: int | None
    ) -> Executable:
        if any(plugin_calls(residency.program.script)):
            from tempra.runtime.execution.plugin_calls import make_plugins

            make_plugins(residency.program, self)
        if self.kind == "cuda":
            from tempra.runtime.drivers.cuda.executable import CudaExecutable

            return CudaExecutable(residency, weights, self.gpu())
        from tempra.runtime.drivers.cpu import CpuExecutable

        return CpuExecutable(residency, weights, threads)


@functools.cache
def _open_gpu(ordinal: int) -> Gpu:
    if not importlib.util.find_spec("cuda") or not importlib.util.find_spec("cuda.bindings"):
        raise DeviceError(
            "running on a GPU needs the package cuda-bindings, which is not installed",
            hint=install("cuda") + ', or use device="cpu"',
        )
    from tempra.runtime.drivers.cuda.gpu import open_gpu

    return open_gpu(ordinal)


CPU, FIRST_GPU = Device("cpu"), Device("cuda")
