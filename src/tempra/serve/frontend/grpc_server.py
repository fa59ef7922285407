"""The protocol's gRPC form, on the same event loop and the same queues as HTTP."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from tempra.errors import InputError
from tempra.serve.frontend.limits import Lease, bytes_in
from tempra.serve.frontend.service import Service
from tempra.serve.protocol import protobufs
from tempra.serve.protocol.protobufs import MESSAGES
from tempra.serve.protocol.signature import SERVER_METADATA, ModelSignature
from tempra.serve.refusals import CLIENT_LEFT, RefusalError, refusal_for

_CODES: dict[int, Any] = {
    HTTPStatus.BAD_REQUEST: grpc.StatusCode.INVALID_ARGUMENT,
    HTTPStatus.UNAUTHORIZED: grpc.StatusCode.UNAUTHENTICATED,
    HTTPStatus.NOT_FOUND: grpc.StatusCode.NOT_FOUND,
    HTTPStatus.REQUEST_TIMEOUT: grpc.StatusCode.DEADLINE_EXCEEDED,
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE: grpc.StatusCode.RESOURCE_EXHAUSTED,
    HTTPStatus.SERVICE_UNAVAILABLE: grpc.StatusCode.UNAVAILABLE,
    HTTPStatus.GATEWAY_TIMEOUT: grpc.StatusCode.DEADLINE_EXCEEDED,
}
_MOST_MESSAGE_BYTES = 2**31 - 2**20
_MOST_DETAIL = 1000  # Clients refuse a status whose encoded text passes 8 kB.
_SLOW_UPLOAD_SECONDS = 0.5
_ONLY_UNCOMPRESSED = 1


def grpc_server(service: Service, address: str) -> Any:
    """A server that is bound and not yet started. Several processes may share its port."""
    options = {
        "grpc.max_receive_message_length": min(service.settings.max_body, _MOST_MESSAGE_BYTES),
        "grpc.compression_enabled_algorithms_bitset": _ONLY_UNCOMPRESSED,
        "grpc.so_reuseport": 1,
    }
    server = grpc.aio.server(options=list(options.items()))
    server.add_generic_rpc_handlers([_Methods(service).handler()])
    server.add_insecure_port(address)
    return server


class _Methods:
    """Every method is declared as a stream in both directions, which is the same on the wire.

    The server then decides when a message is read, and knows when an answer has been taken.
    """

    def __init__(self, service: Service) -> None:
        self._service = service

    def handler(self) -> Any:
        def healthy(_: Any) -> Any:
            return MESSAGES["Flag"](value=True)

        def model_ready(request: Any) -> Any:
            is_known = request.name in self._service.models.signatures
            return MESSAGES["Flag"](value=is_known and request.version in ("", "1"))

        def signature(request: Any) -> ModelSignature:
            return self._service.signature(request.name, request.version)

        methods = {
            "ServerLive": self._simple(healthy, is_open=True),
            "ServerReady": self._simple(healthy, is_open=True),
            "ServerMetadata": self._simple(lambda _: MESSAGES["ServerMetadata"](**SERVER_METADATA)),
            "ModelReady": self._simple(model_ready),
            "ModelMetadata": self._simple(
                lambda x: MESSAGES["ModelMetadata"](**signature(x).metadata)
            ),
            "ModelConfig": self._simple(lambda x: protobufs.config_message(signature(x))),
            "ModelInfer": self._infer,
        }
        handlers = {name: grpc.stream_stream_rpc_method_handler(x) for name, x in methods.items()}
        return grpc.method_handlers_generic_handler(protobufs.SERVICE, handlers)

    def _simple(self, answer: Callable[[Any], Any], *, is_open: bool = False) -> Any:
        async def method(_: Any, context: Any) -> None:
            try:
                if not is_open:
                    self._authorize(context)
                with Lease(self._service.in_flight) as lease:
                    request = await self._read(context, "ModelName", lease)
                await context.write(answer(request).SerializeToString())
            except (RefusalError, InputError) as error:
                _refuse(context, refusal_for(error))

        return method

    async def _infer(self, _: Any, context: Any) -> None:
        """gRPC cancels this when the client leaves, or its deadline passes."""
        service, began, model, status = self._service, time.perf_counter(), None, CLIENT_LEFT
        try:
            self._authorize(context)
            await service.admit()
            with Lease(service.in_flight) as lease:
                request = await self._read(context, "InferRequest", lease)
                signature = service.signature(request.model_name, request.model_version)
                model = signature.name
                inference = await service.read(
                    protobufs.read_request(signature, request, lease.add)
                )
                del request
                results = await service.infer(model, inference, lease)
                if bytes_in(results) > _MOST_MESSAGE_BYTES:
                    reason = "the answer is larger than the 2 GB that gRPC can carry; use HTTP"
                    raise RefusalError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, reason)
                answer = protobufs.answer_message(model, inference, results).SerializeToString()
                del inference, results
                async with asyncio.timeout(service.settings.transfer_timeout):
                    await context.write(answer)
                status = HTTPStatus.OK.value
        except TimeoutError:
            status = _refuse(context, self._too_slow())
        except grpc.aio.InternalError:  # The client left while its answer was being written.
            pass
        except Exception as error:  # noqa: BLE001 - every failure becomes an answer
            status = _refuse(context, refusal_for(error))
        finally:
            if model is not None:
                service.models.answered(model, status, time.perf_counter() - began)

    def _authorize(self, context: Any) -> None:
        if self._service.settings.token is not None:
            header = dict(context.invocation_metadata()).get("authorization", "")
            self._service.authorize(header.encode())

    async def _read(self, context: Any, kind: str, lease: Lease) -> Any:
        """gRPC hides a message's size until all of it has come, so a slow one counts in full."""
        settings, reading = self._service.settings, asyncio.ensure_future(context.read())
        try:
            await asyncio.wait([reading], timeout=_SLOW_UPLOAD_SECONDS)
            if not reading.done():
                with Lease(self._service.in_flight) as meanwhile:
                    meanwhile.add(settings.max_body)
                    await asyncio.wait([reading], timeout=settings.transfer_timeout)
            if not reading.done():
                raise self._too_slow()
        finally:
            reading.cancel()
        if (data := reading.result()) is grpc.aio.EOF:
            raise InputError(f"no message came, or it is above {settings.max_body} bytes")
        lease.add(len(data))
        try:
            return MESSAGES[kind].FromString(data)
        except DecodeError as error:
            raise InputError(f"the message is malformed: {error}") from None

    def _too_slow(self) -> RefusalError:
        seconds = self._service.settings.transfer_timeout
        reason = f"a message took longer than the {seconds:g} s of --transfer-timeout"
        return RefusalError(HTTPStatus.REQUEST_TIMEOUT, reason)


def _refuse(context: Any, refusal: RefusalError) -> int:
    context.set_code(_CODES.get(refusal.status, grpc.StatusCode.INTERNAL))
    context.set_details(refusal.message[:_MOST_DETAIL])
    return refusal.status
