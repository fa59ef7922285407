"""The machine as a whole: its devices, and an explicit start and end for those who want them."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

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
    return tuple(
        DeviceInfo(str(x), x.driver.model, x.driver.total_bytes(), x.driver.cluster_sizes())
        for x in _usable()
    )


@recorded
def init() -> None:
    """Start every device now, instead of at its first use."""
    for device in _usable():
        with device.driver:
            pass


@recorded
def synchronize(device: str) -> None:
    """Wait for all the work on a device, including that of other libraries."""
    Device.named(device).driver.synchronize()


@recorded
def finish() -> None:
    """Wait for all queued work, release every claim, and give back the GPU memory kept for reuse.

    Engines, streams and tensors stay usable, and `init` need not be called again.
    """
    streams.synchronize_all()
    claims.release_all()
    for device in _usable():
        device.driver.trim()


def _usable() -> list[Device]:
    gpus = (Device("cuda", ordinal) for ordinal in itertools.count())
    return [CPU, *itertools.takewhile(lambda device: device.is_usable, gpus)]
