"""The errors that a user can cause. `assert` is for Tempra's own bugs."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

MOST_CHOICES = 40  # that a hint lists


class Error(Exception):
    """The base of every error that a user can cause: what is wrong, where, and what to do."""

    code = "error"  # the kind of error, which never changes from release to release

    def __init__(self, message: str, *, hint: str = "") -> None:
        super().__init__(message)
        self.message, self.hint = message, hint

    def __str__(self) -> str:
        return f"{self.message}\n  {self.hint}" if self.hint else self.message


class ModelError(Error):
    """The model is damaged, breaks the rules of ONNX, or uses something that Tempra lacks."""

    code = "model"


class ShapeError(Error):
    """Shapes do not fit each other, or do not fit the engine."""

    code = "shape"


class InputError(Error):
    """An argument or a feed has the wrong name, type or value."""

    code = "input"


class EngineFileError(Error):
    """An engine or cache file cannot be read or written."""

    code = "file"


class DeviceError(Error):
    """The device is missing, or failed."""

    code = "device"


class CancelledBuildError(Error):
    """The caller's progress callback asked for the build to stop."""

    code = "cancelled"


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
    return f"choose from {listed(names, MOST_CHOICES)}" if names else "there are none"


def listed(names: Sequence[str], most: int = 10) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + more


def install(extra: str) -> str:
    """A hint with the line that installs one of Tempra's extras."""
    return f'run pip install "tempra[{extra}]"'
