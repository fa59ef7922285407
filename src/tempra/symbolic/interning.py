"""Hash-consing: equal expressions are one object, so comparing and hashing them is free.

Dead entries are swept out now and then. A `WeakValueDictionary` would run a callback for each, and
Python swallows a Ctrl-C that arrives in one.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

_LEAST_SWEPT = 2**14

_instances: dict[tuple[Any, ...], weakref.ref[Any]] = {}
_lock = threading.RLock()
_sweep_at = _LEAST_SWEPT
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)

if TYPE_CHECKING:
    from functools import cached_property as cached_property
else:

    class cached_property:  # noqa: N801
        """Python 3.11's own takes a lock, which is slow and which a forked child may inherit."""

        def __init__(self, compute: Callable[[Any], Any]) -> None:
            self._compute, self._name = compute, compute.__name__

        def __get__(self, instance: Any, owner: type) -> Any:
            if instance is None:
                return self
            return instance.__dict__.setdefault(self._name, self._compute(instance))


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
    """Drop dead entries, newest first, since a key keeps the older entries that it names alive."""
    global _sweep_at
    keys = list(_instances)
    while keys:
        if _instances[key := keys.pop()]() is None:
            del _instances[key]
    _sweep_at = max(2 * len(_instances), _LEAST_SWEPT)
