"""What every device's runtime provides."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from tempra.errors import DeviceError

if TYPE_CHECKING:
    from tempra.runtime.claims import Share
    from tempra.runtime.tensors.dlpack import TensorView


class DeviceContext(ABC):
    """Runs on one set of weights and one share of a device, for one thread at a time."""

    is_idle = True  # nothing that was enqueued has yet to be waited for

    @abstractmethod
    def run(
        self, feeds: Mapping[str, Any], outputs: Mapping[str, Any] | None = None
    ) -> dict[str, Any]: ...

    def enqueue(
        self, feeds: Mapping[str, Any], outputs: Mapping[str, Any], stream: int | None
    ) -> None:
        raise DeviceError(
            "enqueue needs an engine on a GPU", hint="on the CPU, call run or run_async"
        )

    def synchronize(self) -> None:  # noqa: B027 - where runs are not queued, there is nothing to do
        pass

    def retire(self) -> None:
        """Wait for what was enqueued, on streams that the caller may have destroyed since."""
        self.synchronize()


class Executable(Protocol):
    """A program that is linked, with its weights prepared, on one device. It never changes."""

    def context(
        self, profiles: Sequence[int], share: Share, memory: TensorView | None = None
    ) -> DeviceContext:
        """One that takes the shapes of any of these profiles. `memory` is for its activations."""
