"""A forked child has only one of its parent's threads, so what the others held must be let go."""

from __future__ import annotations

import os
import weakref
from typing import Protocol


class Resettable(Protocol):
    def _after_fork(self) -> None: ...


_watched: weakref.WeakSet[Resettable] = weakref.WeakSet()
reset_after_fork = _watched.add


def _reset_all() -> None:
    for item in list(_watched):
        item._after_fork()


os.register_at_fork(after_in_child=_reset_all)
