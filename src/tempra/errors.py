"""The errors that a user can cause. `assert` is for Tempra's own bugs."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class Error(Exception):
    """The base of every error that a user can cause: what is wrong, where, and what to do."""

    def __init__(self, message: str, *, hint: str = "") -> None:
        super().__init__(message)
        self.message, self.hint = message, hint

    def __str__(self) -> str:
        return f"{self.message}\n  {self.hint}" if self.hint else self.message


class ModelError(Error):
    """The model is damaged, breaks the rules of ONNX, or uses something that Tempra lacks."""


class ShapeError(Error):
    """Shapes do not fit each other, or do not fit the engine."""


class InputError(Error):
    """An argument or a feed has the wrong name, type or value."""


class EngineFileError(Error):
    """An engine or cache file cannot be read or written."""


class DeviceError(Error):
    """The device is missing, or failed."""


@contextmanager
def located(place: str) -> Iterator[None]:
    """Say where in the user's model or files any error raised inside arose."""
    try:
        yield
    except Error as error:
        error.message = f"{place}: {error.message}"
        error.args = (error.message,)
        raise


def choose_from(wrong: object, known: Iterable[str]) -> str:
    """A hint that offers the nearest known name, or else all of them."""
    names = list(known)
    if nearest := difflib.get_close_matches(str(wrong), names, n=1):
        return f"did you mean {nearest[0]!r}?"
    return f"choose from {', '.join(map(repr, names))}" if names else "there are none"
