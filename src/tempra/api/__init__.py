"""What `tempra` exports."""

from tempra.api.building import build
from tempra.api.engine import Binding, Engine
from tempra.api.loading import is_engine, load
from tempra.runtime.context import Context

__all__ = ["Binding", "Context", "Engine", "build", "is_engine", "load"]
