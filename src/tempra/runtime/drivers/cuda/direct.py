"""The few calls that go to the driver itself, past cuda-bindings.

That spares an `enqueue` the wrapping of each argument and result. They take `pointer`s, and give a
status.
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
