"""The Triton functions that generated kernels call.

Triton's interpreter cannot run assembly or libdevice, so the tests have a portable twin of each.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def wait():
    """Wait until the kernel before this one has finished. Until then, only weights may be read."""
    tl.extra.cuda.gdc_wait()


@triton.jit
def release():
    """Let the next kernel start its blocks, once all of this one's have come this far."""
    tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def prefetch(memory, lines):
    """Start fetching this block's share of some 128-byte lines into the L2 cache."""
    share = tl.cdiv(lines, tl.num_programs(0))
    first = tl.program_id(0) * share
    size = tl.minimum(share, lines - first) * 128
    tl.inline_asm_elementwise(
        """{ .reg .pred go; .reg .u32 thread;
        mov.u32 thread, %tid.x; mov.u32 $0, 0;
        setp.eq.u32 go, thread, 0; setp.gt.and.s32 go, $2, 0, go;
        @go cp.async.bulk.prefetch.L2.global [$1], $2; }""",
        "=r,l,r",
        [memory + first * 128, size],
        tl.int32,
        False,
        1,
    )


@triton.jit
def tanh(x):
    return libdevice.tanh(x)


@triton.jit
def power(x, y):
    return libdevice.pow(x, y)


@triton.jit
def remainder(x, y):
    return libdevice.fmod(x, y)


@triton.jit
def nearest(x):
    return libdevice.rint(x)


@triton.jit
def rough_tanh(x):
    """One instruction, with a relative error of 2^-11: that of rounding to float16."""
    return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)


@triton.jit
def _multiply(a, b):
    return a * b


@triton.jit
def _larger(a, b):
    return tl.maximum(a, b, tl.PropagateNan.ALL)


@triton.jit
def _smaller(a, b):
    return tl.minimum(a, b, tl.PropagateNan.ALL)


@triton.jit
def row_add(x):
    return tl.sum(x, 1, keep_dims=True).to(x.dtype)


@triton.jit
def row_mul(x):
    return tl.reduce(x, 1, _multiply, keep_dims=True)


@triton.jit
def row_max(x):
    return tl.reduce(x, 1, _larger, keep_dims=True)


@triton.jit
def row_min(x):
    return tl.reduce(x, 1, _smaller, keep_dims=True)
