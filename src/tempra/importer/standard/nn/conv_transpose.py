"""ConvTranspose, as an ordinary convolution whose results are interleaved.

Output q * stride + r is the sum of x[q - j] * w[j * stride + r] over j. So each remainder r is a
convolution by its own share of the taps, and no zero is ever multiplied between the inputs.
Weights of a free size are multiplied by every input instead, and the products are overlap-added.
"""

from __future__ import annotations

import itertools

from tempra.errors import ShapeError
from tempra.graph import primitives as p
from tempra.graph.value import Value
from tempra.importer.registry import Ints, importer, one_of
from tempra.importer.standard.nn.columns import overlap_added
from tempra.importer.standard.nn.layers import with_bias
from tempra.importer.standard.nn.windows import per_axis
from tempra.symbolic import dims
from tempra.symbolic.dims import Dim


@importer("ConvTranspose")
def conv_transpose(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    is_same = one_of(
        "auto_pad",
        auto_pad or "NOTSET",
        {"NOTSET": 0, "VALID": 0, "SAME_UPPER": 1, "SAME_LOWER": 1},
    )
    rank, kernel = x.rank - 2, weights.shape[2:]
    if rank < 1 or len(kernel) != rank or kernel_shape not in ((), kernel):
        raise ShapeError(f"weights of {weights.type} and the attributes do not fit {x.type}")
    is_positive = dims.is_at_most(1, dims.product(kernel)) * (group > 0)
    x.graph.require(is_positive, "the kernel {} and the group must be positive", kernel)
    strides, dilations = per_axis("strides", strides, rank), per_axis("dilations", dilations, rank)
    pads, extra = (
        per_axis("pads", pads, 2 * rank, 0),
        per_axis("output_padding", output_padding, rank, 0),
    )
    wanted = per_axis("output_shape", output_shape[-rank:], rank, 0)
    befores, image = [], []
    for n, (size, stride, dilation) in enumerate(zip(x.shape[2:], strides, dilations, strict=True)):
        full = (size - 1) * stride + (kernel[n] - 1) * dilation + 1 + extra[n]
        before: Dim = pads[n]
        outputs = full - pads[n] - pads[n + rank]
        if output_shape or is_same:
            outputs = wanted[n] if output_shape else size * stride
            before = (dims.maximum(full - outputs, 0) + (auto_pad != "SAME_UPPER")) // 2
        x.graph.require(dims.is_at_most(1, outputs), "the pads leave nothing of {}", x.shape)
        befores.append(before)
        image.append(outputs)
    if weights.type.is_static:
        return _by_phases(
            x, weights, bias, group, [*zip(befores, image, strides, dilations, strict=True)]
        )
    columns = _columns(x, weights, group)
    return with_bias(overlap_added(columns, tuple(image), befores, strides, dilations), bias)


def _columns(x: Value, weights: Value, groups: int) -> Value:
    """Each input's contribution to each tap, as [batch, filters, *kernel, *space]."""
    (batch, channels, *space), (_, filters, *kernel) = x.shape, weights.shape
    matrices = weights.reshape(groups, channels // groups, dims.product(weights.shape[1:]))
    pixels = x.reshape(batch, groups, channels // groups, dims.product(space))
    return (matrices.swap_last() @ pixels).reshape(batch, groups * filters, *kernel, *space)


def _by_phases(
    x: Value, weights: Value, bias: Value | None, group: int, axes: list[tuple[Dim, Dim, int, int]]
) -> Value:
    """`axes` has the padding before each spatial axis, its new size, its stride and dilation."""
    rank, strides = len(axes), tuple(stride for _, _, stride, _ in axes)
    windows, crops = [], []
    for n, (before, outputs, stride, dilation) in enumerate(axes):
        if stride > 1:
            weights, dilation = _dilated(weights, n + 2, dilation), 1
        taps = dims.typical(dims.ceildiv(weights.shape[n + 2], stride))
        reach = (taps - 1) * dilation
        skipped = dims.minimum(before // stride, reach)
        start = before - skipped * stride
        count = dims.ceildiv(start + outputs, stride)
        windows.append(p.Window(taps, 1, dilation, reach - skipped, count))
        crops.append((start, outputs))
    phases = x.apply(p.Conv(tuple(windows), group), _as_forward_filters(weights, group, strides))
    phases = phases.unflattened(1, group, *strides, weights.shape[1])
    if bias is not None:
        phases += bias.reshape(group, *[1] * rank, weights.shape[1], *[1] * rank)
    pairs = itertools.chain(*((rank + 3 + n, 2 + n) for n in range(rank)))
    space = (window.outputs * stride for window, stride in zip(windows, strides, strict=True))
    result = phases.transpose(0, 1, rank + 2, *pairs)
    result = result.reshape(x.shape[0], group * weights.shape[1], *space)
    for axis, crop in enumerate(crops, 2):
        result = result.slice(axis, *crop)
    return result


def _dilated(weights: Value, axis: int, dilation: int) -> Value:
    taps = weights.shape[axis]
    spaced = weights.unflattened(axis, taps, 1).padded(axis + 1, 0, dilation - 1)
    joined = spaced.reshape(*p.replaced(weights.shape, axis, taps * dilation))
    return joined.slice(axis, 0, (taps - 1) * dilation + 1)


def _as_forward_filters(weights: Value, groups: int, strides: Ints) -> Value:
    """[channels, filters, *taps] as [groups * remainders * filters, channels / groups, *shares]."""
    channels, filters = weights.shape[:2]
    weights = weights.unflattened(0, groups, channels // groups)
    shares = range(3, 3 + 2 * len(strides), 2)
    for axis, stride in zip(shares, strides, strict=True):
        count = dims.ceildiv(weights.shape[axis], stride)
        whole = weights.padded(axis, 0, count * stride - weights.shape[axis])
        weights = whole.unflattened(axis, count, stride).slice(axis, count - 1, count, -1)
    ordered = weights.transpose(0, *(axis + 1 for axis in shares), 2, 1, *shares)
    return ordered.reshape(
        groups * dims.product(strides) * filters, *ordered.shape[-len(shares) - 1 :]
    )
