"""What a server may be told, with the defaults."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Settings:
    token: str | None = field(default=None, repr=False)
    batch_dimension: str | None = None  # the user's word that its samples are independent
    max_batch: int | None = None
    max_wait_ms: float = 0
    max_queue: int = 256  # requests that wait for one model
    max_body: int = 64 * 2**20
