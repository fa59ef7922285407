"""Limits on an HTTP connection itself, which uvicorn lacks and an application cannot set."""

from __future__ import annotations

import asyncio
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MOST_HEAD_BYTES = 2**16
_GRACE_SECONDS = 1  # The application's own time-out comes first, since it can give a reason.


class TimedConnection(HttpToolsProtocol):
    """It is closed if a request takes too long to arrive, or the client stops reading."""

    def __init__(self, transfer_timeout: float, **options: Any) -> None:
        super().__init__(**options)
        self._seconds = transfer_timeout + _GRACE_SECONDS
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._is_mid_request, self._head_bytes = False, 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_timer("reading")

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        for name in list(self._timers):
            self._stop_timer(name)

    def data_received(self, data: bytes) -> None:
        # The parser's callbacks below clear these once a head or a whole request has come.
        self._is_mid_request = True
        self._head_bytes += len(data)
        super().data_received(data)
        if self._head_bytes > MOST_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The headers are larger than {MOST_HEAD_BYTES} bytes.")
        elif self._is_mid_request:
            self._start_timer("reading")

    def on_message_begin(self) -> None:
        self._is_mid_request = True
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._is_mid_request = False
        self._stop_timer("reading")
        super().on_message_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._start_timer("writing")

    def resume_writing(self) -> None:
        super().resume_writing()
        self._stop_timer("writing")

    def _start_timer(self, name: str) -> None:
        if name not in self._timers:
            self._timers[name] = self.loop.call_later(self._seconds, self.transport.abort)

    def _stop_timer(self, name: str) -> None:
        if timer := self._timers.pop(name, None):
            timer.cancel()
