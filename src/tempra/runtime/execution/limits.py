"""A limit on the memory of one run, which is enforced before the memory is taken."""

from __future__ import annotations

from tempra.errors import ShapeError


class MemoryLimit:
    """Counts a run's arena and scratch space, and the tensors that are alive between stages."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes, self._stage_bytes, self.live_bytes = most_bytes, 0, 0

    def require(self, size: int, stage_bytes: int = 0) -> None:
        """Refuse `size` more bytes if they do not fit. Stages share their `stage_bytes`."""
        self._stage_bytes = max(self._stage_bytes, stage_bytes)
        if (total := self._stage_bytes + self.live_bytes + size) > self._most_bytes:
            raise ShapeError(
                f"this run needs more than the limit of {self._most_bytes:,} bytes: "
                f"at least {total:,}",
                hint="give smaller inputs, or raise the limit",
            )


class Charge:
    """Bytes that count against a limit for as long as this object lives."""

    def __init__(self, limit: MemoryLimit, size: int) -> None:
        self._limit, self._size = limit, size
        limit.live_bytes += size

    def __del__(self) -> None:
        self._limit.live_bytes -= self._size
