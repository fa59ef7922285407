"""The server as one process, on uvicorn."""

from __future__ import annotations

import signal
import socket
from collections.abc import Callable, Mapping

import uvicorn

from tempra.api import Engine
from tempra.errors import InputError
from tempra.serve.app import Service
from tempra.serve.settings import Settings

Announce = Callable[[str, Mapping[str, str]], None]  # the URL, and how each model is batched

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
DRAIN_SECONDS = 60  # after which a shutdown stops waiting for slow clients


def serve_here(
    engines: Mapping[str, Engine], settings: Settings, host: str, port: int, announce: Announce
) -> None:
    """Serve until a stop signal, and then finish the requests that were accepted."""
    service = Service(engines, settings)

    class Server(uvicorn.Server):
        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            service.stop_waiting()
            await super().shutdown(sockets)

    server = Server(
        uvicorn.Config(
            service.app(),
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            ws="none",
            timeout_graceful_shutdown=DRAIN_SECONDS,
        )
    )
    with listen(host, port) as listener:
        for number in STOP_SIGNALS:  # uvicorn raises the signal again when it has finished
            signal.signal(number, server.handle_exit)
        announce(url_of(host, listener.getsockname()[1]), service.batching)
        server.run([listener])


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise InputError(
            f"cannot listen on {url_of(host, port)}: {error.strerror}",
            hint="choose another --host or --port; port 0 takes any that is free",
        ) from error


def url_of(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
