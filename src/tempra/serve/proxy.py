"""What runs inside Ray Serve's HTTP proxies, which find it by name."""

from __future__ import annotations

import json
import os

from starlette.middleware import Middleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tempra.serve.frontend.http import refusal_response
from tempra.serve.frontend.limits import InFlight, Lease, read_body
from tempra.serve.refusals import RefusalError, busy
from tempra.serve.settings import Settings

_LIMITS_VARIABLE = "TEMPRA_PROXY_LIMITS"


def proxy_environment(settings: Settings) -> dict[str, str]:
    """The variables that make a proxy load `middleware`, with the limits of these settings."""
    names = ("max_body", "max_in_flight", "transfer_timeout")
    return {
        "RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": f"{__name__}.middleware",
        _LIMITS_VARIABLE: json.dumps({name: getattr(settings, name) for name in names}),
    }


def middleware() -> list[Middleware]:
    settings = Settings(**json.loads(os.environ[_LIMITS_VARIABLE]))
    return [Middleware(BoundedProxy, settings)]


class BoundedProxy:
    """Ray's proxy would take in a body of any size, and give no answer when a replica dies."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app, self._settings = app, settings
        self._in_flight = InFlight(settings.max_in_flight)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or not scope["path"].startswith(("/v2", "/metrics")):
            await self._app(scope, receive, send)  # It is for another application.
            return
        unread: list[Message] = []
        has_answered = False

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        async def forward(message: Message) -> None:
            nonlocal has_answered
            has_answered = True
            await send(message)

        try:
            with Lease(self._in_flight) as lease:
                body = bytes(
                    await read_body(dict(scope["headers"]), receive, lease, self._settings)
                )
                unread.append({"type": "http.request", "body": body, "more_body": False})
                await self._app(scope, replay, forward)
            if not has_answered:  # That would become a 500, which few clients retry.
                raise busy("a replica stopped")
        except RefusalError as refusal:
            await refusal_response(refusal)(scope, receive, send)
