"""Queues of work that is done in order, away from the caller, and the futures of that work."""

from __future__ import annotations

import os
import threading
import time
import weakref
from collections.abc import Callable, Generator, Mapping
from concurrent import futures
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Self, TypeVar

from tempra.errors import DeviceError, InputError
from tempra.runtime import claims
from tempra.runtime.devices import CPU, Device
from tempra.runtime.forks import reset_after_fork
from tempra.runtime.recorder import recorded
from tempra.runtime.tensors.dlpack import device_of
from tempra.runtime.tensors.tensor import Tensor, check_stream, copy, view_of

MOST_STREAMS = 1000

_Result = TypeVar("_Result")
_open: weakref.WeakSet[Stream] = weakref.WeakSet()
_pending: dict[Future[Any], None] = {}  # of every stream, including those that were dropped
_lock = threading.RLock()


class Future(futures.Future[_Result]):
    """A future that a coroutine can also await."""

    def __await__(self) -> Generator[Any, None, _Result]:
        import asyncio

        return asyncio.wrap_future(self).__await__()


class Stream:
    """Does its work in order, and beside that of other streams, on any device.

    Each piece of work has a future, which gets its result or its error; the stream then goes on.
    Work uses the claim of the thread that queued it. Its tensors must not change until it is done.
    """

    @recorded
    def __init__(self) -> None:
        with _lock:
            if len(_open) >= MOST_STREAMS:
                raise DeviceError(
                    f"there are {MOST_STREAMS:,} streams already, which is the limit",
                    hint="close some, or reuse them",
                )
            _open.add(self)
        self._executor, self._last = _new_executor(), _nothing()
        self._running = threading.local()  # It is empty except in the stream's own thread.
        reset_after_fork(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @recorded
    def submit(self, function: Callable[..., _Result], /, *arguments: Any) -> Future[_Result]:
        """Queue a call of any function."""
        with _lock:
            if self not in _open:
                raise InputError("the stream is closed")
            future: Future[_Result] = Future()
            _pending[future] = None
            task = partial(
                _do, future, lambda: function(*arguments), claims.caller(), self._running
            )
            try:
                self._last = self._executor.submit(task)
            except RuntimeError:  # Executors end with the main thread, but other threads may go on.
                self._last = _in_new_thread(task, after=self._last)
            return future

    @recorded
    def copy(self, target: Any, source: Any) -> Future[None]:
        """Queue a `tempra.copy`."""
        waits: list[Callable[[], None]] = []
        ends = [_handed_over("a tensor", tensor, waits) for tensor in (target, source)]
        return self._submit_after(waits, copy, *ends)

    def record(self) -> Future[float]:
        """An event: it is done when the work so far is, and gives that `time.perf_counter()`."""
        return self.submit(time.perf_counter)

    @recorded
    def wait(self, event: futures.Future[Any]) -> None:
        """Hold later work back until an event, or any other future, is done."""
        if not isinstance(event, futures.Future):
            raise InputError(f"a stream waits for an event or a future, not {event!r}")
        passed: Future[None] = Future()  # `futures.wait` would overlook an event that is cancelled.
        event.add_done_callback(lambda _: passed.set_result(None))
        self.submit(_wait_unless_abandoned, passed)

    @recorded
    def synchronize(self) -> None:
        """Wait for the work so far. Its errors stay in its futures."""
        if vars(self._running):
            raise InputError("work on a stream cannot wait for that same stream")
        self._last.result()

    def close(self) -> None:
        """Wait for the work so far, and take no more."""
        with _lock:
            _open.discard(self)
        self.synchronize()
        self._executor.shutdown()

    def _after_fork(self) -> None:
        self._executor, self._last = _new_executor(), _nothing()

    def _submit_after(
        self, waits: list[Callable[[], None]], function: Callable[..., _Result], *arguments: Any
    ) -> Future[_Result]:
        def work(stream: Stream) -> _Result:  # The argument keeps the stream alive until then.
            for wait in waits:
                wait()
            return function(*arguments)

        return self.submit(work, self)


def _new_executor() -> ThreadPoolExecutor:
    """Its thread starts with the first work, and ends once the executor is dropped and idle."""
    return ThreadPoolExecutor(1, "tempra stream")


def _nothing() -> futures.Future[None]:
    done: futures.Future[None] = futures.Future()
    done.set_result(None)
    return done


def _in_new_thread(task: Callable[[], None], after: futures.Future[None]) -> futures.Future[None]:
    def run() -> None:
        after.result()
        task()
        done.set_result(None)

    done: futures.Future[None] = futures.Future()
    threading.Thread(target=run, name="tempra stream").start()
    return done


def _is_abandoned(submitter: threading.Thread) -> bool:
    """Whether the process is ending, and will not wait for the thread that queued some work."""
    goes_on = submitter.is_alive() and not submitter.daemon
    return _exiting.is_set() and (submitter is threading.main_thread() or not goes_on)


def _wait_unless_abandoned(event: futures.Future[None]) -> None:
    while not event.done() and not _is_abandoned(claims.caller()):
        futures.wait([event], timeout=0.1)


def _do(
    future: Future[_Result],
    work: Callable[[], _Result],
    submitter: threading.Thread,
    running: threading.local,
) -> None:
    claims.submitter.thread, running.is_worker = submitter, True
    if _is_abandoned(submitter):
        future.cancel()
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except BaseException as error:  # noqa: BLE001 - it is raised by the future
            future.set_exception(error)
    del _pending[future]


class RunQueue:
    """The streams for those runs of an engine or a context that name no `Stream` themselves."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._own: Stream | None = None
        self._by_handle: weakref.WeakValueDictionary[int, Stream] = weakref.WeakValueDictionary()

    def add(
        self, run: Callable[..., _Result], stream: Stream | int | None, *mappings: Any
    ) -> Future[_Result]:
        """Queue a call on mappings from names to tensors."""
        waits: list[Callable[[], None]] = []
        arguments = [_all_handed_over(mapping, waits) for mapping in mappings]
        if isinstance(stream, int) and self._device.driver.has_streams:
            check_stream(stream)
            waits.append(self._device.driver.record(stream).synchronize)
        elif stream is not None and not isinstance(stream, Stream):
            raise InputError(
                f"{stream!r} is not a stream of {self._device}",
                hint="give a tempra.Stream or, on a GPU, a handle such as stream.cuda_stream",
            )
        with _lock:
            if stream is None:
                stream = self._own = self._own or Stream()
            elif isinstance(
                stream, int
            ):  # Each CUDA stream has a queue, which lasts while it has work.
                stream = self._by_handle[stream] = self._by_handle.get(stream) or Stream()
        return stream._submit_after(waits, run, *arguments)


def _all_handed_over(tensors: Any, waits: list[Callable[[], None]]) -> Any:
    if not isinstance(tensors, Mapping):
        return tensors  # The run will refuse it.
    return {name: _handed_over(repr(name), x, waits) for name, x in tensors.items()}


def _handed_over(name: str, tensor: Any, waits: list[Callable[[], None]]) -> Any:
    """A tensor for another thread, which must first call the `waits`.

    Another library's tensor is ready only in the order of this thread's current CUDA stream.
    """
    if type(tensor) is Tensor or (device := device_of(tensor)) == CPU:
        return tensor
    try:
        ours = Tensor._over(view_of(name, tensor))
    except InputError:
        return tensor  # The work will raise the same error, which then reaches its future.
    waits.append(device.driver.record(device.driver.copy_stream).synchronize)
    return ours


def synchronize_all() -> None:
    if getattr(claims.submitter, "thread", None):
        raise InputError("work on a stream cannot wait for all streams")
    futures.wait([*_pending])


def _after_fork() -> None:
    """The workers are gone. Each stream gets a new one, and their work fails."""
    global _lock
    _lock, lost = threading.RLock(), [*_pending]
    _pending.clear()
    for future in lost:
        future._condition = threading.Condition()  # A worker may have held it.
        if not future.done():
            future._done_callbacks.clear()  # type: ignore[attr-defined]  # They are the parent's.
            future.set_exception(DeviceError("this work was queued by the parent process"))


# At exit, executors finish all their work, before any `atexit` function is called. This hook is the
# one that they use, and it comes before theirs, so that work which has not begun is cancelled.
_exiting = threading.Event()
threading._register_atexit(_exiting.set)  # type: ignore[attr-defined]
os.register_at_fork(after_in_child=_after_fork)
