"""One front end: uvicorn, and gRPC beside it if that was asked for."""

from __future__ import annotations

import asyncio
import functools
import gc
import signal
import socket
from collections.abc import Callable
from typing import Any

import uvicorn

from tempra.serve.frontend.connections import TimedConnection
from tempra.serve.frontend.http import application
from tempra.serve.frontend.service import Service
from tempra.serve.settings import DRAIN_SECONDS

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_ACCEPTS_PER_PASS = 16
# A waiting request is about 100 objects, which are freed without the collector. With Python's
# default of 700, every ripple in the queue's length would start a collection.
_OBJECTS_BETWEEN_COLLECTIONS = 10_000


def shorten_gc_pauses() -> None:
    """The garbage collector stalls every request while it scans, so give it little to scan."""
    gc.collect()  # Garbage that is frozen is never freed.
    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)


class FrontEnd(uvicorn.Server):
    """`serve` runs until a stop signal, and then finishes the requests that were accepted."""

    def __init__(
        self,
        service: Service,
        grpc_address: str | None,
        on_ready: Callable[[], object],
        on_stop: Callable[[], object] = lambda: None,
    ) -> None:
        connection: Any = functools.partial(TimedConnection, service.settings.transfer_timeout)
        config = uvicorn.Config(
            application(service),
            http=connection,
            ws="none",
            lifespan="off",
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_graceful_shutdown=DRAIN_SECONDS,
        )
        super().__init__(config)
        self._service, self._grpc_address = service, grpc_address
        self._on_ready, self._on_stop = on_ready, on_stop
        self._grpc: Any = None
        for number in STOP_SIGNALS:  # uvicorn raises the signal again when it has finished.
            signal.signal(number, self.handle_exit)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        # libuv accepts one connection for each socket in a pass of the event loop. A busy loop
        # makes few passes, so new clients and health checks would wait in the kernel's backlog.
        copies = [x.dup() for x in sockets or () for _ in range(_ACCEPTS_PER_PASS - 1)]
        await super().startup([*(sockets or ()), *copies])
        if self._grpc_address:
            from tempra.serve.frontend.grpc_server import grpc_server

            self._grpc = grpc_server(self._service, self._grpc_address)
            await self._grpc.start()
        shorten_gc_pauses()
        self._on_ready()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._on_stop()
        others = [self._grpc.stop(DRAIN_SECONDS)] if self._grpc else []
        await asyncio.gather(super().shutdown(sockets), *others)
