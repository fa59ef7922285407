"""The few calls that go to the driver itself, past cuda-bindings.

Those of an `enqueue` take a microsecond less each. They give a status, and take `pointer`s.
"""

from __future__ import annotations

import ctypes
from functools import cache
from typing import Any

pointer = ctypes.c_void_p


@cache
def driver() -> Any:
    return ctypes.CDLL("libcuda.so.1")


def sleep(stream: int, microseconds: int) -> None:
    """Hold a stream up. A callback through cuda-bindings would wait for the GIL."""
    driver().cuLaunchHostFunc(pointer(stream), ctypes.CDLL(None).usleep, pointer(microseconds))
