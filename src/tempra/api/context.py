"""An execution context of the caller's own, which stays valid through refits and new claims."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import TYPE_CHECKING, Any, Self

from tempra.errors import InputError, ShapeError
from tempra.program.records import ALIGNMENT, Program
from tempra.runtime.claims import share_of
from tempra.runtime.context import DeviceContext, LinkedProgram
from tempra.runtime.drivers.interface import Share
from tempra.runtime.forks import reset_after_fork
from tempra.runtime.recorder import recorded
from tempra.runtime.state import State
from tempra.runtime.streams import Future, RunQueue, Stream
from tempra.runtime.tensors.dlpack import TensorView
from tempra.runtime.tensors.feeds import check_names
from tempra.runtime.tensors.tensor import mark_exported, view_of

if TYPE_CHECKING:
    from tempra.api.engine import Engine


class Context:
    """Activation memory and bindings of its own, over an engine's shared weights.

    A context serves one thread at a time; a second caller waits. At a shape that it has run
    before, and with the caller's own `outputs`, it allocates no tensors.

    In place of an output's tensor, `outputs` may have an allocator: a function that is given the
    shape and the type once they are known, and returns a tensor of them.
    """

    def __init__(self, engine: Engine, profile: int, memory: Any) -> None:
        self._engine: Engine | None = engine
        self._device, self._program, self._profile = engine._device, engine._program, profile
        self._memory = None if memory is None else self._checked(memory)
        self._lock, self._queue = threading.Lock(), RunQueue(engine._device)
        self._inner: DeviceContext | None = None
        self._executable: LinkedProgram | None = None
        self._share: Share = None
        self._captured: list[DeviceContext] = []  # earlier ones, which the caller's graphs may use
        reset_after_fork(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def was_captured(self) -> bool:
        """Whether a CUDA graph of the caller's may use this context, which must then outlive it."""
        inner = self._inner
        return bool(self._captured or (inner and inner.runner.was_captured))

    @recorded
    def run(
        self,
        feeds: Mapping[str, Any],
        outputs: Mapping[str, Any] | None = None,
        *,
        state: State | None = None,
        output_names: Iterable[str] | None = None,
    ) -> dict[str, Any]:
        """Run the model and wait. Each output goes to its tensor in `outputs`, or a new one.

        With `output_names`, only those outputs get a new one. `state` is as in `Engine.run`.
        """
        names = None if output_names is None else checked_output_names(self._program, output_names)
        with self._lock:
            if state is not None:
                return checked_state(state)._run(self._current(), feeds, outputs, names, None)
            try:
                return self._current().run(feeds, outputs, names)
            except ShapeError:
                assert self._engine is not None
                if self._memory or not (untied := self._engine._linked().untied.for_feeds(feeds)):
                    raise
            with untied.context(self._profile) as context:
                return context.run(feeds, outputs, output_names=names)

    @recorded
    def run_async(
        self,
        feeds: Mapping[str, Any],
        outputs: Mapping[str, Any] | None = None,
        *,
        stream: Stream | int | None = None,
    ) -> Future[dict[str, Any]]:
        """Queue `run`, as `Engine.run_async` does."""
        return self._queue.add(self.run, stream, feeds, outputs)

    @recorded
    def enqueue(
        self,
        feeds: Mapping[str, Any],
        outputs: Mapping[str, Any],
        *,
        stream: int | None = None,
        state: State | None = None,
    ) -> None:
        """Queue a run's kernels on a CUDA stream, by default the context's own, without waiting.

        Inputs and outputs are device tensors, which must stay alive until the run is done. An
        input may also be a NumPy array, which is copied. If an earlier run has failed a check by
        now, its error is raised, and nothing is queued. `state` is as in `Engine.run`.

        A call with only device tensors and no state can be captured into a CUDA graph. The context
        must then outlive that graph.
        """
        with self._lock:
            if state is None:
                self._current().enqueue(feeds, outputs, stream)
            else:
                checked_state(state)._enqueue(self._current(), feeds, outputs, stream)

    @property
    def stream(self) -> int:
        """Its own CUDA stream's handle, valid until a refit or a new claim. On a CPU it is 0."""
        with self._lock:
            return self._current().runner.own_stream

    @recorded
    def check(self) -> None:
        """Raise the error of any run of `enqueue` that has failed by now, without waiting."""
        with self._lock:
            if self._inner:
                self._inner.check()

    @recorded
    def synchronize(self) -> None:
        """Wait for the runs of `enqueue`, and raise the error of any that failed."""
        with self._lock:
            if self._inner:
                self._inner.synchronize()

    @recorded
    def close(self) -> None:
        """Wait for the run in progress and those enqueued, and free the memory. Later runs fail."""
        with self._lock:
            try:
                self._let_go()
            finally:
                self._engine, self._memory, self._captured = None, None, []

    def _current(self) -> DeviceContext:
        if self._engine is None:
            raise InputError("the context is closed", hint="get another from engine.context()")
        linked, share = self._engine._link or self._engine._linked(), share_of(self._device)
        executable = linked.executable
        if self._inner is None or executable is not self._executable or share != self._share:
            self._let_go()
            self._inner = executable.context([self._profile], share, self._memory)
            self._executable, self._share = executable, share
        return self._inner

    def _let_go(self) -> None:
        inner, self._inner, self._executable = self._inner, None, None
        if inner:
            self._captured += [inner] * inner.runner.was_captured
            inner.retire()

    def _free_old_weights(self) -> None:
        """Let go of the weights from before a refit. A busy context does that at its next run."""
        if self._lock.acquire(blocking=False):
            if self._inner and self._inner.runner.is_idle:
                self._let_go()
            self._lock.release()

    def _after_fork(self) -> None:
        if self._lock.locked():
            self._lock, self._inner = threading.Lock(), None

    def _checked(self, memory: Any) -> TensorView:
        view = view_of("the context's memory", memory)
        if view.device != self._device or view.address % ALIGNMENT or view.is_read_only:
            raise InputError(
                f"the context's memory must be writable, on {self._device}, "
                f"and start at a multiple of {ALIGNMENT} bytes",
                hint=f'tempra.Tensor(size, "uint8", "{self._device}") does',
            )
        return mark_exported(view)


def checked_output_names(program: Program, names: Iterable[str]) -> list[str]:
    if isinstance(names, str) or not isinstance(names, Iterable):
        raise InputError(f"output_names must be a list of names, not {names!r}")
    check_names("output", [port.buffer.name for port in program.outputs], names := [*names])
    return names


def checked_state(state: Any) -> State:
    if not isinstance(state, State):
        raise InputError(
            f"state must come from engine.state(), and not be a {type(state).__name__}"
        )
    return state


def checked_limit(argument: str, size: Any) -> int:
    if not isinstance(size, Integral) or size < 0:
        raise InputError(f"{argument} must be a whole number of bytes, not {size!r}")
    return int(size)
