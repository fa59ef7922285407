"""What would stall a front end's event loop, and with it every client and health check."""

import asyncio
import gc
import json

import pytest
from serving import LOOKUP, as_json, lookup_feeds

import tempra
from support.commands import model_of
from tempra.serve.frontend.http import application
from tempra.serve.frontend.service import Service
from tempra.serve.models import ModelHost
from tempra.serve.settings import Settings

GOOD = as_json(lookup_feeds(0))
DISCONNECT = {"type": "http.disconnect"}


async def status_of(app, body, leaves_after=60):
    """None if the client left first."""
    unread, sent = [{"type": "http.request", "body": json.dumps(body).encode()}], []

    async def receive():
        return unread.pop() if unread else await asyncio.sleep(leaves_after, DISCONNECT)

    async def send(message):
        sent.append(message)

    scope = {"type": "http", "method": "POST", "path": "/v2/models/lookup/infer", "headers": []}
    await app(scope, receive, send)
    return next((x["status"] for x in sent if "status" in x), None)


@pytest.fixture(scope="module")
def engine():
    return tempra.build(model_of(LOOKUP), device="cpu", optimization_level=0)


def test_a_crowd_of_requests_is_spread_over_many_passes(engine):
    host = ModelHost({"lookup": engine}, Settings())
    app = application(Service(host, Settings()))

    async def main():
        crowd = [asyncio.create_task(status_of(app, {"inputs": 1})) for _ in range(200)]
        await asyncio.sleep(0)
        assert 0 < sum(task.done() for task in crowd) < 50
        assert set(await asyncio.gather(*crowd)) == {400}
        await host.close()

    asyncio.run(main())


def test_no_outcome_of_a_request_needs_the_garbage_collector(engine):
    settings = Settings(max_wait_ms=200, max_queue=3)
    host = ModelHost({"lookup": engine}, settings)
    app = application(Service(host, settings))
    bad_index = as_json(lookup_feeds(0) | {"ids": lookup_feeds(0)["ids"] + 9})

    async def traffic():
        return [
            *await asyncio.gather(
                status_of(app, GOOD),
                status_of(app, GOOD | {"parameters": {"timeout": 20_000}}),
                status_of(app, GOOD, leaves_after=0),
                status_of(app, GOOD),
                status_of(app, {"inputs": 1}),
            ),
            await status_of(app, bad_index),
        ]

    async def main():
        await traffic()  # The first requests fill caches.
        gc.collect()
        gc.disable()
        try:
            return await traffic(), gc.collect()
        finally:
            gc.enable()
            await host.close()

    assert asyncio.run(main()) == ([200, 504, None, 503, 400, 400], 0)
