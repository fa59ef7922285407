"""One model's queue, and the thread that runs it in batches."""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tempra.serve.memory import TRIM_SECONDS, BoundedEngine
from tempra.serve.refusals import RefusalError, busy, refusal_for
from tempra.serve.samples import Fit, Samples, Tensors
from tempra.serve.settings import Settings


@dataclass(eq=False, slots=True)
class _QueuedRequest:
    feeds: Tensors
    outputs: Sequence[str]
    fit: Fit | None
    arrived: float
    answer: asyncio.Future[Tensors]


class Batcher:
    """Whatever queues up during one run is joined for the next, oldest request first.

    All requests come from one event loop.
    """

    def __init__(
        self,
        engine: BoundedEngine,
        samples: Samples | None,
        settings: Settings,
        on_run: Callable[[int, float], None],
    ) -> None:
        """`on_run` is told how many requests each run answered, and its seconds."""
        self._engine, self._samples = engine, samples
        self._settings, self._on_run = settings, on_run
        self._queue: dict[asyncio.Future[Tensors], _QueuedRequest] = {}
        self._changed = threading.Condition()
        self._closed, self._wait = False, settings.max_wait_ms / 1e3
        self._thread = threading.Thread(target=self._work, name="tempra batcher", daemon=True)
        self._thread.start()

    def waiting(self) -> int:
        return len(self._queue)

    def check_room(self) -> None:
        if self._closed:
            raise busy("the server is shutting down")
        if len(self._queue) >= self._settings.max_queue:
            raise busy(f"the queue is full, with {len(self._queue)} requests waiting")

    def submit(self, feeds: Tensors, outputs: Sequence[str]) -> asyncio.Future[Tensors]:
        """Cancelling the future takes the request out of the queue."""
        self.check_room()
        answer = asyncio.get_running_loop().create_future()
        answer.add_done_callback(self._drop_if_cancelled)
        fit = self._samples.fit(feeds) if self._samples else None
        with self._changed:
            self._queue[answer] = _QueuedRequest(feeds, outputs, fit, time.perf_counter(), answer)
            self._changed.notify()
        return answer

    def stop_waiting(self) -> None:
        """Run requests as they come, since no more are expected."""
        with self._changed:
            self._wait = 0
            self._changed.notify()

    def close(self) -> None:
        """Run every request that was accepted, and take no more."""
        self._closed = True
        self.stop_waiting()
        self._thread.join()

    def _drop_if_cancelled(self, answer: asyncio.Future[Tensors]) -> None:
        if answer.cancelled():
            with self._changed:
                self._queue.pop(answer, None)

    def _work(self) -> None:
        while self._queue or not self._closed:
            self._answer(self._take())
            self._engine.trim_if_due()

    def _take(self) -> list[_QueuedRequest]:
        """The next batch, or none if no request comes for a while."""
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._closed, TRIM_SECONDS)
            while self._queue:
                batch, is_full = self._gather()
                left = batch[0].arrived + self._wait - time.perf_counter()
                if is_full or left <= 0:
                    return [self._queue.pop(request.answer) for request in batch]
                self._changed.wait(left)
        return []

    def _gather(self) -> tuple[list[_QueuedRequest], bool]:
        """The oldest request with those that can join it, and whether waiting would add none."""
        first = next(iter(self._queue.values()))
        if first.fit is None or not first.fit.allows(first.fit.samples):
            return [first], True
        batch, total, usable = [], 0, 1
        for request in self._queue.values():
            fit = request.fit
            if fit and fit.key == first.fit.key and fit.allows(fit.samples):
                total += fit.samples
                if total > fit.largest:
                    break
                batch.append(request)
                if fit.allows(total):  # There may be gaps between the profiles.
                    usable = len(batch)
        return batch[:usable], total >= first.fit.largest

    def _answer(self, batch: list[_QueuedRequest]) -> None:
        """A batch that fails or is too large is halved, until only a culprit gets the error."""
        if not (batch := [request for request in batch if not request.answer.cancelled()]):
            return
        outcomes: Sequence[Tensors | RefusalError]
        try:
            outcomes = self._run(batch)
        except Exception as error:  # noqa: BLE001 - it is raised where the answer is awaited
            outcomes = [refusal_for(error)] if len(batch) == 1 else []
        if outcomes:
            answers = [request.answer for request in batch]
            answers[0].get_loop().call_soon_threadsafe(_settle, answers, outcomes)
        else:
            self._answer(batch[: len(batch) // 2])
            self._answer(batch[len(batch) // 2 :])

    def _run(self, batch: list[_QueuedRequest]) -> list[Tensors]:
        began = time.perf_counter()
        if len(batch) == 1:
            results = [self._engine.run(batch[0].feeds, batch[0].outputs)]
        else:
            assert self._samples
            names = [*dict.fromkeys(name for request in batch for name in request.outputs)]
            joined = self._engine.run(self._samples.join([x.feeds for x in batch]), names)
            results = self._samples.part(
                joined, [(x.fit.samples, x.outputs) for x in batch if x.fit]
            )
        self._on_run(len(batch), time.perf_counter() - began)
        return results


def _settle(
    answers: Sequence[asyncio.Future[Tensors]], outcomes: Sequence[Tensors | RefusalError]
) -> None:
    for answer, outcome in zip(answers, outcomes, strict=True):
        settle(answer, outcome)


def settle(answer: asyncio.Future, outcome: object) -> None:
    if answer.cancelled():
        return
    if isinstance(outcome, RefusalError):
        answer.set_exception(outcome)
    else:
        answer.set_result(outcome)
