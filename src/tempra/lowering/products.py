"""Put matrix products, convolutions and attention into the standard forms of `kernels`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tempra.graph import primitives as p
from tempra.graph.value import Value
from tempra.lowering.formulas.bodies import over_taps, under_window
from tempra.lowering.formulas.lazy import Lazy, Position, position_in, unflatten
from tempra.lowering.kernels import (
    TOTAL,
    AttentionKernel,
    ConvKernel,
    MatmulKernel,
    ProductKernel,
    Store,
)
from tempra.precision.formats import FP8
from tempra.symbolic import dims, scalar
from tempra.symbolic.dtypes import F32, I8, U8, DType, computed_as


def has_template(value: Value) -> bool:
    if not isinstance(value.op, p.PRODUCTS):
        return False
    if value.inputs[0].dtype.itemsize == 1:
        a, b = value.inputs
        is_depthwise = isinstance(value.op, p.Conv) and b.shape[1] == 1 and value.op.groups > 1
        if is_depthwise or (a.dtype, b.dtype) not in ((I8, I8), (U8, I8), (FP8, FP8)):
            return False
    elif computed_as(value.dtype) != F32:
        return False
    if any(0 in x.shape for x in value.inputs) and not isinstance(value.op, p.Attention):
        return False
    return not isinstance(value.op, p.Conv) or value.inputs[1].type.is_static


def result_order(product: Value) -> tuple[int, ...]:
    """The order of the result's axes in memory, which is the one that its users usually want."""
    axes = tuple(range(product.rank))
    if isinstance(product.op, p.Conv):
        return _channels_last(product.rank)
    if isinstance(product.op, p.Attention) and product.rank >= 4:  # heads side by side
        return (*axes[:-3], axes[-2], axes[-3], axes[-1])
    return axes


def product_kernel(
    op: p.Op, operands: Sequence[Lazy], result: Store, precision: DType
) -> ProductKernel:
    if isinstance(op, p.Conv):
        return _convolution(op, operands[0], operands[1], result, precision)
    if isinstance(op, p.Attention):
        return replace(_attention(op, operands, result), precision=precision)
    return replace(_matmul(operands[0], operands[1], result), precision=precision)


def patches(x: Lazy, windows: Sequence[p.Window], groups: int = 1) -> Lazy:
    """x[n, *space, c] as matrices [group, n * pixels, taps * c], with zeros for the padding."""
    images, channels = x.shape[0], x.shape[-1] // groups
    rows = (images, *(window.outputs for window in windows))
    depth = (*(window.size for window in windows), channels)

    def element(at: Position) -> scalar.Scalar:
        (image, *pixel), (*tap, channel) = unflatten(at[1], rows), unflatten(at[2], depth)
        return x.at_or([image, *under_window(windows, pixel, tap), at[0] * channels + channel], 0)

    shape = (groups, dims.product(rows), dims.product(depth))
    return replace(x, shape=shape, value=element(position_in(shape)))


def is_dequantized(x: Lazy) -> bool:
    """Whether an image is an 8-bit tensor with its channels last, and a scale and a zero point."""
    loads = [load for load in x.loads if not load.buffer.is_constant]
    layouts = [(load.dtype.itemsize, dims.stride(load.offset, x.axes[-1])) for load in loads]
    return layouts == [(1, 1)] and not x.reductions and x.cost <= 4


def is_pointwise(conv: ConvKernel) -> bool:
    return conv.groups == 1 and all(
        window.size == 1 and window.before == 0 and dims.at_most(window.reach, size)
        for window, size in zip(conv.windows, conv.x.shape[1:-1], strict=True)
    )


def as_matmul(conv: ConvKernel) -> MatmulKernel:
    """A convolution as the product of its patches and its filters, with a batch of its groups."""
    a = patches(conv.x, conv.windows, conv.groups)
    (groups, rows, depth), filters = a.shape, conv.weights.shape[0] // conv.groups
    b = conv.weights.reshaped(groups, filters, depth).transposed(0, 2, 1)
    result = conv.result.viewed(
        lambda lazy: lazy.reshaped(rows, groups, filters).transposed(1, 0, 2)
    )
    return MatmulKernel(result, a, b, precision=conv.precision, tf32=conv.tf32)


def depthwise_as_formula(conv: ConvKernel) -> Store:
    """The result with the sums in its formula, so that a loop can follow any layout."""
    image, *pixel, channel = position_in(conv.result.shape)

    def term(tap: Position) -> scalar.Scalar:
        element = conv.x.at_or([image, *under_window(conv.windows, pixel, tap), channel], 0)
        return element * conv.weights[channel, *tap, 0]

    return conv.result.replacing({conv.total: over_taps("add", conv.windows, term)})


def _matmul(a: Lazy, b: Lazy, result: Store) -> MatmulKernel:
    *batch, rows, columns = result.shape
    count: dims.Dim
    a = a.broadcast_to(*batch, *a.shape[-2:])
    if all(size == 1 for size in b.shape[:-2]):  # one matrix for the whole batch: more rows
        count, rows = 1, dims.product([*batch, rows])
    else:
        count, b = dims.product(batch), b.broadcast_to(*batch, *b.shape[-2:])
    return MatmulKernel(
        result.viewed(lambda lazy: lazy.reshaped(count, rows, columns)),
        a.reshaped(count, rows, a.shape[-1]),
        b.reshaped(count, b.shape[-2], columns),
    )


def _convolution(
    op: p.Conv, x: Lazy, weights: Lazy, result: Store, precision: DType
) -> ProductKernel:
    perm = _channels_last(len(x.shape))
    result = result.viewed(lambda lazy: lazy.transposed(*perm))
    x, weights = x.transposed(*perm), weights.transposed(*perm)
    conv = ConvKernel(result, x, weights, op.windows, op.groups, precision=precision)
    # TMA can pick every other pixel, but only while it is known as an image.
    stays_image = precision != F32 and any(window.stride > 1 for window in op.windows)
    return as_matmul(conv) if is_pointwise(conv) and not stays_image else conv


def _attention(op: p.Attention, operands: Sequence[Lazy], result: Store) -> AttentionKernel:
    def flat(lazy: Lazy) -> Lazy:
        return lazy.reshaped(dims.product(lazy.shape[:-2]), *lazy.shape[-2:])

    q, k, v, *extras = operands
    shape = (*q.shape[:-1], k.shape[-2])
    arguments = [TOTAL, *(extra.broadcast_to(*shape).value for extra in extras)]
    score = scalar.transform(
        op.score, lambda part: arguments[part.number] if isinstance(part, scalar.Argument) else part
    )
    scores = Lazy(shape, score, F32, tuple(node for extra in extras for node in extra.nodes))
    if shape[-1] != shape[-2]:  # with no keys the sum is empty, not undefined
        total = scalar.select(scalar.less(0, shape[-1]), TOTAL, 0)
        values = replace(result.values, value=scalar.replace(result.values.value, {TOTAL: total}))
        result = replace(result, values=values)
    return AttentionKernel(
        result.viewed(flat),
        flat(q),
        flat(k),
        flat(v),
        flat(scores),
        op.zero_if_undefined,
        op.zero_if_masked,
    )


def _channels_last(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)
