"""Portable twins of `tempra.backends.cuda.triton.intrinsics`, for Triton's interpreter."""

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

from tempra.backends.cuda.triton import intrinsics


def _numpy(function):
    def twin(*tensors):
        tensors = tl.broadcast(*tensors) if len(tensors) == 2 else tensors
        first = tensors[0]
        data = np.asarray(function(*(x.handle.data for x in tensors)), first.handle.data.dtype)
        return _like(first, data, first.dtype)

    return twin


def _rows(ufunc):
    return _numpy(lambda x: ufunc.reduce(x, 1, keepdims=True))


def _like(x, data, dtype):
    kind = tl.block_type(dtype, list(data.shape)) if x.type.is_block() else dtype
    return tl.tensor(TensorHandle(data, dtype), kind)


def _saturating(dtype, plain):
    low, high = np.iinfo(plain).min, np.iinfo(plain).max
    return lambda x: _like(x, np.rint(x.handle.data).clip(low, high).astype(plain), dtype)


def to_half(x, status, number, assembly, constraints, pack):
    values = x.handle.data
    assert values.size >= pack
    sizes = np.abs(values) if "abs.f32" in assembly else values
    if ((sizes >= 65520) & (sizes < np.inf)).any():
        tl.store(status, number)
    return x.to(tl.float16)


def dot_3xtf32(a, b):
    return tl.dot(a, b, input_precision="ieee")


def dot_unsigned(a, b, total):
    assert (a.dtype, b.dtype) == (tl.uint8, tl.int8)
    return _like(
        total, total.handle.data + a.handle.data.astype(np.int32) @ b.handle.data, tl.int32
    )


def load_in_any_layout(addresses, assembly, constraints):
    return tl.load(addresses)


def summed(x, axes):
    return _numpy(lambda data: data.sum(axes))(x)


def two_row_sums(x, y):
    return row_add(x), row_add(y)


def segmented_scan(x, starts, function):
    ufunc = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}[function]
    totals, starts = x.handle.data.copy(), starts.handle.data.astype(bool)
    for n in range(1, len(totals)):
        totals[n] = np.where(starts[n], totals[n], ufunc(totals[n - 1], totals[n]))
    return _like(x, totals, x.dtype)


def wait_for_previous_kernel():
    """Interpreted kernels never overlap."""


def prefetch(*places):
    """There is no cache to fill."""


def library(name, x):
    return _numpy(getattr(np, name))(x)


exact_rate = intrinsics.exact_rate.fn
launch_dependents = wait_for_previous_kernel
launch_dependents_if = prefetch_lines = prefetch_descriptor = prefetch
tanh = rough_tanh = _numpy(np.tanh)
power, remainder, nearest = map(_numpy, (np.power, np.fmod, np.rint))
to_int8, to_uint8 = _saturating(tl.int8, np.int8), _saturating(tl.uint8, np.uint8)
row_add, row_mul, row_max, row_min = map(_rows, (np.add, np.multiply, np.maximum, np.minimum))
