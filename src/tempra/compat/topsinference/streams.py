"""Streams. Their clients seldom look at a future, so `synchronize` raises what went wrong."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tempra


class PyStream(tempra.Stream):
    def __init__(self) -> None:
        super().__init__()
        self._first_failure: list[Exception] = []

    def submit(self, function: Callable[..., Any], /, *arguments: Any) -> Any:
        failure = self._first_failure  # Through `self`, the work would keep the stream alive.

        def watched() -> Any:
            try:
                return function(*arguments)
            except Exception as error:
                if not failure:
                    failure.append(error)
                raise

        return super().submit(watched)

    def synchronize(self) -> None:
        super().synchronize()
        if self._first_failure:
            raise self._first_failure.pop()
