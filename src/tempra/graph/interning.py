"""Hash-consing: equal expressions are one object, so comparing and hashing them is free."""

from __future__ import annotations

import threading
from typing import Any
from weakref import WeakValueDictionary

_instances: WeakValueDictionary[tuple[Any, ...], Any] = WeakValueDictionary()
_lock = threading.RLock()


class Interned(type):
    """The metaclass of immutable values that are built from positional, hashable arguments."""

    def __call__(cls, *fields: Any) -> Any:
        key = (cls, *fields)
        found = _instances.get(key)
        if found is None:
            with _lock:
                found = _instances.setdefault(key, super().__call__(*fields))
        return found
