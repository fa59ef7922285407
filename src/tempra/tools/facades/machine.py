"""What the facades and the server need of the runtime, beyond the API."""

from __future__ import annotations

from typing import Any

from tempra.api import Engine
from tempra.api.view import EngineView
from tempra.program.cache import cache_folder
from tempra.program.records import ALIGNMENT
from tempra.runtime.devices import FIRST_GPU, Device
from tempra.runtime.recorder import recorded

__all__ = [
    "ALIGNMENT",
    "cache_folder",
    "check_gpu",
    "check_runnable",
    "recorded",
    "wait_for_stream",
]


def check_gpu() -> None:
    """Raise the reason if Tempra cannot use the first GPU."""
    FIRST_GPU.driver  # noqa: B018 - getting it is the check


def check_runnable(engine: Engine) -> None:
    """Raise the reason if the engine lacks weights or is for another machine."""
    EngineView(engine).check_runnable()


def wait_for_stream(device: str, stream: Any) -> None:
    """Wait for all that is queued on a CUDA stream. On the CPU there is nothing to wait for."""
    Device.named(device).driver.record(int(stream or 0)).synchronize()
