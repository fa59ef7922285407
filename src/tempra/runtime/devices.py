"""Which devices there are, and which programs they run. Each device's driver loads on first use."""

from __future__ import annotations

import importlib.util
import re
from collections.abc import Mapping
from dataclasses import dataclass

from tempra.errors import DeviceError, InputError
from tempra.graph.dtypes import Array
from tempra.plan.program import Program, Target
from tempra.runtime.context import Executable


@dataclass(frozen=True)
class Device:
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

    def gpu_target(self) -> Target:
        """What this GPU runs. If it cannot be used, the error says what is missing."""
        if not importlib.util.find_spec("cuda") or not importlib.util.find_spec("cuda.bindings"):
            raise DeviceError(
                "running on a GPU needs the package cuda-bindings, which is not installed",
                hint='install Tempra with its "cuda" extra, or use device="cpu"',
            )
        from tempra.runtime.cuda.gpu import open_gpu

        return open_gpu(self.ordinal).target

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
        from tempra.runtime.cpu import runs_here

        return runs_here(target)

    def link(
        self, program: Program, weights: Mapping[str, Array], threads: int | None
    ) -> Executable:
        if self.kind == "cuda":
            from tempra.runtime.cuda.executable import CudaExecutable

            return CudaExecutable(program, weights, self.ordinal)
        from tempra.runtime.cpu import CpuExecutable

        return CpuExecutable(program, weights, threads)


CPU, FIRST_GPU = Device("cpu"), Device("cuda")
