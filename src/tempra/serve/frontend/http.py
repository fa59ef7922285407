"""The HTTP routes, as an ASGI application."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from http import HTTPStatus
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Lifespan, Receive, Scope, Send

from tempra.serve.frontend.limits import SMALL_BYTES, Lease, read_body
from tempra.serve.frontend.service import Service
from tempra.serve.protocol import rest
from tempra.serve.protocol.signature import SERVER_METADATA, Inference, ModelSignature, bytes_of
from tempra.serve.refusals import CLIENT_LEFT, RefusalError, refusal_for
from tempra.serve.samples import Tensors

_HEADER_LENGTH = rest.HEADER_LENGTH.encode()
_REFUSAL_HEADERS: dict[int, dict[str, str]] = {
    HTTPStatus.UNAUTHORIZED: {"WWW-Authenticate": "Bearer"},
    HTTPStatus.REQUEST_TIMEOUT: {"Connection": "close"},
    HTTPStatus.SERVICE_UNAVAILABLE: {"Retry-After": "1"},
}
_CHUNK_BYTES = 2**18
_QUICK_BYTES, _QUICK_NUMBERS = 2**12, 2**10  # JSON below these sizes need not wait for its turn.
_WATCH_AFTER_SECONDS = 0.01


def application(service: Service, lifespan: Lifespan | None = None) -> Starlette:
    def guarded(path: str, endpoint: Callable[[Request], Awaitable[Response]]) -> Route:
        async def checked(request: Request) -> Response:
            service.authorize(request.headers.get("authorization", "").encode("latin-1"))
            return await endpoint(request)

        return Route(path, checked)

    def about_model(path: str, describe: Callable[[ModelSignature], Any]) -> Route:
        async def endpoint(request: Request) -> Response:
            return JSONResponse(describe(_signature(service, request.scope)))

        return guarded(path, endpoint)

    async def server_metadata(request: Request) -> Response:
        return JSONResponse(SERVER_METADATA)

    async def scrape(request: Request) -> Response:
        return Response(await service.models.scrape(), media_type=CONTENT_TYPE_LATEST)

    async def refused(request: Request, error: Any) -> Response:
        if isinstance(error, HTTPException):
            return JSONResponse({"error": error.detail}, error.status_code, error.headers)
        return refusal_response(error)

    routes = []
    for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
        routes += [
            Route(f"{model}/infer", _InferEndpoint(service), methods=["POST"]),
            about_model(f"{model}/ready", lambda x: {"name": x.name, "ready": True}),
            about_model(f"{model}/config", lambda x: x.config),
            about_model(model, lambda x: x.metadata),
        ]
    routes += [
        guarded("/v2", server_metadata),
        Route("/v2/health/live", JSONResponse({"live": True}), methods=["GET"]),
        Route("/v2/health/ready", JSONResponse({"ready": True}), methods=["GET"]),
        guarded("/metrics", scrape),
    ]
    handlers: Any = dict.fromkeys([HTTPException, RefusalError], refused)
    return Starlette(routes=routes, exception_handlers=handlers, lifespan=lifespan)


def refusal_response(refusal: RefusalError) -> Response:
    headers = _REFUSAL_HEADERS.get(refusal.status)
    return JSONResponse({"error": refusal.message}, refusal.status, headers)


def _signature(service: Service, scope: Scope) -> ModelSignature:
    return service.signature(scope["path_params"]["name"], scope["path_params"].get("version", ""))


class _InferEndpoint:
    """Plain ASGI, so that it can stream an answer and costs a small request little."""

    def __init__(self, service: Service) -> None:
        self._service = service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, began, headers = self._service, time.perf_counter(), dict(scope["headers"])
        model, status, refusal = None, CLIENT_LEFT, None
        try:
            service.authorize(headers.get(b"authorization", b""))
            signature = _signature(service, scope)
            model = signature.name
            await service.admit()
            with Lease(service.in_flight) as lease:
                body = await read_body(headers, receive, lease, service.settings)
                with _CancelOnDisconnect(receive) as client:
                    inference = await self._read(signature, headers, body, lease)
                    results = await service.infer(model, inference, lease)
                    answer = await self._answer(model, inference, results, lease)
                    status = await self._send(*answer, send, client)
        except Exception as error:  # noqa: BLE001 - every failure becomes an answer
            refusal = refusal_for(error)
            status = refusal.status
        finally:
            if model is not None:
                service.models.answered(model, status, time.perf_counter() - began)
        if refusal:
            await refusal_response(refusal)(scope, receive, send)

    async def _read(
        self, signature: ModelSignature, headers: dict[bytes, bytes], body: bytearray, lease: Lease
    ) -> Inference:
        length = headers.get(_HEADER_LENGTH)
        if length is None and len(body) > _QUICK_BYTES:
            await self._service.take_turn()
        header_length = None if length is None else length.decode("latin-1")
        return await self._service.read(
            rest.read_request(signature, body, header_length, lease.add)
        )

    async def _answer(
        self, model: str, inference: Inference, results: Tensors, lease: Lease
    ) -> tuple[list[tuple[bytes, bytes]], Iterable[bytes], bool]:
        """The headers, the pieces of the body, and whether making those takes time."""
        text = rest.write_answer(model, inference, results)
        tensors = [bytes_of(results[name]) for name in inference.in_binary]
        numbers = sum([x.size for name, x in results.items() if name not in inference.in_binary])
        if numbers <= _QUICK_NUMBERS:
            pieces = list(text)
        elif not tensors:  # Text is several times the size of its tensors, so it is streamed.
            return [(b"content-type", b"application/json")], text, True
        else:  # A header gives the text's length, so all of it must be made first.
            pieces = await self._collected(text, lease)
        text_size = sum(map(len, pieces))
        size = text_size + sum(map(len, tensors))
        headers = [(b"content-length", b"%d" % size)]
        if tensors:
            headers.append((b"content-type", b"application/octet-stream"))
            headers.append((_HEADER_LENGTH, b"%d" % text_size))
        else:
            headers.append((b"content-type", b"application/json"))
        if size <= SMALL_BYTES:
            return headers, [b"".join([*pieces, *tensors])], False
        return headers, _in_chunks([*pieces, *tensors]), True

    async def _collected(self, text: Iterable[bytes], lease: Lease) -> list[bytes]:
        pieces, size = [], 0
        for piece in text:
            if (size := size + len(piece)) > self._service.settings.max_in_flight:
                reason = "the answer's JSON is larger than --max-in-flight; ask for it in binary"
                raise RefusalError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, reason)
            lease.add(len(piece))
            pieces.append(piece)
            await self._service.take_turn()
        return pieces

    async def _send(
        self,
        headers: list[tuple[bytes, bytes]],
        pieces: Iterable[bytes],
        is_long: bool,
        send: Send,
        client: _CancelOnDisconnect,
    ) -> int:
        """Returns the status for the metrics."""
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        if is_long:
            try:
                async with asyncio.timeout(self._service.settings.transfer_timeout) as deadline:
                    for piece in pieces:
                        await send({"type": "http.response.body", "body": piece, "more_body": True})
                        await self._without_counting(deadline)
            except TimeoutError:  # The server closes a connection whose answer is left unfinished.
                return HTTPStatus.REQUEST_TIMEOUT.value
        client.stop_watching()
        await send({"type": "http.response.body", "body": b"" if is_long else b"".join(pieces)})
        return 200

    async def _without_counting(self, deadline: asyncio.Timeout) -> None:
        """Wait for a turn. That is the server's delay, so it does not use up the client's time."""
        began, end = time.monotonic(), deadline.when()
        deadline.reschedule(None)
        await self._service.take_turn()
        deadline.reschedule(end and end + time.monotonic() - began)


def _in_chunks(buffers: Iterable[bytes | memoryview]) -> Iterator[bytes]:
    for buffer in buffers:
        for start in range(0, len(buffer), _CHUNK_BYTES):
            yield bytes(buffer[start : start + _CHUNK_BYTES])


class _CancelOnDisconnect:
    """Ends its `with` block early if the client leaves.

    Watching takes a task of its own, so it starts only once a request has had to wait.
    """

    def __init__(self, receive: Receive) -> None:
        self._receive, self._has_left = receive, False

    def __enter__(self) -> _CancelOnDisconnect:
        self._task: Any = asyncio.current_task()
        self._watcher: asyncio.TimerHandle | asyncio.Task[None] | None
        self._watcher = asyncio.get_running_loop().call_later(_WATCH_AFTER_SECONDS, self._start)
        return self

    def __exit__(self, kind: type | None, *_: object) -> bool:
        self.stop_watching()
        return self._has_left and kind is asyncio.CancelledError and self._task.uncancel() == 0

    def stop_watching(self) -> None:
        """ASGI also reports a disconnect once the answer is complete."""
        if self._watcher:
            self._watcher.cancel()
            # A cancelled task's traceback refers to this object. Such cycles would pile up until
            # a full garbage collection, which stalls the event loop.
            self._watcher = None

    def _start(self) -> None:
        self._watcher = asyncio.create_task(self._watch())

    async def _watch(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self._has_left = True
        self._task.cancel()
