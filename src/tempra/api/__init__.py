"""What `tempra` exports."""

from tempra.api.bindings import Binding
from tempra.api.building import build
from tempra.api.context import Context
from tempra.api.engine import Engine
from tempra.api.loading import is_engine, load
from tempra.api.summary import Summary
from tempra.api.system import devices, finish, init
from tempra.runtime.claims import claim
from tempra.runtime.recorder import ErrorRecorder
from tempra.runtime.state import State
from tempra.runtime.streams import Stream
from tempra.runtime.tensors.tensor import Tensor, copy

__all__ = [
    "Binding",
    "Context",
    "Engine",
    "ErrorRecorder",
    "State",
    "Stream",
    "Summary",
    "Tensor",
    "build",
    "claim",
    "copy",
    "devices",
    "finish",
    "init",
    "is_engine",
    "load",
]
