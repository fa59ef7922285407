"""A plugin of two Triton kernels: a grid of two sizes, a temporary, and arguments of each kind."""

import triton
import triton.language as tl

from tempra import plugins
from tempra.plugins import Spec, cdiv, launch


@triton.jit
def total(values):
    return tl.sum(values.to(tl.float32))


@triton.jit
def row_sums(x, sums, columns, block: tl.constexpr = 128):
    at = tl.arange(0, block)
    row = tl.load(x + tl.program_id(0) * columns + at, at < columns, 0)
    tl.store(sums + tl.program_id(0), total(row))


@triton.jit
def flipped(x, sums, y, rows, columns, gain, shift, unused, block: tl.constexpr):
    row, at = tl.program_id(1), tl.program_id(0) * block + tl.arange(0, block)
    value = tl.load(x + row * columns + at, at < columns) * gain + tl.load(sums + row) + shift
    tl.store(y + at * rows + row, value, at < columns)


@plugins.kernel("Flipped")
def flip(x, *, gain: float, shift: int = 0):
    rows, columns = x.shape
    sums, y = Spec([rows], "float32"), Spec([columns, rows], x.dtype)
    launch(row_sums, rows, x, sums, columns, num_warps=2)
    launch(
        flipped, (cdiv(columns, 32), rows), x, sums, y, rows, columns, gain, shift, None, block=32
    )
    return y
