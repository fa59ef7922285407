"""The calls that go straight to the driver's library, past cuda-bindings.

There are two reasons for one to be here. On the path of a launch, it saves the wrapping of each
argument and keeps the GIL, which a busy thread would otherwise take at every kernel. Elsewhere, it
names a version of a function that old drivers have too, where the bindings ask for the newest.
Handles must be passed as `pointer`s. Each call gives a status.
"""

from __future__ import annotations

import ctypes
from ctypes import c_uint, c_void_p
from functools import cache
from typing import Any

pointer = c_void_p

_GEOMETRY = [
    (name, c_uint)
    for name in ("grid_x", "grid_y", "grid_z", "block_x", "block_y", "block_z", "shared_bytes")
]


class LaunchConfig(ctypes.Structure):
    """CUlaunchConfig."""

    _fields_ = (*_GEOMETRY, ("stream", c_void_p), ("attributes", c_void_p), ("count", c_uint))


class KernelNode(ctypes.Structure):
    """CUDA_KERNEL_NODE_PARAMS_v2."""

    _fields_ = (
        ("function", c_void_p),
        *_GEOMETRY,
        *((name, c_void_p) for name in ("parameters", "extra", "kernel", "context")),
    )


@cache
def library() -> Any:
    return ctypes.PyDLL("libcuda.so.1")


def sleep(stream: int, microseconds: int) -> None:
    """Hold a stream up. A callback through cuda-bindings would wait for the GIL."""
    library().cuLaunchHostFunc(pointer(stream), ctypes.CDLL(None).usleep, pointer(microseconds))
