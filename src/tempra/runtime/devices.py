"""The names of devices, and their drivers, each of which is loaded at its first use."""

from __future__ import annotations

import functools
import glob
import importlib.util
import os
import re
from collections.abc import Mapping
from typing import NamedTuple

from tempra.errors import DeviceError, InputError, install
from tempra.program.records import Target
from tempra.runtime.drivers.interface import Driver, Executable
from tempra.runtime.execution.streaming import Residency
from tempra.runtime.forks import fork_barrier
from tempra.symbolic.dtypes import Array

# The signs of a card, of a Jetson, and of a card under WSL.
_GPU_FILES = ("/dev/nvidia[0-9]*", "/dev/nvgpu", "/usr/lib/wsl/lib/libcuda.so.1")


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

    @property
    def driver(self) -> Driver:
        """If the device cannot be used, the error says what is missing."""
        return _open(self)

    @property
    def is_usable(self) -> bool:
        try:
            return bool(self.driver)
        except DeviceError:
            return False

    def runs(self, target: Target) -> bool:
        return target.device == self.kind and self.is_usable and self.driver.runs(target)

    def link(
        self, residency: Residency, weights: Mapping[str, Array], threads: int | None
    ) -> Executable:
        return self.driver.link(residency, weights, threads)


CPU, FIRST_GPU = Device("cpu"), Device("cuda")


def is_gpu_present() -> bool:
    """Whether the system shows this process an NVIDIA GPU. It does not start CUDA to find out."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    return any(map(glob.glob, _GPU_FILES))


@functools.cache
def _open(device: Device) -> Driver:
    with fork_barrier:
        if device == CPU:
            from tempra.runtime.drivers.cpu.driver import CpuDriver

            return CpuDriver()
        if not importlib.util.find_spec("cuda") or not importlib.util.find_spec("cuda.bindings"):
            raise DeviceError(
                "running on a GPU needs the package cuda-bindings, which is not installed",
                hint=install("cuda") + ', or use device="cpu"',
            )
        from tempra.runtime.drivers.cuda.driver import CudaDriver

        return CudaDriver(device.ordinal)
