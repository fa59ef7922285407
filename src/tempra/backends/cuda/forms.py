"""Put each kernel into the form that a template takes, adding copies and packed weights."""

from __future__ import annotations

import functools
import math
import operator
from collections import Counter
from dataclasses import replace

from tempra.backends.cuda.kernels.depthwise import MOST_TAPS
from tempra.backends.cuda.kernels.loops import loop_form
from tempra.backends.cuda.kernels.matmul import BAND, Packed, interleaved_column
from tempra.backends.cuda.kernels.sorting import add_sorting, in_order_of_targets
from tempra.backends.cuda.kernels.tactic import power_of_two_below
from tempra.backends.cuda.targets import packs_tightly
from tempra.lowering.encodings import rounded_to_tf32
from tempra.lowering.kernels import AttentionKernel, ConvKernel, Kernel, LoopKernel, MatmulKernel
from tempra.lowering.lazy import Lazy, Position, pointwise, stored_in
from tempra.lowering.products import as_matmul, is_dequantized
from tempra.lowering.schedule import Schedule
from tempra.lowering.serial import ScatterKernel, SortKernel
from tempra.symbolic import dims, scalar
from tempra.symbolic.buffer import Role
from tempra.symbolic.dtypes import F32, DType

VECTOR_BYTES = 16
MOST_PROLOGUE_COST = 5  # of an operand that is computed inside a product, once for each tile
MOST_PROLOGUE_COLUMNS = 512
LEAST_INTERLEAVED = 2**20  # results; fewer are better served by tiles narrower than a band
MOST_COPIED_BYTES = 2**20
MOST_CHUNKS = 16  # of a long reduction; a second kernel adds up their results


def gpu_forms(schedule: Schedule) -> list[Kernel]:
    for kernel in _with_few_readers_of_inputs(schedule.restart(), schedule):
        match kernel:
            case MatmulKernel():
                kernel = _matmul(kernel, schedule)
            case ConvKernel():
                kernel = _convolution(kernel, schedule)
            case AttentionKernel():
                q, k, v = (_in_memory(x, kernel.precision, schedule) for x in kernel.operands[:3])
                kernel = replace(kernel, q=q, k=k, v=v)
            case SortKernel():
                add_sorting(kernel, schedule)
                continue
            case ScatterKernel(function=str()):
                kernel = in_order_of_targets(kernel, schedule)
            case LoopKernel():
                kernel = LoopKernel(
                    replace(kernel.result, values=_in_chunks(kernel.result.values, schedule))
                )
        schedule.add(kernel)
    return [
        loop_form(kernel) if isinstance(kernel, LoopKernel) else kernel
        for kernel in schedule.kernels
    ]


def _with_few_readers_of_inputs(kernels: list[Kernel], schedule: Schedule) -> list[Kernel]:
    """Copy a small input that many layers' scores read, such as a mask.

    Each kernel that reads an input must be patched when the caller's address changes, and that
    costs the host more than one copy costs the GPU.
    """
    scores = [kernel.scores for kernel in kernels if isinstance(kernel, AttentionKernel)]
    readers = Counter(
        x for lazy in scores for x in dict.fromkeys(load.buffer for load in lazy.loads)
    )
    copies = {}
    for buffer, count in readers.items():
        if (
            buffer.role is Role.INPUT
            and count > 2
            and dims.typical(buffer.bytes) <= MOST_COPIED_BYTES
        ):
            (copy,) = schedule.store(stored_in(buffer, (buffer.size,)), [0]).loads
            copies[buffer] = copy.buffer

    def from_copy(part: scalar.Scalar) -> scalar.Scalar:
        if isinstance(part, scalar.Load) and part.buffer in copies:
            return scalar.load(copies[part.buffer], part.offset, part.mask)
        return part

    return [
        replace(k, scores=replace(k.scores, value=scalar.transform(k.scores.value, from_copy)))
        if isinstance(k, AttentionKernel)
        else k
        for k in kernels
    ]


def _matmul(kernel: MatmulKernel, schedule: Schedule) -> MatmulKernel:
    _, rows, columns = map(dims.typical, kernel.result.shape)
    a = _in_chunks(kernel.a, schedule)
    is_simple = not a.reductions and not any(load.position.operands for load in a.loads)
    is_read_rarely = columns <= MOST_PROLOGUE_COLUMNS or rows <= 16
    if not (is_simple and is_read_rarely and a.cost <= MOST_PROLOGUE_COST):
        a = _in_memory(a, kernel.precision, schedule)
    return _packed(replace(kernel, a=a), schedule)


def _in_memory(x: Lazy, precision: DType, schedule: Schedule) -> Lazy:
    """An operand as a view of the right type, which is contiguous along one of its matrix axes."""
    is_ready = x.access and x.access.dtype == precision and 1 in (x.stride(1), x.stride(2))
    return x if is_ready else schedule.store(x, range(3), precision)


def _packed(kernel: MatmulKernel, schedule: Schedule, image: ConvKernel | None = None) -> Packed:
    """Weights are packed with each column's products together, starting on a 16-byte boundary."""
    b, dtype, result = kernel.b, kernel.right_type, kernel.result
    batch, depth, columns = b.shape
    interleaved = (
        b.is_constant
        and result.buffer.dtype.itemsize == 1
        and kernel.precision != F32
        and columns % BAND == 0
        and dims.typical(dims.product(result.shape)) >= LEAST_INTERLEAVED
    )
    if interleaved:
        b = b.view(b.shape, lambda at: (*at[:2], interleaved_column(at[2])))
    if b.is_constant:
        b = replace(b, value=rounded_to_tf32(b.value)) if kernel.tf32 else b
        padded = (batch, columns, _rounded_up(depth, VECTOR_BYTES // dtype.itemsize))
        packed = schedule.dense(b.transposed(0, 2, 1).padded((0, 0, 0), padded), dtype)
        b = packed.view(b.shape, lambda at: (at[0], at[2], at[1]))
    else:
        b = _in_memory(b, dtype, schedule)
    return Packed(
        result, kernel.a, b, interleaved, image, precision=kernel.precision, tf32=kernel.tf32
    )


def _convolution(conv: ConvKernel, schedule: Schedule) -> Kernel:
    x, rank = conv.x, len(conv.x.shape)
    is_ready = x.access and x.access.dtype == conv.precision and x.stride(rank - 1) == 1
    is_aligned = dims.multiple(x.shape[-1]) * conv.precision.itemsize % VECTOR_BYTES == 0
    is_direct = conv.is_depthwise and math.prod(w.size for w in conv.windows) <= MOST_TAPS
    overlaps = any(window.stride < window.size for window in conv.windows)
    if conv.groups == 1 and not overlaps and not is_ready:  # each input is in one patch
        matmul = as_matmul(conv)
        return _matmul(
            replace(matmul, a=schedule.store(matmul.a, range(3), conv.precision)), schedule
        )
    if conv.groups == 1 and not is_aligned:
        is_small = conv.precision.itemsize == 1 and packs_tightly(
            conv.windows, dims.typical(x.shape[-1])
        )
        conv = _with_aligned_pixels(_in_pairs_of_rows(conv) if is_small else conv, schedule)
    elif not is_ready and not (is_direct and is_dequantized(x)):
        conv = replace(conv, x=schedule.store(x, range(rank), conv.precision))
    if is_direct:
        return replace(
            conv, weights=schedule.store(conv.weights, [*range(1, rank), 0], conv.precision)
        )
    return _packed(as_matmul(conv), schedule, conv)


def _in_pairs_of_rows(conv: ConvKernel) -> ConvKernel:
    """A stride of two rows as a stride of one, over pixels that hold the channels of both."""
    down, across = conv.windows
    taps = -(-down.size // 2)

    def paired(x: Lazy, before: dims.Dim, pairs: dims.Dim) -> Lazy:
        count, _, width, _ = x.shape
        x = x.padded((0, before, 0, 0), (count, 2 * pairs, width, 4))
        return x.view(
            (count, pairs, width, 8), lambda at: (at[0], 2 * at[1] + at[3] // 4, at[2], at[3] % 4)
        )

    return replace(
        conv,
        x=paired(conv.x, down.before, down.outputs + taps - 1),
        weights=paired(conv.weights, 0, taps),
        windows=(replace(down, size=taps, stride=1, before=0), across),
    )


def _with_aligned_pixels(conv: ConvKernel, schedule: Schedule) -> ConvKernel:
    """Copy an input of few channels, such as an image, with its padding and whole vectors.

    A row of the window is then one aligned run, and needs no mask. With four channels a vector is
    two pixels, so the window gets an even width, with weights of zero.
    """
    (images, *_, channels), lanes = conv.x.shape, VECTOR_BYTES // conv.precision.itemsize
    *windows, last = conv.windows
    in_pairs = dims.at_most(2 * channels, lanes) and last.dilation == 1 and last.stride % 2 == 0
    channels = lanes // 2 if in_pairs else _rounded_up(channels, lanes)
    windows.append(replace(last, size=last.size + last.size % 2) if in_pairs else last)
    *space, width = (window.reach + window.before for window in windows)
    before = (0, *(window.before for window in windows), 0)
    x = conv.x.padded(before, (images, *space, 2 * dims.ceildiv(width, 2), channels))
    filters = (conv.weights.shape[0], *(window.size for window in windows), channels)
    return replace(
        conv,
        x=schedule.store(x, range(len(before)), conv.precision),
        weights=conv.weights.padded((0,) * len(before), filters),
        windows=tuple(replace(window, before=0) for window in windows),
    )


def _in_chunks(lazy: Lazy, schedule: Schedule) -> Lazy:
    """Share a long sum with few results, such as an image's mean, among more blocks."""
    reductions = lazy.reductions
    if len(reductions) != 1 or reductions[0].function != "add":
        return lazy
    (reduction,) = reductions
    extent, results = reduction.axis.extent, max(dims.typical(dims.product(lazy.shape)), 1)
    chunks = power_of_two_below(min(MOST_CHUNKS, dims.typical(extent) // 512, 32768 // results))
    if chunks < 2 or any(axis not in reduction.variables for axis in lazy.axes if axis.extent != 1):
        return lazy
    length = dims.ceildiv(extent, chunks)

    def partial_sum(at: Position) -> scalar.Scalar:
        def item(step: dims.Dim) -> scalar.Scalar:
            index = at[0] * length + step
            moved: dims.Substitution = dict(
                zip([reduction.axis, *lazy.axes], [index, *at[1:]], strict=True)
            )
            return scalar.guarded(
                scalar.less(index, extent), scalar.substitute(reduction.body, moved), 0
            )

        return scalar.reduce("add", length, item)

    shape = (chunks, *lazy.shape)
    sums = schedule.store(
        replace(pointwise(shape, partial_sum), nodes=lazy.nodes), range(len(shape))
    )
    here = [axis.dim for axis in lazy.axes]
    total = functools.reduce(operator.add, (sums[chunk, *here] for chunk in range(chunks)))
    return replace(lazy, value=scalar.replace(lazy.value, {reduction: total}))


def _rounded_up(size: dims.Dim, multiple: int) -> dims.Dim:
    return dims.ceildiv(size, multiple) * multiple
