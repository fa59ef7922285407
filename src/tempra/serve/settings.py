"""What a server may be told, with the defaults."""

from __future__ import annotations

from dataclasses import dataclass, field

DRAIN_SECONDS = 60  # A shutdown waits this long for the requests that were accepted.


@dataclass(frozen=True)
class Settings:
    token: str | None = field(default=None, repr=False)
    batch_dimension: str | None = None  # Declared by the user to have independent samples.
    max_batch: int | None = None
    max_wait_ms: float = 0
    max_queue: int = 256  # Requests that wait for one model.
    max_body: int = 64 * 2**20
    max_in_flight: int = 256 * 2**20  # Bytes of requests and answers that one front end holds.
    max_memory: int | None = None  # Bytes of one run. By default, a share of what is free.
    transfer_timeout: float = 60  # Seconds to send a request, or to take an answer.
