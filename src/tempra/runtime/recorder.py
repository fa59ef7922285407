"""Collect the errors of every thread in one place, for programs that check for them later."""

from __future__ import annotations

import copy
import functools
import threading
from collections.abc import Callable, Iterator
from typing import ParamSpec, Self, TypeVar

from tempra.errors import Error, InputError
from tempra.runtime.forks import reset_after_fork

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_recorders: list[ErrorRecorder] = []


class ErrorRecorder:
    """Keeps each error that a call to Tempra raises, in any thread, until it is closed.

    The errors are still raised. It is a sequence of `tempra.Error`, each with a `code` and a
    `message`. Once it holds `capacity` of them it drops later ones, and sets `has_overflowed`.
    """

    def __init__(self, capacity: int = 256) -> None:
        if not isinstance(capacity, int) or capacity < 1:
            raise InputError(f"capacity must be a whole number from 1 up, not {capacity!r}")
        self.capacity, self.has_overflowed = capacity, False
        self._errors: list[Error] = []
        self._lock = threading.Lock()
        _recorders.append(self)
        reset_after_fork(self)

    def __len__(self) -> int:
        return len(self._errors)

    def __getitem__(self, index: int) -> Error:
        return self._errors[index]

    def __iter__(self) -> Iterator[Error]:
        return iter(self._errors.copy())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def clear(self) -> None:
        with self._lock:
            self._errors, self.has_overflowed = [], False

    def close(self) -> None:
        """Stop recording. What was recorded stays."""
        with self._lock:
            if self in _recorders:
                _recorders.remove(self)

    def _after_fork(self) -> None:
        self._lock = threading.Lock()

    def _add(self, error: Error) -> None:
        with self._lock:
            if len(self._errors) < self.capacity:
                self._errors.append(copy.copy(error))  # A copy has no traceback to hold tensors.
            else:
                self.has_overflowed = True


def recorded(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Marks a public call. An error that passes through several of them is recorded once."""

    @functools.wraps(function)
    def call(*arguments: _Arguments.args, **options: _Arguments.kwargs) -> _Result:
        try:
            return function(*arguments, **options)
        except Error as error:
            if not vars(error).get("_is_recorded"):
                for recorder in _recorders.copy():
                    recorder._add(error)
                vars(error)["_is_recorded"] = True
            raise

    return call
