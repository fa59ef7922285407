"""From kernels to machine code, one package for each kind of device."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tempra.backends.interface import Backend


def backend_for(kind: str) -> Backend:
    """The back end for a kind of device, which is imported only when it is first needed."""
    found: Backend = importlib.import_module(f"tempra.backends.{kind}.backend").BACKEND
    return found
