"""Portable twins of `tempra.backends.cuda.intrinsics`, for Triton's interpreter."""

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle


def _numpy(function):
    def twin(*tensors):
        tensors = tl.broadcast(*tensors) if len(tensors) == 2 else tensors
        first = tensors[0]
        data = np.asarray(function(*(x.handle.data for x in tensors)), first.handle.data.dtype)
        kind = tl.block_type(first.dtype, list(data.shape)) if first.type.is_block() else first.type
        return tl.tensor(TensorHandle(data, first.dtype), kind)

    return twin


def _rows(ufunc):
    return _numpy(lambda x: ufunc.reduce(x, 1, keepdims=True))


def wait():
    """Interpreted kernels never overlap."""


def prefetch(memory, lines):
    """There is no cache to fill."""


release = wait
tanh = rough_tanh = _numpy(np.tanh)
power, remainder, nearest = map(_numpy, (np.power, np.fmod, np.rint))
row_add, row_mul, row_max, row_min = map(_rows, (np.add, np.multiply, np.maximum, np.minimum))
