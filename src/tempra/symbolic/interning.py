"""Hash-consing: equal expressions are one object, so comparing and hashing them is free.

Dead entries are swept out now and then. A `WeakValueDictionary` would run a callback for each, and
Python swallows a Ctrl-C that arrives in one.
"""

from __future__ import annotations

import threading
import weakref
from typing import Any

_LEAST_SWEPT = 2**14

_instances: dict[tuple[Any, ...], weakref.ref[Any]] = {}
_lock = threading.RLock()
_sweep_at = _LEAST_SWEPT


class Interned(type):
    """The metaclass of immutable values that are built from positional, hashable arguments."""

    def __call__(cls, *fields: Any) -> Any:
        key = (cls, *fields)
        if (reference := _instances.get(key)) and (found := reference()) is not None:
            return found
        with _lock:
            if not (reference := _instances.get(key)) or (found := reference()) is None:
                _instances[key] = weakref.ref(found := super().__call__(*fields))
            if len(_instances) > _sweep_at:
                _sweep()
        return found


def _sweep() -> None:
    """The newest first, since a dead entry's key is what keeps its older parts alive."""
    global _sweep_at
    keys = list(_instances)
    while keys:
        if _instances[key := keys.pop()]() is None:
            del _instances[key]
    _sweep_at = max(2 * len(_instances), _LEAST_SWEPT)
