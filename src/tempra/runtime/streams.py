"""Queues of work that is done in order, away from the caller, and the futures of that work."""

from __future__ import annotations

import atexit
import os
import threading
import time
import weakref
from collections.abc import Callable, Generator, Mapping
from concurrent import futures
from queue import SimpleQueue
from typing import Any, Self, TypeVar

from tempra.errors import DeviceError, InputError
from tempra.runtime import claims
from tempra.runtime.devices import CPU, Device
from tempra.runtime.recorder import recorded
from tempra.runtime.tensors.dlpack import device_of
from tempra.runtime.tensors.tensor import Tensor, check_stream, copy, view_of

MOST_STREAMS = 1000

_Result = TypeVar("_Result")
_open: weakref.WeakSet[Stream] = weakref.WeakSet()
_workers: set[_Worker] = set()
_lock = threading.RLock()


class Future(futures.Future[_Result]):
    """One that a coroutine can also await."""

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
        self._worker: _Worker | None = None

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
            if self._worker not in _workers:
                self._worker = _Worker()
                weakref.finalize(self, self._worker.stop).atexit = False
            return self._worker.add(lambda: function(*arguments))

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
        passed: Future[None] = Future()  # since `futures.wait` overlooks one that is cancelled
        event.add_done_callback(lambda _: passed.set_result(None))
        self.submit(futures.wait, [passed, _exiting], None, futures.FIRST_COMPLETED)

    @recorded
    def synchronize(self) -> None:
        """Wait for the work so far. Its errors stay in its futures."""
        if worker := self._worker:
            worker.drain()

    def close(self) -> None:
        """Wait for the work so far, and take no more."""
        with _lock:
            _open.discard(self)
        if worker := self._worker:
            worker.stop()
            worker.drain()

    def _submit_after(
        self, waits: list[Callable[[], None]], function: Callable[..., _Result], *arguments: Any
    ) -> Future[_Result]:
        def work(keeps: Stream) -> _Result:
            for wait in waits:
                wait()
            return function(*arguments)

        return self.submit(work, self)


class _Worker(threading.Thread):
    """It outlives a stream that is dropped, until its work is done."""

    def __init__(self) -> None:
        super().__init__(name="tempra stream", daemon=True)
        self._queue: SimpleQueue[tuple[Future[Any], Callable[[], Any], Any] | None] = SimpleQueue()
        self._is_stopping = False
        self.pending: dict[Future[Any], None] = {}
        self.start()
        _workers.add(self)

    def add(self, work: Callable[[], _Result]) -> Future[_Result]:
        future: Future[_Result] = Future()
        self.pending[future] = None
        self._queue.put((future, work, claims.caller()))
        return future

    def stop(self) -> None:
        """It takes no lock, since the garbage collector may call it in any thread."""
        self._is_stopping = True
        self._queue.put(None)

    def drain(self) -> None:
        if threading.current_thread() is self:
            raise InputError("work on a stream cannot wait for that same stream")
        last = self.add(lambda: None)
        if self._is_stopping or self not in _workers:
            self.join()
        else:
            futures.wait([last])

    def run(self) -> None:
        while self._do_next():
            pass
        _workers.discard(self)

    def _do_next(self) -> bool:
        """A function of its own, so that an idle worker holds no tensors."""
        if (item := self._queue.get()) is None:
            return False
        future, work, claims.on_behalf.of = item
        if _exiting.done():
            future.cancel()
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except BaseException as error:  # noqa: BLE001 - it is raised by the future
                future.set_exception(error)
        del self.pending[future]
        return True


class RunQueue:
    """Where the runs of an engine or a context go that name no stream of ours."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._own: Stream | None = None
        self._followers: weakref.WeakValueDictionary[int, Stream] = weakref.WeakValueDictionary()

    def add(
        self, run: Callable[..., _Result], stream: Stream | int | None, *mappings: Any
    ) -> Future[_Result]:
        """Queue a call on mappings from names to tensors."""
        waits: list[Callable[[], None]] = []
        arguments = [_all_handed_over(mapping, waits) for mapping in mappings]
        if isinstance(stream, int) and self._device != CPU:
            check_stream(stream)
            waits.append(self._device.gpu().mark(stream))
        elif stream is not None and not isinstance(stream, Stream):
            raise InputError(
                f"{stream!r} is not a stream of {self._device}",
                hint="give a tempra.Stream or, on a GPU, a handle such as stream.cuda_stream",
            )
        with _lock:
            if stream is None:
                stream = self._own = self._own or Stream()
            elif isinstance(stream, int):  # it lasts while it has work
                stream = self._followers[stream] = self._followers.get(stream) or Stream()
        return stream._submit_after(waits, run, *arguments)


def _all_handed_over(tensors: Any, waits: list[Callable[[], None]]) -> Any:
    if not isinstance(tensors, Mapping):
        return tensors  # the run refuses it
    return {name: _handed_over(repr(name), x, waits) for name, x in tensors.items()}


def _handed_over(name: str, tensor: Any, waits: list[Callable[[], None]]) -> Any:
    """A tensor for another thread, which must first call the `waits`.

    Another library's is ready only in the order of the CUDA stream that is current in this thread.
    """
    if type(tensor) is Tensor or (device := device_of(tensor)) == CPU:
        return tensor
    try:
        ours = Tensor._over(view_of(name, tensor))
    except InputError:
        return tensor  # so that the error comes again, and reaches the future
    waits.append(device.gpu().mark(device.gpu().intake))
    return ours


def synchronize_all() -> None:
    for worker in _workers.copy():
        worker.drain()


def _at_exit() -> None:
    """Work that has begun is finished while its memory still exists. The rest is cancelled."""
    _exiting.set_result(None)
    synchronize_all()


def _after_fork() -> None:
    """The workers are gone. Each stream gets a new one, and their work fails."""
    global _lock
    _lock = threading.RLock()
    lost = [future for worker in _workers for future in worker.pending]
    _workers.clear()
    for future in lost:
        future._condition = threading.Condition()  # a worker may have held it
        if not future.done():
            future._done_callbacks.clear()  # type: ignore[attr-defined]  # they are the parent's
            future.set_exception(DeviceError("this work was queued by the parent process"))


_exiting: futures.Future[None] = futures.Future()
atexit.register(_at_exit)
os.register_at_fork(after_in_child=_after_fork)
