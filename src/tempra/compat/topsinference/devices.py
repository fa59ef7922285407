"""Cards and claims on their clusters. With no GPU, card 0 is the CPU."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from typing import Self

import tempra
from tempra.compat.devices import current_device, has_gpu
from tempra.errors import DeviceError

ALL_CLUSTERS = -1

_held: dict[threading.Thread, DeviceHandle] = {}


class DeviceHandle:
    """A claim, from when it is made until it is released, or its `with` block ends."""

    def __init__(self, card_id: int = 0, cluster_ids: int | Iterable[int] = ALL_CLUSTERS) -> None:
        if card_id and not has_gpu():
            raise DeviceError(f"there is no card {card_id}", hint="with no GPU, card 0 is the CPU")
        clusters = list(cluster_ids) if isinstance(cluster_ids, Iterable) else [cluster_ids]
        name = f"cuda:{card_id}" if has_gpu() else "cpu"
        self._claim = tempra.claim(name, None if clusters == [ALL_CLUSTERS] else clusters)
        self._thread = threading.current_thread()
        _held[self._thread] = self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        release_device(self)


def device(card_id: int = 0, cluster_id: int | Iterable[int] = ALL_CLUSTERS) -> DeviceHandle:
    return DeviceHandle(card_id, cluster_id)


def release_device(handle: DeviceHandle) -> None:
    handle._claim.release()
    if _held.get(handle._thread) is handle:
        del _held[handle._thread]


def finish() -> None:
    tempra.finish()
    _held.clear()


def claimed_device() -> str:
    """The thread's own card, or else the main thread's."""
    held = _held.get(threading.current_thread()) or _held.get(threading.main_thread())
    return held._claim.device if held else current_device()
