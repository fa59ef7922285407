"""What every device's runtime provides."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from tempra.errors import DeviceError


class Context(ABC):
    """Activation memory and bindings of its own, over an engine's shared weights.

    A context serves one thread at a time; a second caller waits. At a shape that it has run
    before, and with the caller's own `outputs`, it allocates no tensors.
    """

    @abstractmethod
    def run(
        self, feeds: Mapping[str, Any], outputs: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """Run the model and wait. Each output goes to its array in `outputs`, or a new one."""

    def enqueue(
        self, feeds: Mapping[str, Any], outputs: Mapping[str, Any], *, stream: int | None = None
    ) -> None:
        """Queue a run on a CUDA stream, by default the context's own, without waiting.

        Every input and output is a device tensor, which must stay alive until the run is done.
        """
        raise DeviceError("enqueue needs an engine on a GPU", hint="on the CPU, call run")

    def synchronize(self) -> None:  # noqa: B027 - where runs are not queued, there is nothing to do
        """Wait for the queued runs, and raise the error of any that failed."""


class Executable(Protocol):
    """A program that is linked, with its weights prepared, on one device."""

    device: str

    def context(self, profiles: Sequence[int]) -> Context:
        """A new context that takes the shapes of any of these profiles."""
