"""Noticing that a module's weights have changed, without reading them at each call.

A tensor's version counter misses writes through `.data`, which is how adapters are merged and
averages are updated. So each storage is marked as copy-on-write instead. PyTorch clears that mark
at any access that may write, and since the storage has no other owner, it copies nothing.
"""

from __future__ import annotations

import logging
import threading
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash

log = logging.getLogger("tempra")

_is_marked = torch._C._is_cow_tensor
_OWN_USES = 2  # A storage is used by its tensor, and by the Python object through which we ask.

_marking = threading.Lock()
_marks = 0  # This counts the marks that all watchers have set, since graphs may share a weight.


def _address_and_offset(tensor: torch.Tensor) -> tuple[int, int]:
    return torch._C._data_address(tensor), tensor.storage_offset()


# `data_ptr` counts as a write. Older releases lack the quicker of these two.
_address = getattr(torch.Tensor, "const_data_ptr", _address_and_offset)


class WeightWatcher:
    """Remembers the contents of some tensors, as an engine has them."""

    def __init__(self, count: int) -> None:
        self._marks_seen, self._has_warned = -1, False
        self._addresses: list[Any] = []
        self._states: list[Any] = [None] * count
        self._digests: list[int | None] = [None] * count
        self._storages: list[weakref.ref[torch.UntypedStorage]] = []

    def are_untouched(self, weights: Sequence[torch.Tensor]) -> bool:
        return (
            all(map(_is_marked, weights))
            and self._marks_seen == _marks
            and self._addresses == [*map(_address, weights)]
        )

    def changed(self, weights: Sequence[torch.Tensor]) -> list[int]:
        """The places of those whose contents differ from the last time that this was asked."""
        found = []
        with _marking:
            for place, tensor in enumerate(weights):
                state = _mark(tensor), _address(tensor)
                if state[0] is None or state != self._states[place]:
                    digest = xxhash.xxh3_128_intdigest(bytes_of(tensor).data)
                    if digest != self._digests[place]:
                        found.append(place)
                    self._states[place], self._digests[place] = state, digest
            self._marks_seen, self._addresses = _marks, [*map(_address, weights)]
        self._storages = [weakref.ref(tensor.untyped_storage()) for tensor in weights]
        if not self._has_warned and (shared := sum(mark is None for mark, _ in self._states)):
            self._has_warned = True
            log.warning(
                "%d weight(s) may share memory with NumPy or another process, so every call reads "
                "them, which is slow\n  give each its own with `weight.data = weight.data.clone()`",
                shared,
            )
        return found

    @property
    def is_abandoned(self) -> bool:
        """Whether some of the weights have been freed."""
        return any(storage() is None for storage in self._storages)


def bytes_of(tensor: torch.Tensor) -> np.ndarray:
    """A copy on the host. Exporting the tensor's own memory would clear its mark."""
    copy = tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
    return copy.reshape(-1).view(torch.uint8).numpy()


def _mark(tensor: torch.Tensor) -> int | None:
    """The number of its storage's mark, or None if something but PyTorch could write to it."""
    global _marks
    storage = tensor.untyped_storage()
    if _is_marked(tensor) and hasattr(storage, "_tempra_mark"):
        return storage._tempra_mark
    if not storage.resizable():  # Its memory came from elsewhere, or was once given to NumPy.
        if _is_private_file(torch._C._data_address(tensor)):
            storage._swap_data_ptr_(storage.clone())
        elif torch._C._storage_Use_Count(storage._cdata) > _OWN_USES:
            return None
    try:
        torch._lazy_clone(tensor.detach())
    except RuntimeError:  # The memory belongs to a NumPy array, or is shared between processes.
        return None
    storage._tempra_mark = _marks = _marks + 1
    return _marks


def _is_private_file(address: int) -> bool:
    """Checkpoints are often mapped so. Such memory cannot be marked, but can be moved."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, permissions, _, _, inode = line.split()[:5]
        start, end = (int(x, 16) for x in span.split("-"))
        if start <= address < end:
            return permissions.endswith("p") and inode != "0"
    return False
