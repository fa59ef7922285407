"""What the server tells Prometheus."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

_SECONDS = [digit * 10.0**power for power in range(-4, 2) for digit in (1, 2.5, 5)]
_SIZES = [2**power for power in range(10)]


class Metrics:
    """Each replica counts for itself, so `replica` keeps their series apart."""

    def __init__(self, replica: str) -> None:
        self._registry = CollectorRegistry()

        def metric(kind: type, name: str, meaning: str, *labels: str, **options: Any) -> Any:
            """A function from the labels to their series. It is cached, as `labels` is slow."""
            names = ["replica", "model", *labels]
            family = kind(f"tempra_{name}", meaning, names, registry=self._registry, **options)
            return functools.cache(functools.partial(family.labels, replica))

        self._requests = metric(Counter, "requests", "Inferences by status.", "status")
        self._waiting = metric(Gauge, "queue", "Waiting requests.")
        histogram = functools.partial(metric, Histogram, buckets=_SECONDS)
        self._latency = histogram("request_seconds", "From arrival to answer.")
        self._run_time = histogram("run_seconds", "In the engine, for a batch.")
        self._batch = histogram("batch_requests", "Requests that shared a run.", buckets=_SIZES)

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def watch_queue(self, model: str, length: Callable[[], int]) -> None:
        self._waiting(model).set_function(length)

    def answered(self, model: str, status: int, seconds: float) -> None:
        self._requests(model, status).inc()
        self._latency(model).observe(seconds)

    def ran(self, model: str, requests: int, seconds: float) -> None:
        self._batch(model).observe(requests)
        self._run_time(model).observe(seconds)
