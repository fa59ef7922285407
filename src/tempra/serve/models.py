"""The models of a server, as its front ends see them."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Mapping, Sequence
from typing import Protocol

from tempra.api import Engine
from tempra.api.view import EngineView
from tempra.errors import located
from tempra.serve.batcher import Batcher
from tempra.serve.memory import BoundedEngine
from tempra.serve.metrics import Metrics
from tempra.serve.protocol.signature import ModelSignature
from tempra.serve.samples import Tensors, find_samples
from tempra.serve.settings import Settings


class ServedModels(Protocol):
    """A `ModelHost` in this process, or the link to one in another."""

    @property
    def signatures(self) -> Mapping[str, ModelSignature]: ...

    def submit(self, model: str, feeds: Tensors, outputs: Sequence[str]) -> asyncio.Future[Tensors]:
        """Cancelling the future drops the request, unless it is running already."""

    def answered(self, model: str, status: int, seconds: float) -> None:
        """Count a request in the metrics."""

    async def scrape(self) -> bytes:
        """The metrics, in Prometheus's format."""


class ModelHost:
    """It is given its engines, and never loads any."""

    def __init__(
        self, engines: Mapping[str, Engine], settings: Settings, replica: str = "", share: float = 1
    ) -> None:
        """`share` is the part of the device that is this host's, if there are other replicas."""
        self.metrics = Metrics(replica)
        self._batchers: dict[str, Batcher] = {}
        self.signatures: dict[str, ModelSignature] = {}
        self.batching: dict[str, str] = {}  # For each model, how it is batched and why.
        for name, engine in engines.items():
            view = EngineView(engine)
            with located(name):
                self.signatures[name] = ModelSignature(name, engine.inputs, engine.outputs)
                view.check_runnable()
                samples, self.batching[name] = find_samples(
                    engine, settings.batch_dimension, settings.max_batch
                )
            limit = settings.max_memory
            if limit is None:
                limit = int(share * view.device.driver.free_bytes() / 2 / len(engines))
            on_run = functools.partial(self.metrics.ran, name)
            self._batchers[name] = Batcher(BoundedEngine(engine, limit), samples, settings, on_run)
            self.metrics.watch_queue(name, self._batchers[name].waiting)

    def submit(self, model: str, feeds: Tensors, outputs: Sequence[str]) -> asyncio.Future[Tensors]:
        return self._batchers[model].submit(feeds, outputs)

    def answered(self, model: str, status: int, seconds: float) -> None:
        self.metrics.answered(model, status, seconds)

    async def scrape(self) -> bytes:
        return self.metrics.text()

    def stop_waiting(self) -> None:
        for batcher in self._batchers.values():
            batcher.stop_waiting()

    async def close(self) -> None:
        for batcher in self._batchers.values():
            await asyncio.to_thread(batcher.close)
