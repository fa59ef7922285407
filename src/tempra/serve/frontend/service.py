"""What one front end does for a request, whether it came by HTTP or by gRPC."""

from __future__ import annotations

import asyncio
import hmac
from collections.abc import Generator
from http import HTTPStatus

from tempra.errors import choose_from
from tempra.serve.frontend.limits import InFlight, Lease, bytes_in
from tempra.serve.models import ServedModels
from tempra.serve.protocol.signature import Inference, ModelSignature
from tempra.serve.refusals import RefusalError
from tempra.serve.samples import Tensors
from tempra.serve.settings import Settings

_REQUESTS_PER_PASS = 16


class Service:
    def __init__(self, models: ServedModels, settings: Settings) -> None:
        self.models, self.settings = models, settings
        self.in_flight = InFlight(settings.max_in_flight)
        self._turn = asyncio.Lock()
        self._admissions = asyncio.Semaphore(_REQUESTS_PER_PASS)

    def authorize(self, header: bytes) -> None:
        if (token := self.settings.token) is not None:
            scheme, _, given = header.partition(b" ")
            is_right = hmac.compare_digest(given.strip(), token.encode())
            if scheme.lower() != b"bearer" or not is_right:
                reason = "send the server's token as 'Authorization: Bearer TOKEN'"
                raise RefusalError(HTTPStatus.UNAUTHORIZED, reason)

    def signature(self, name: str, version: str) -> ModelSignature:
        known = self.models.signatures
        if name not in known:
            reason = f"there is no model {name[:200]!r}; {choose_from(name[:200], known)}"
        elif version not in ("", "1"):
            reason = f"{name!r} has only version 1, not {version[:200]!r}"
        else:
            return known[name]
        raise RefusalError(HTTPStatus.NOT_FOUND, reason)

    async def admit(self) -> None:
        """Let only a few requests begin in each pass of the event loop.

        Otherwise a pass would grow with the number of clients, and a health check takes several.
        """
        await self._admissions.acquire()
        asyncio.get_running_loop().call_soon(self._admissions.release)

    async def take_turn(self) -> None:
        """Wait before a slice of long work, so that each pass of the event loop has at most one."""
        async with self._turn:
            await asyncio.sleep(0)

    async def read(self, slices: Generator[None, None, Inference]) -> Inference:
        while True:
            try:
                next(slices)
            except StopIteration as finished:
                return finished.value
            await self.take_turn()

    async def infer(self, model: str, inference: Inference, lease: Lease) -> Tensors:
        """Cancelling this drops the request from the queue, and so does its time-out."""
        answer = self.models.submit(model, inference.feeds, inference.outputs)
        try:
            if inference.timeout is None:
                results = await answer
            else:
                results = await asyncio.wait_for(answer, inference.timeout)
        except TimeoutError:
            reason = f"the request's timeout of {inference.timeout:g} s has passed"
            raise RefusalError(HTTPStatus.GATEWAY_TIMEOUT, reason) from None
        finally:
            del answer  # Its exception refers to this frame, and the cycle would keep the feeds.
        lease.add(bytes_in(results))
        return results
