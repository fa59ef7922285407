"""What runs inside Ray Serve's HTTP proxies, which find it by name."""

from starlette.middleware import Middleware
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send


def middleware() -> list[Middleware]:
    return [Middleware(_RetryableDeaths)]


class _RetryableDeaths:
    """When a replica dies, the proxy gives no answer. That would be a 500, which few retry."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_answered = False

        async def forward(message: Message) -> None:
            nonlocal has_answered
            has_answered = True
            await send(message)

        await self._app(scope, receive, forward)
        if scope["type"] == "http" and not has_answered:
            reason = {"error": "a replica stopped; try again"}
            await JSONResponse(reason, 503, {"Retry-After": "1"})(scope, receive, send)
