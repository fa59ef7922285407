"""The Triton functions that generated kernels call.

Triton's interpreter cannot run assembly or libdevice, so the tests have a portable twin of each.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def wait_for_previous_kernel():
    """Wait until the kernel before this one has finished. Until then, only weights may be read."""
    tl.extra.cuda.gdc_wait()


@triton.jit
def launch_dependents():
    """Let the next kernel start its blocks, once all of this one's have come this far."""
    tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def launch_dependents_if(condition):
    """With no branch, which would keep Triton from moving anything past it."""
    tl.inline_asm_elementwise(
        """{ .reg .pred go; setp.ne.b32 go, $1, 0; mov.u32 $0, 0;
        @go griddepcontrol.launch_dependents; }""",
        "=r,r",
        [condition.to(tl.int32)],
        tl.int32,
        False,
        1,
    )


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
def prefetch_descriptor(NUMBER: tl.constexpr):
    """Of the kernel's parameter with that number, or else its first copy would wait for memory."""
    tl.inline_asm_elementwise(
        """{ .reg .pred go; .reg .u32 thread; .reg .u64 place;
        mov.u32 thread, %tid.x; mov.u32 $0, 0; setp.eq.u32 go, thread, 0;
        mov.b64 place, kernel_param_"""
        + NUMBER
        + "; cvta.param.u64 place, place; @go prefetch.tensormap [place]; }",
        "=r",
        [],
        tl.int32,
        False,
        1,
    )


@triton.jit
def prefetch_lines(addresses):
    """Start fetching the line at each address into the L2 cache."""
    tl.inline_asm_elementwise(
        "{ mov.u32 $0, 0; prefetch.global.L2 [$1]; }", "=r,l", [addresses], tl.int32, False, 1
    )


@triton.jit
def load_in_any_layout(addresses, ASM: tl.constexpr, CONSTRAINTS: tl.constexpr):
    """Unlike Triton's own load, one in assembly gives its tile no layout."""
    return tl.inline_asm_elementwise(
        ASM, CONSTRAINTS, [addresses], addresses.dtype.element_ty, True, 1
    )


@triton.jit
def tanh(x):
    return libdevice.tanh(x)


@triton.jit
def library(NAME: tl.constexpr, x):
    return getattr(libdevice, NAME)(x)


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


# ptxas makes one instruction of each pair of roundings and their packing.
_FOUR_BYTES = """{ .reg .s32 a, b, c, d, high;
    cvt.rni.s32.f32 a, $1; cvt.rni.s32.f32 b, $2; cvt.rni.s32.f32 c, $3; cvt.rni.s32.f32 d, $4;
    cvt.pack.sat.TYPE.s32.b32 high, d, c, 0; cvt.pack.sat.TYPE.s32.b32 $0, b, a, high; }"""
_TO_INT8, _TO_UINT8 = (tl.constexpr(_FOUR_BYTES.replace("TYPE", kind)) for kind in ("s8", "u8"))


@triton.jit
def to_int8(x):
    return tl.inline_asm_elementwise(_TO_INT8, "=r,f,f,f,f", [x], tl.int8, True, 4)


@triton.jit
def to_uint8(x):
    return tl.inline_asm_elementwise(_TO_UINT8, "=r,f,f,f,f", [x], tl.uint8, True, 4)


@triton.jit
def to_half(x, status, number, ASM: tl.constexpr, CONSTRAINTS: tl.constexpr, PACK: tl.constexpr):
    """Round to float16, and write a fault's number to `status` if a finite value overflows."""
    operands = [x, status.to(tl.int64), number]
    return tl.inline_asm_elementwise(ASM, CONSTRAINTS, operands, tl.float16, True, PACK)


@tl.core.builtin
def _relabelled(x, _semantic=None):
    """As int8, with no operation. Even a bitcast would send a tile through the registers."""
    return tl.tensor(x.handle, tl.block_type(tl.int8, x.type.shape))


@triton.jit
def dot_unsigned(a, b, total):
    """uint8 by int8. Triton has only signed products, so the adapter changes the instruction."""
    return tl.dot(_relabelled(a), b, total, out_dtype=tl.int32)


@triton.jit
def _to_tf32(x):
    return tl.inline_asm_elementwise(
        "cvt.rna.satfinite.tf32.f32 $0, $1;", "=r,f", [x], tl.float32, True, 1
    )


@triton.jit
def dot_3xtf32(a, b):
    """A float32 product on tensor cores, with each operand split into two TF32 parts.

    Tensor cores truncate their sums, so the caller adds this to its total outside them.
    """
    a_high, b_high = _to_tf32(a), _to_tf32(b)
    small = tl.dot(a - a_high, b_high, input_precision="tf32")
    small = tl.dot(a_high, b - b_high, small, input_precision="tf32")
    return tl.dot(a_high, b_high, small, input_precision="tf32")


@triton.jit
def exact_rate(peak, rate):
    """The rate to use in `score * rate - peak * rate`, which must be near 0 at the peak.

    A fused multiply-add rounds only the second product. Where that error would exceed 1, all the
    weight goes to the peak anyway, so the next power of two serves, and its products are exact.
    """
    bits = (rate.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000
    return tl.where(tl.abs(peak) * rate > 2.0**25, bits.to(tl.float32, bitcast=True), rate)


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
def _add_in_segments(a, a_starts, b, b_starts):
    return tl.where(b_starts, b, a + b), a_starts | b_starts


@triton.jit
def _multiply_in_segments(a, a_starts, b, b_starts):
    return tl.where(b_starts, b, a * b), a_starts | b_starts


@triton.jit
def _larger_in_segments(a, a_starts, b, b_starts):
    return tl.where(b_starts, b, _larger(a, b)), a_starts | b_starts


@triton.jit
def _smaller_in_segments(a, a_starts, b, b_starts):
    return tl.where(b_starts, b, _smaller(a, b)), a_starts | b_starts


@triton.jit
def segmented_scan(x, starts, FUNCTION: tl.constexpr):
    """Running totals down the columns, which begin again wherever `starts` is true."""
    if FUNCTION == "add":
        x, _ = tl.associative_scan((x, starts), 0, _add_in_segments)
    elif FUNCTION == "mul":
        x, _ = tl.associative_scan((x, starts), 0, _multiply_in_segments)
    elif FUNCTION == "max":
        x, _ = tl.associative_scan((x, starts), 0, _larger_in_segments)
    else:
        x, _ = tl.associative_scan((x, starts), 0, _smaller_in_segments)
    return x


@triton.jit
def row_add(x):
    return tl.sum(x, 1, keep_dims=True).to(x.dtype)


@triton.jit
def _add_pairs(a, b, c, d):
    return a + c, b + d


@triton.jit
def two_row_sums(x, y):
    return tl.reduce((x, y), 1, _add_pairs, keep_dims=True)


@triton.jit
def row_mul(x):
    return tl.reduce(x, 1, _multiply, keep_dims=True)


@triton.jit
def row_max(x):
    return tl.reduce(x, 1, _larger, keep_dims=True)


@triton.jit
def row_min(x):
    return tl.reduce(x, 1, _smaller, keep_dims=True)
