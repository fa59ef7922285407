"""A forked child has only one of its parent's threads, so locks that the others held stay locked.

Tempra's own locks are replaced in the child. For the locks of other code, the fork waits instead.
"""

from __future__ import annotations

import os
import sys
import threading
import weakref
from contextlib import ExitStack
from typing import Protocol

# Hold this while importing a driver or decoding a program, which take locks that are not ours.
fork_barrier = threading.RLock()


class Resettable(Protocol):
    def _after_fork(self) -> None: ...


_watched: weakref.WeakSet[Resettable] = weakref.WeakSet()
reset_after_fork = _watched.add
_forking = threading.local()


def _before() -> None:
    _forking.locks = locks = ExitStack()
    locks.enter_context(fork_barrier)
    # llvmlite holds one lock during each call, so with it LLVM is not copied half-way through one.
    if library := getattr(sys.modules.get("llvmlite.binding.ffi"), "lib", None):
        locks.enter_context(library._lock)


def _release() -> None:
    if locks := vars(_forking).pop("locks", None):
        locks.close()


def _in_child() -> None:
    _release()
    for item in list(_watched):
        item._after_fork()


os.register_at_fork(before=_before, after_in_parent=_release, after_in_child=_in_child)
