"""The HTTP routes, as an ASGI application. It is given its engines, and never loads any."""

from __future__ import annotations

import asyncio
import functools
import hmac
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from tempra._version import __version__
from tempra.api import Engine
from tempra.errors import InputError, ShapeError, choose_from, located
from tempra.serve.batcher import Batcher, BusyError
from tempra.serve.metrics import Metrics
from tempra.serve.protocol import HEADER_LENGTH, Signature
from tempra.serve.samples import find_samples
from tempra.serve.settings import Settings
from tempra.tools.facades.machine import check_runnable

log = logging.getLogger("tempra")

Endpoint = Callable[[Request], Awaitable[Response]]

_CLIENT_LEFT = 499


class Service:
    def __init__(
        self, engines: Mapping[str, Engine], settings: Settings, replica: str = ""
    ) -> None:
        self._settings, self._metrics = settings, Metrics(replica)
        self._models: dict[str, tuple[Signature, Batcher]] = {}
        self.batching: dict[str, str] = {}  # for each model, how it is batched and why
        for name, engine in engines.items():
            with located(name):
                signature = Signature(name, engine)
                check_runnable(engine)  # now, not at the first request
                samples, self.batching[name] = find_samples(
                    engine, settings.batch_dimension, settings.max_batch
                )
            batcher = Batcher(engine, samples, settings, functools.partial(self._metrics.ran, name))
            self._metrics.watch_queue(name, batcher.waiting)
            self._models[name] = signature, batcher

    def app(self) -> Starlette:
        routes = []
        for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
            routes += [
                Route(f"{model}/infer", self._guarded(self._infer), methods=["POST"]),
                Route(f"{model}/ready", self._guarded(self._model_ready)),
                Route(model, self._guarded(self._model_metadata)),
            ]
        routes += [
            Route("/v2", self._guarded(_server_metadata)),
            Route("/v2/health/live", JSONResponse({"live": True}), methods=["GET"]),
            Route("/v2/health/ready", JSONResponse({"ready": True}), methods=["GET"]),
            Route("/metrics", self._guarded(self._scrape)),
        ]
        return Starlette(
            routes=routes,
            exception_handlers={HTTPException: lambda request, error: refusal(error)},
            lifespan=self._lifespan,
        )

    def stop_waiting(self) -> None:
        for _, batcher in self._models.values():
            batcher.stop_waiting()

    @asynccontextmanager
    async def _lifespan(self, app: Starlette) -> AsyncIterator[None]:
        yield
        for _, batcher in self._models.values():
            await asyncio.to_thread(batcher.close)

    def _guarded(self, endpoint: Endpoint) -> Endpoint:
        if (token := self._settings.token) is None:
            return endpoint

        async def checked(request: Request) -> Response:
            scheme, _, given = request.headers.get("authorization", "").partition(" ")
            is_right = hmac.compare_digest(given.strip().encode("latin-1"), token.encode())
            if scheme.lower() != "bearer" or not is_right:
                reason = "send the server's token as 'Authorization: Bearer TOKEN'"
                raise HTTPException(401, reason, {"WWW-Authenticate": "Bearer"})
            return await endpoint(request)

        return checked

    def _model(self, request: Request) -> tuple[Signature, Batcher]:
        name, version = request.path_params["name"], request.path_params.get("version", "1")
        if name not in self._models:
            raise HTTPException(
                404, f"there is no model {name!r}; {choose_from(name, self._models)}"
            )
        if version != "1":
            raise HTTPException(404, f"{name!r} has only version 1, not {version!r}")
        return self._models[name]

    async def _model_metadata(self, request: Request) -> Response:
        return JSONResponse(self._model(request)[0].metadata)

    async def _model_ready(self, request: Request) -> Response:
        return JSONResponse({"name": self._model(request)[0].name, "ready": True})

    async def _scrape(self, request: Request) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def _infer(self, request: Request) -> Response:
        began, (signature, batcher) = time.perf_counter(), self._model(request)
        try:
            batcher.check_room()  # before a body is read in vain
            inference = signature.read(
                await self._body(request), request.headers.get(HEADER_LENGTH)
            )
            results = await asyncio.wrap_future(batcher.submit(inference.feeds))
            response = _answer(*signature.write(inference, results))
        except Exception as error:  # noqa: BLE001 - every failure becomes an answer
            response = refusal(error)
        self._metrics.answered(signature.name, response.status_code, time.perf_counter() - began)
        return response

    async def _body(self, request: Request) -> bytes:
        if (encoding := request.headers.get("content-encoding", "identity")).lower() != "identity":
            raise HTTPException(415, f"the encoding {encoding!r} is not supported; do not compress")
        limit, chunks, size = self._settings.max_body, [], 0
        if int(request.headers.get("content-length", 0)) <= limit:
            async for chunk in request.stream():
                if (size := size + len(chunk)) > limit:
                    break
                chunks.append(chunk)
            else:
                return b"".join(chunks)
        raise HTTPException(413, f"the body is larger than this server's limit of {limit} bytes")


def refusal(error: Exception) -> Response:
    match error:
        case HTTPException():
            return JSONResponse({"error": error.detail}, error.status_code, error.headers)
        case BusyError():
            return JSONResponse({"error": f"{error}; try again"}, 503, {"Retry-After": "1"})
        case InputError() | ShapeError():
            return JSONResponse(
                {"error": "; ".join(filter(None, [error.message, error.hint]))}, 400
            )
        case ClientDisconnect():
            return Response(status_code=_CLIENT_LEFT)
    log.error("a request failed", exc_info=error)
    return JSONResponse({"error": f"the server failed: {error}"}, 500)


async def _server_metadata(request: Request) -> Response:
    return JSONResponse(
        {"name": "tempra", "version": __version__, "extensions": ["binary_tensor_data"]}
    )


def _answer(header: bytes, tensors: list[bytes]) -> Response:
    if not tensors:
        return Response(header, media_type="application/json")
    headers = {HEADER_LENGTH: str(len(header))}
    return Response(b"".join([header, *tensors]), 200, headers, "application/octet-stream")
