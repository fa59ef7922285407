"""The socket between a front end and the process that holds the engines.

Both ends are Tempra's own, over a socket pair that nothing else can reach, so messages are pickled.
A message is a tuple whose first item is its kind, and may have tensors with it.
"""

from __future__ import annotations

import asyncio
import functools
import itertools
import pickle
import socket
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from tempra.serve.batcher import settle
from tempra.serve.frontend.limits import SMALL_BYTES, bytes_in
from tempra.serve.models import ModelHost
from tempra.serve.protocol.signature import DATATYPES, ModelSignature, bytes_of
from tempra.serve.refusals import RefusalError, busy
from tempra.serve.samples import Tensors

_LENGTH = struct.Struct("Q")
_DTYPES = {name: dtype for dtype, name in DATATYPES.items()}
_READ_BYTES = 2**20
_REPORT_SECONDS = 0.05  # Metrics are sent together, so that they do not cost a message each.
_NO_TENSORS: Tensors = {}
Handler = Callable[[tuple[Any, ...], Tensors], None]


class Channel:
    """What is sent in one pass of the event loop travels as one frame.

    A frame is a length, a pickled list of messages, and then the bytes of their large tensors.
    """

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer, self._loop = reader, writer, asyncio.get_running_loop()
        self._messages: list[Any] = []
        self._large: list[memoryview] = []

    @classmethod
    async def over(cls, end: socket.socket) -> Self:
        return cls(*await asyncio.open_unix_connection(sock=end, limit=_READ_BYTES))

    def send(self, *message: Any, tensors: Tensors = _NO_TENSORS) -> None:
        if not self._messages:
            self._loop.call_soon(self._flush)
        described = []
        for name, array in tensors.items():
            if (data := array.tobytes() if array.nbytes <= SMALL_BYTES else None) is None:
                self._large.append(bytes_of(array))
            described.append((name, DATATYPES[array.dtype], array.shape, data))
        self._messages.append((message, described))

    @property
    def unsent_bytes(self) -> int:
        return self._writer.transport.get_write_buffer_size()

    async def receive(self, handle: Handler) -> None:
        """Handle each message, until the other end closes or dies."""
        try:
            while True:
                await self._receive_frame(handle)
        except (asyncio.IncompleteReadError, ConnectionError):
            self._writer.close()

    async def close(self) -> None:
        self._writer.close()
        await asyncio.gather(self._writer.wait_closed(), return_exceptions=True)

    def _flush(self) -> None:
        if not self._writer.is_closing():
            pickled = pickle.dumps(self._messages)
            self._writer.writelines([_LENGTH.pack(len(pickled)), pickled, *self._large])
        self._messages, self._large = [], []

    async def _receive_frame(self, handle: Handler) -> None:
        (size,) = _LENGTH.unpack(await self._reader.readexactly(_LENGTH.size))
        for message, described in pickle.loads(await self._reader.readexactly(size)):
            tensors = {}
            for name, datatype, shape, data in described:
                tensors[name] = array = np.ndarray(shape, _DTYPES[datatype], data)
                if data is None:
                    await self._read_into(bytes_of(array))
            handle(message, tensors)

    async def _read_into(self, memory: memoryview) -> None:
        for start in range(0, len(memory), _READ_BYTES):
            part = memory[start : start + _READ_BYTES]
            part[:] = await self._reader.readexactly(len(part))


class RemoteModels:
    """A front end's side of the link. `receive` must be running."""

    def __init__(self, channel: Channel, signatures: Mapping[str, ModelSignature]) -> None:
        self._channel, self.signatures = channel, signatures
        self._numbers = itertools.count()
        self._pending: dict[int, asyncio.Future[Any]] = {}
        self._unreported: list[tuple[str, int, float]] = []
        self._is_linked = True

    def submit(self, model: str, feeds: Tensors, outputs: Sequence[str]) -> asyncio.Future[Tensors]:
        return self._ask("infer", model, outputs, tensors=feeds)

    def answered(self, model: str, status: int, seconds: float) -> None:
        if not self._unreported:
            asyncio.get_running_loop().call_later(_REPORT_SECONDS, self._report)
        self._unreported.append((model, status, seconds))

    async def scrape(self) -> bytes:
        self._report()
        return await self._ask("scrape")

    async def receive(self) -> None:
        """Deliver answers, until the engines' process is gone."""
        await self._channel.receive(self._deliver)
        self._is_linked = False
        while self._pending:
            settle(self._pending.popitem()[1], busy("the server has stopped"))

    def _deliver(self, message: tuple[Any, ...], tensors: Tensors) -> None:
        kind, number, value = message
        if answer := self._pending.pop(number, None):
            settle(answer, tensors if kind == "results" else value)

    def _ask(self, kind: str, *arguments: Any, tensors: Tensors = _NO_TENSORS) -> asyncio.Future:
        if not self._is_linked:
            raise busy("the server has stopped")
        number = next(self._numbers)
        self._pending[number] = answer = asyncio.get_running_loop().create_future()
        answer.add_done_callback(functools.partial(self._cancel_if_pending, number))
        self._channel.send(kind, number, *arguments, tensors=tensors)
        return answer

    def _cancel_if_pending(self, number: int, _: object) -> None:
        if self._pending.pop(number, None):
            self._channel.send("cancel", number)

    def _report(self) -> None:
        self._channel.send("answered", self._unreported)
        self._unreported = []


async def serve_link(
    channel: Channel, host: ModelHost, max_in_flight: int, on_ready: Callable[[], object]
) -> None:
    """The engines' side of the link, until its front end is gone."""
    pending: dict[int, asyncio.Future[Tensors]] = {}

    def reply(number: int, answer: asyncio.Future[Tensors]) -> None:
        del pending[number]
        if answer.cancelled():
            return
        if refusal := answer.exception():
            channel.send("value", number, refusal)
        elif channel.unsent_bytes >= max_in_flight and bytes_in(answer.result()) > SMALL_BYTES:
            channel.send("value", number, busy("other answers hold all of --max-in-flight"))
        else:
            channel.send("results", number, None, tensors=answer.result())

    def handle(message: tuple[Any, ...], feeds: Tensors) -> None:
        match message:
            case "infer", number, model, outputs:
                try:
                    pending[number] = host.submit(model, feeds, outputs)
                    pending[number].add_done_callback(functools.partial(reply, number))
                except RefusalError as refusal:
                    channel.send("value", number, refusal)
            case "answered", requests:
                for request in requests:
                    host.answered(*request)
            case "cancel", number if number in pending:
                pending[number].cancel()
            case "scrape", number:
                channel.send("value", number, host.metrics.text())
            case ("ready",):
                on_ready()

    await channel.receive(handle)
    for answer in pending.values():
        answer.cancel()
