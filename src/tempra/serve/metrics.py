"""What the server tells Prometheus."""

from __future__ import annotations

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

_SECONDS = [digit * 10.0**power for power in range(-4, 2) for digit in (1, 2.5, 5)]
_SIZES = [2**power for power in range(10)]


class Metrics:
    """Each replica counts for itself, so `replica` keeps their series apart."""

    def __init__(self, replica: str) -> None:
        self.registry, self._replica = CollectorRegistry(), replica
        labels = ["replica", "model"]

        def histogram(name: str, meaning: str, buckets: list) -> Histogram:
            return Histogram(name, meaning, labels, buckets=buckets, registry=self.registry)

        self._requests = Counter(
            "tempra_requests", "Inferences by status.", [*labels, "status"], registry=self.registry
        )
        self._waiting = Gauge("tempra_queue", "Waiting requests.", labels, registry=self.registry)
        self._latency = histogram("tempra_request_seconds", "From arrival to answer.", _SECONDS)
        self._run_time = histogram("tempra_run_seconds", "In the engine, for a batch.", _SECONDS)
        self._batch = histogram("tempra_batch_requests", "Requests that shared a run.", _SIZES)

    def watch_queue(self, model: str, length: Callable[[], int]) -> None:
        self._waiting.labels(self._replica, model).set_function(length)

    def answered(self, model: str, status: int, seconds: float) -> None:
        self._requests.labels(self._replica, model, status).inc()
        self._latency.labels(self._replica, model).observe(seconds)

    def ran(self, model: str, requests: int, seconds: float) -> None:
        self._batch.labels(self._replica, model).observe(requests)
        self._run_time.labels(self._replica, model).observe(seconds)
