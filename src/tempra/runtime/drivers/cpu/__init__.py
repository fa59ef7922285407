"""Running programs on the host's processor."""

from tempra.runtime.drivers.cpu.host import runs_here

__all__ = ["runs_here"]
