"""Tempra compiles an ONNX model into an engine of fused, tuned native kernels, and runs it."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from tempra._version import __version__
from tempra.errors import Error

if sys.platform != "linux":
    raise ImportError(
        f"Tempra runs only on Linux, and this system is {sys.platform!r}. "
        "On Windows, use WSL 2. On macOS, use a Linux container."
    )

if TYPE_CHECKING:
    from tempra.api import (
        Binding,
        Context,
        Engine,
        ErrorRecorder,
        State,
        Stream,
        Summary,
        Tensor,
        build,
        claim,
        copy,
        devices,
        finish,
        init,
        load,
    )
    from tempra.generation import generate

__all__ = [
    "Binding",
    "Context",
    "Engine",
    "Error",
    "ErrorRecorder",
    "State",
    "Stream",
    "Summary",
    "Tensor",
    "__version__",
    "build",
    "claim",
    "copy",
    "devices",
    "finish",
    "generate",
    "init",
    "load",
]


def __getattr__(name: str) -> Any:
    # NumPy loads only when the API is used, so that `tempra --help` answers at once.
    if name not in __all__:
        raise AttributeError(f"module 'tempra' has no attribute {name!r}")
    return getattr(import_module("tempra.generation" if name == "generate" else "tempra.api"), name)


def __dir__() -> list[str]:
    return __all__
