"""The limits on what clients can make a front end hold, and for how long."""

from __future__ import annotations

import asyncio
from http import HTTPStatus
from typing import Self

from starlette.types import Receive

from tempra.serve.refusals import CLIENT_LEFT, RefusalError, busy
from tempra.serve.samples import Tensors
from tempra.serve.settings import Settings

# A connection's own buffers hold as much, so a request this small is not counted. Large uploads
# then cannot lock small requests out.
SMALL_BYTES = 2**16


def bytes_in(tensors: Tensors) -> int:
    return sum([array.nbytes for array in tensors.values()])


class InFlight:
    """The bytes of all requests and answers. They may pass the limit by one request at most."""

    def __init__(self, limit: int) -> None:
        self.limit, self.held = limit, 0


class Lease:
    """One request's part of what is in flight, until the end of its `with` block."""

    __slots__ = ("_counted", "_in_flight", "_size")

    def __init__(self, in_flight: InFlight) -> None:
        self._in_flight, self._size, self._counted = in_flight, 0, 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._in_flight.held -= self._counted

    def check_room(self, size: int) -> None:
        others = self._in_flight.held - self._counted
        if size > SMALL_BYTES and others >= self._in_flight.limit:
            raise busy(f"other requests hold {others:,} bytes, which is all of --max-in-flight")

    def add(self, size: int) -> None:
        self._size += size
        if self._size > SMALL_BYTES:
            self.check_room(self._size)
            self._in_flight.held += self._size - self._counted
            self._counted = self._size


async def read_body(
    headers: dict[bytes, bytes], receive: Receive, lease: Lease, settings: Settings
) -> bytearray:
    """Bytes count as they arrive, so a client that only announces a body holds nothing."""
    if (encoding := headers.get(b"content-encoding", b"identity").lower()) != b"identity":
        raise RefusalError(
            HTTPStatus.UNSUPPORTED_MEDIA_TYPE,
            f"the encoding {encoding.decode('latin-1')!r} is not supported; do not compress",
        )
    _check_size(announced := int(headers.get(b"content-length", 0)), settings)
    lease.check_room(announced)
    body = bytearray()
    try:
        async with asyncio.timeout(settings.transfer_timeout):
            while (message := await receive())["type"] == "http.request":
                chunk = message.get("body", b"")
                _check_size(len(body) + len(chunk), settings)
                lease.add(len(chunk))
                body += chunk
                if not message.get("more_body"):
                    return body
    except TimeoutError:
        raise RefusalError(
            HTTPStatus.REQUEST_TIMEOUT,
            f"only {len(body)} bytes of the body came in the {settings.transfer_timeout:g} s "
            "of --transfer-timeout",
        ) from None
    raise RefusalError(CLIENT_LEFT, "the client has left")


def _check_size(size: int, settings: Settings) -> None:
    if size > settings.max_body:
        raise RefusalError(
            HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
            f"the body is larger than this server's limit of {settings.max_body} bytes",
        )
