"""The machine as a whole: its devices, and an explicit start and end for those who want them."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from tempra.host import total_bytes
from tempra.runtime import claims, streams
from tempra.runtime.devices import CPU, Device
from tempra.runtime.recorder import recorded


@dataclass(frozen=True)
class DeviceInfo:
    name: str  # as `build`, `load` and `claim` take it
    model: str
    memory_bytes: int
    clusters: tuple[int, ...]  # how many cores or multiprocessors each has


@recorded
def devices() -> tuple[DeviceInfo, ...]:
    """The CPU, then each GPU that this process can use."""
    from tempra.runtime.drivers.cpu import host

    cpu = DeviceInfo("cpu", host.processor_name(), total_bytes(), CPU.cluster_sizes())
    gpus = (
        DeviceInfo(str(x), x.gpu().name, x.gpu().memory_bytes, x.cluster_sizes()) for x in _gpus()
    )
    return cpu, *gpus


@recorded
def init() -> None:
    """Start every device now, instead of at its first use."""
    import tempra.runtime.drivers.cpu  # noqa: F401 - importing it starts the linker

    for device in _gpus():
        with device.gpu():
            pass


@recorded
def finish() -> None:
    """Wait for all queued work, release every claim, and give back the GPU memory kept for reuse.

    Engines, streams and tensors stay usable, and `init` need not be called again.
    """
    streams.synchronize_all()
    claims.release_all()
    for device in _gpus():
        from tempra.runtime.drivers.cuda.memory import pool_of

        if (gpu := device.gpu()).is_started:
            with gpu:
                pool_of(gpu.ordinal).trim()


def _gpus() -> list[Device]:
    every = (Device("cuda", ordinal) for ordinal in itertools.count())
    return list(itertools.takewhile(lambda device: device.is_usable, every))
