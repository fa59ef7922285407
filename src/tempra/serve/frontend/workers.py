"""Several front ends, each in a process of its own, that feed the engines of this one."""

from __future__ import annotations

import asyncio
import logging
import multiprocessing
import socket
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.process import BaseProcess

import uvloop

from tempra.errors import Error
from tempra.serve.frontend.link import Channel, RemoteModels, serve_link
from tempra.serve.frontend.server import STOP_SIGNALS, FrontEnd, shorten_gc_pauses
from tempra.serve.frontend.service import Service
from tempra.serve.models import ModelHost
from tempra.serve.protocol.signature import ModelSignature
from tempra.serve.settings import Settings

log = logging.getLogger("tempra")


class Supervisor:
    """Starts a front end for each listening socket, and replaces any that dies."""

    def __init__(
        self,
        host: ModelHost,
        settings: Settings,
        listeners: Sequence[socket.socket],
        grpc_address: str | None,
        on_ready: Callable[[], object],
    ) -> None:
        self._host, self._settings, self._on_ready = host, settings, on_ready
        self._listeners, self._grpc_address = listeners, grpc_address
        self._processes: dict[socket.socket, BaseProcess] = {}
        self._starting, self._is_stopping = set(listeners), False

    async def serve(self) -> None:
        """Until a stop signal, and then until every front end has finished its requests."""
        for number in STOP_SIGNALS:
            asyncio.get_running_loop().add_signal_handler(number, self._stop)
        shorten_gc_pauses()
        if not all(await asyncio.gather(*map(self._keep_running, self._listeners))):
            raise Error("a front end could not start", hint="its own error is printed above")

    async def _keep_running(self, listener: socket.socket) -> bool:
        """Returns False if a front end died before it was ready, as its successor would too."""
        while not self._is_stopping:
            was_ready, status = await self._run_front_end(listener)
            if self._is_stopping:
                break
            if not was_ready:
                self._stop()
                return False
            log.warning("a front end ended with status %s, and is being replaced", status)
        return True

    async def _run_front_end(self, listener: socket.socket) -> tuple[bool, int | None]:
        ours, theirs = socket.socketpair()
        arguments = (theirs, listener, self._grpc_address, self._host.signatures, self._settings)
        process = multiprocessing.get_context("spawn").Process(target=_front_end, args=arguments)
        with theirs:
            process.start()
        self._processes[listener], is_ready = process, False

        def on_ready() -> None:
            nonlocal is_ready
            is_ready = True
            if self._starting == {listener}:
                self._on_ready()
            self._starting.discard(listener)

        await serve_link(
            await Channel.over(ours), self._host, self._settings.max_in_flight, on_ready
        )
        await asyncio.to_thread(process.join)
        return is_ready, process.exitcode

    def _stop(self) -> None:
        self._is_stopping = True
        self._host.stop_waiting()
        for listener, process in self._processes.items():
            listener.close()
            process.terminate()


def _front_end(
    link: socket.socket,
    listener: socket.socket,
    grpc_address: str | None,
    signatures: Mapping[str, ModelSignature],
    settings: Settings,
) -> None:
    async def serve() -> None:
        channel = await Channel.over(link)
        models = RemoteModels(channel, signatures)
        server = FrontEnd(Service(models, settings), grpc_address, lambda: channel.send("ready"))
        # If the engines' process is killed, its front ends must not go on holding the port.
        receiving = asyncio.create_task(models.receive())
        receiving.add_done_callback(lambda _: setattr(server, "should_exit", True))
        await server.serve([listener])
        await channel.close()

    uvloop.run(serve())
