"""A context variable for the recorder that is active while a plugin's function is traced."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Generic, TypeVar

from tempra.plugins.failures import PluginError

T = TypeVar("T")


class Ambient(Generic[T]):
    def __init__(self, complaint: str) -> None:
        self._current, self._complaint = ContextVar[T]("ambient"), complaint

    def get(self) -> T:
        try:
            return self._current.get()
        except LookupError:
            raise PluginError(self._complaint) from None

    @contextmanager
    def set_for(self, value: T) -> Iterator[None]:
        token = self._current.set(value)
        try:
            yield
        finally:
            self._current.reset(token)
