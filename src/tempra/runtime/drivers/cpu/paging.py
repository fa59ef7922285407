"""Weight streaming on the CPU: weights lie in a mapped file, and are in memory only briefly."""

from __future__ import annotations

import mmap
import os
from collections.abc import Callable, Sequence

import numpy as np

from tempra.program.cache import scratch_file
from tempra.runtime.drivers.cpu.thread_pool import Job
from tempra.runtime.execution.streaming import side_by_side, size_of
from tempra.symbolic.buffer import Buffer
from tempra.symbolic.dtypes import Array


class PagedWeights:
    """Weights in a mapped file, whose pages the system can reclaim whenever it needs memory."""

    def __init__(self, buffers: Sequence[Buffer]) -> None:
        self._starts, size = side_by_side(buffers)
        with scratch_file() as file:
            os.posix_fallocate(file.fileno(), 0, size + 1)  # A full disk fails here, not as SIGBUS.
            self._pages = mmap.mmap(file.fileno(), 0)
        memory = np.frombuffer(self._pages, np.uint8)
        self.arrays: dict[Buffer, Array] = {b: memory[at:] for b, at in self._starts.items()}

    def drop_pages(self) -> None:
        self._pages.madvise(mmap.MADV_DONTNEED)

    def with_readahead(self, jobs: Sequence[tuple[Job, Sequence[Buffer]]]) -> Callable[[], None]:
        """A function that runs jobs in turn, and reads the next one's weights ahead meanwhile."""
        upcoming = [[*map(self._span, weights)] for _, weights in (*jobs[1:], *jobs[:1])]

        def run() -> None:
            for (job, _), spans in zip(jobs, upcoming, strict=True):
                for span in spans:
                    self._pages.madvise(mmap.MADV_WILLNEED, *span)
                job.run()
                self.drop_pages()

        return run

    def _span(self, buffer: Buffer) -> tuple[int, int]:
        before = self._starts[buffer] % mmap.PAGESIZE
        return self._starts[buffer] - before, before + size_of(buffer)
