"""Which thread may use which clusters of a device. Each process keeps its own account."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterable
from numbers import Integral
from typing import Self

from tempra.errors import DeviceError, InputError
from tempra.runtime.devices import Device
from tempra.runtime.drivers.interface import Share
from tempra.runtime.recorder import recorded

_claims: list[Claim] = []
_lock = threading.Lock()
submitter = threading.local()  # A stream's worker sets `thread` to the one that queued its work.


class Claim:
    """Clusters of a device that one thread has for itself, until they are released."""

    def __init__(self, device: Device, clusters: tuple[int, ...], count: int) -> None:
        self.device, self.clusters = str(device), clusters
        self._place, self._count, self._holder = device, count, caller()

    def __repr__(self) -> str:
        return f"<tempra.Claim: {self}>"

    def __str__(self) -> str:
        return f"thread {self._holder.name!r} holds clusters {list(self.clusters)} of {self.device}"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def release(self) -> None:
        """From any thread. Releasing it again does nothing."""
        with _lock:
            if self in _claims:
                _claims.remove(self)


@recorded
def claim(device: str = "cpu", clusters: int | Iterable[int] | None = None) -> Claim:
    """Keep some clusters of a device, by default all, for the runs of the calling thread.

    A thread with no claim shares the main thread's, or else uses the clusters that are left.
    """
    place = Device.named(device)
    count = len(place.driver.cluster_sizes())
    new = Claim(place, _numbers(clusters, place, count), count)
    with _lock:
        for held in _claims_on(place):
            if held._holder is new._holder or set(held.clusters) & set(new.clusters):
                raise DeviceError(
                    f"cannot claim clusters {list(new.clusters)} of {place}: {held}",
                    hint="a cluster has one holder, and a thread one claim on each device",
                )
        _claims.append(new)
    return new


def share_of(device: Device) -> Share:
    """What the calling thread may use now."""
    if not _claims or not (held := _claims_on(device)):
        return None
    by_holder, count = {x._holder: x for x in held}, held[0]._count
    if own := by_holder.get(caller()) or by_holder.get(threading.main_thread()):
        return own.clusters if len(own.clusters) < count else None
    if left := tuple(n for n in range(count) if not any(n in x.clusters for x in held)):
        return left
    raise DeviceError(
        f"no cluster of {device} is left for thread {caller().name!r}: "
        + ", and ".join(map(str, held)),
        hint="release a claim, or leave a cluster unclaimed",
    )


def release_all() -> None:
    with _lock:
        _claims.clear()


def caller() -> threading.Thread:
    return getattr(submitter, "thread", None) or threading.current_thread()


def _claims_on(device: Device) -> list[Claim]:
    return [x for x in _claims.copy() if x._place == device]


def _numbers(clusters: int | Iterable[int] | None, device: Device, count: int) -> tuple[int, ...]:
    if clusters is None:
        return tuple(range(count))
    given = list(clusters) if isinstance(clusters, Iterable) else [clusters]
    if not given or not all(isinstance(n, Integral) and n in range(count) for n in given):
        raise InputError(
            f"{clusters!r} are not clusters of {device}", hint=f"choose from {[*range(count)]}"
        )
    return tuple(sorted(set(map(int, given))))


def _forget() -> None:
    global _lock
    _lock = threading.Lock()
    _claims.clear()


os.register_at_fork(after_in_child=_forget)
