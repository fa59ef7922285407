"""One model's queue, and the thread that runs it in batches."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

from tempra.api import Engine
from tempra.errors import Error
from tempra.serve.samples import Fit, Samples, Tensors
from tempra.serve.settings import Settings


class BusyError(Error):
    """The request was not accepted, and may be sent again."""


@dataclass(eq=False)
class _QueuedRequest:
    feeds: Tensors
    fit: Fit | None
    arrived: float = field(default_factory=time.perf_counter)
    answer: Future[Tensors] = field(default_factory=Future)


class Batcher:
    """Whatever queues up during one run is joined for the next, oldest request first."""

    def __init__(
        self,
        engine: Engine,
        samples: Samples | None,
        settings: Settings,
        on_run: Callable[[int, float], None],
    ) -> None:
        """`on_run` is told how many requests each run answered, and its seconds."""
        self.engine, self._samples = engine, samples
        self._settings, self._on_run = settings, on_run
        self._queue: deque[_QueuedRequest] = deque()
        self._changed = threading.Condition()
        self._closed, self._wait = False, settings.max_wait_ms / 1e3
        self._thread = threading.Thread(target=self._work, name="tempra batcher", daemon=True)
        self._thread.start()

    def waiting(self) -> int:
        return len(self._queue)

    def check_room(self) -> None:
        if self._closed:
            raise BusyError("the server is shutting down")
        if len(self._queue) >= self._settings.max_queue:
            raise BusyError(f"the queue is full, with {len(self._queue)} requests waiting")

    def submit(self, feeds: Tensors) -> Future[Tensors]:
        request = _QueuedRequest(feeds, self._samples.fit(feeds) if self._samples else None)
        with self._changed:
            self.check_room()
            self._queue.append(request)
            self._changed.notify()
        return request.answer

    def stop_waiting(self) -> None:
        """Run requests as they come, since no more are expected."""
        with self._changed:
            self._wait = 0
            self._changed.notify()

    def close(self) -> None:
        """Answer every request that was accepted, and take no more."""
        self._closed = True
        self.stop_waiting()
        self._thread.join()

    def _work(self) -> None:
        while batch := self._take():
            wanted = [x for x in batch if x.answer.set_running_or_notify_cancel()]
            if len(wanted) < 2 or not self._run_joined(wanted):
                for request in wanted:
                    self._run_alone(request)

    def _take(self) -> list[_QueuedRequest]:
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._closed)
            if not self._queue:
                return []
            deadline = self._queue[0].arrived + self._wait
            batch, is_full = self._gather()
            while not is_full and self._wait and (left := deadline - time.perf_counter()) > 0:
                self._changed.wait(left)
                batch, is_full = self._gather()
            for request in batch:
                self._queue.remove(request)
        return batch

    def _gather(self) -> tuple[list[_QueuedRequest], bool]:
        """The oldest request with those that can join it, and whether waiting would add none."""
        first = self._queue[0]
        if first.fit is None or not first.fit.allows(first.fit.samples):
            return [first], True
        batch, total, usable = [], 0, 1
        for request in self._queue:
            fit = request.fit
            if fit and fit.key == first.fit.key and fit.allows(fit.samples):
                total += fit.samples
                if total > fit.largest:
                    break
                batch.append(request)
                usable = len(batch) if fit.allows(total) else usable  # profiles may leave gaps
        return batch[:usable], total >= first.fit.largest

    def _run_joined(self, batch: list[_QueuedRequest]) -> bool:
        assert self._samples
        try:
            outputs = self._run(self._samples.join([x.feeds for x in batch]), len(batch))
            answers = self._samples.part(outputs, [x.fit.samples for x in batch if x.fit])
        except Exception:  # noqa: BLE001 - each then runs alone, and the culprit gets the error
            return False
        for request, answer in zip(batch, answers, strict=True):
            request.answer.set_result(answer)
        return True

    def _run_alone(self, request: _QueuedRequest) -> None:
        try:
            request.answer.set_result(self._run(request.feeds, 1))
        except Exception as error:  # noqa: BLE001 - it is raised where the answer is awaited
            request.answer.set_exception(error)

    def _run(self, feeds: Tensors, requests: int) -> Tensors:
        began = time.perf_counter()
        outputs = self.engine.run(feeds)
        self._on_run(requests, time.perf_counter() - began)
        return outputs
