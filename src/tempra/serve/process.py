"""The server on this machine: its ports, its engines and its front ends."""

from __future__ import annotations

import functools
import socket
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager

import uvloop

from tempra.api import Engine
from tempra.errors import InputError
from tempra.serve.frontend.server import FrontEnd
from tempra.serve.frontend.service import Service
from tempra.serve.frontend.workers import Supervisor
from tempra.serve.models import ModelHost
from tempra.serve.settings import Settings

# It is told the URL, gRPC's address if there is one, and how each model is batched.
Announce = Callable[[str, str | None, Mapping[str, str]], None]

_BACKLOG = 2048


def serve_here(
    engines: Mapping[str, Engine],
    settings: Settings,
    host: str,
    port: int,
    announce: Announce,
    *,
    grpc_port: int | None = None,
    workers: int = 1,
) -> None:
    """Serve until a stop signal, and then finish the requests that were accepted."""
    models = ModelHost(engines, settings)
    with ExitStack() as stack:
        # With a socket each, the kernel spreads connections evenly over the front ends.
        port = free_port(host, port, "--port")
        listeners = [
            stack.enter_context(_bound(host, port, "--port", is_shared=workers > 1))
            for _ in range(workers)
        ]
        for listener in listeners:
            listener.listen(_BACKLOG)
        grpc_address = None
        if grpc_port is not None:
            grpc_port = free_port(host, grpc_port, "--grpc-port")
            stack.enter_context(_bound(host, grpc_port, "--grpc-port", is_shared=True))
            grpc_address = address_of(host, grpc_port)
        url = f"http://{address_of(host, port)}"
        on_ready = functools.partial(announce, url, grpc_address, models.batching)

        async def serve() -> None:
            if workers > 1:
                await Supervisor(models, settings, listeners, grpc_address, on_ready).serve()
            else:
                service = Service(models, settings)
                await FrontEnd(service, grpc_address, on_ready, models.stop_waiting).serve(
                    listeners
                )
            await models.close()

        uvloop.run(serve())


def free_port(host: str, port: int, flag: str) -> int:
    """The port, or any if it is 0. A shared socket would silently join another server's."""
    with _bound(host, port, flag, is_shared=False) as probe:
        return int(probe.getsockname()[1])


def address_of(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


@contextmanager
def _bound(host: str, port: int, flag: str, *, is_shared: bool) -> Iterator[socket.socket]:
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, is_shared)
        if listener.family == socket.AF_INET6:
            listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, True)
        try:
            listener.bind((host, port))
        except OSError as error:
            raise InputError(
                f"cannot listen on {address_of(host, port)}: {error.strerror}",
                hint=f"choose another --host or {flag}; port 0 takes any that is free",
            ) from error
        yield listener
