"""Work in a process of its own, so that a crash, a hang or a broken GPU context loses one case."""

import multiprocessing
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, Self

_EXIT_SECONDS = 10


class WorkerError(Exception):
    """The work raised an exception, died, or ran out of time."""


class Worker:
    """Computes `make(*args)` in the background, then calls methods of the result on request."""

    def __init__(self, make: Callable[..., object], *args: object) -> None:
        spawn = multiprocessing.get_context("spawn")
        self._pipe, theirs = spawn.Pipe()
        self._process = spawn.Process(target=_serve, args=(theirs, make, args))
        self._process.start()
        theirs.close()  # Otherwise the worker's death would not close the pipe.
        self._busy = True

    def wait(self, seconds: float | None = None) -> Any:
        """The reply to the work in hand. Call this once, for `make`, before any `call`."""
        if not self._pipe.poll(seconds):
            self.close()
            raise WorkerError("ran out of time")
        try:
            reply = self._pipe.recv()
        except (EOFError, ConnectionError):
            raise self._death() from None
        self._busy = False
        if isinstance(reply, WorkerError):
            self.close()
            raise reply
        return reply

    def call(self, method: str, *args: object, seconds: float | None = None) -> Any:
        try:
            self._pipe.send((method, args))
        except ConnectionError:
            raise self._death() from None
        self._busy = True
        return self.wait(seconds)

    def close(self) -> None:
        self._pipe.close()
        self._process.join(0 if self._busy else _EXIT_SECONDS)
        self._process.kill()
        self._process.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _death(self) -> WorkerError:
        self._process.join(_EXIT_SECONDS)
        return WorkerError(f"the process died with status {self._process.exitcode}")


def in_own_process(
    function: Callable[..., Any], *args: object, seconds: float | None = None
) -> Any:
    with Worker(_unchanged, function) as worker:
        worker.wait()
        return worker.call("__call__", *args, seconds=seconds)


def describe_exception(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line:.300}"


def _unchanged(value: object) -> object:
    return value


def _serve(parent: Connection, make: Callable[..., object], args: tuple[object, ...]) -> None:
    try:
        subject = make(*args)
        parent.send(None)
        while request := _next_request(parent):
            method, args = request
            parent.send(getattr(subject, method)(*args))
    except Exception as error:  # noqa: BLE001 - the parent reports it and carries on
        traceback.print_exc()
        parent.send(WorkerError(describe_exception(error)))


def _next_request(parent: Connection) -> tuple[str, tuple[object, ...]] | None:
    try:
        return parent.recv()
    except EOFError:
        return None
