"""Running programs on the host's processor."""

from tempra.runtime.cpu.executable import CpuExecutable
from tempra.runtime.cpu.host import runs_here

__all__ = ["CpuExecutable", "runs_here"]
