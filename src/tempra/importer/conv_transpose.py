"""ConvTranspose, as a convolution of the input spread out with zeros, by flipped filters."""

from __future__ import annotations

from tempra.errors import ModelError, ShapeError
from tempra.graph import dims
from tempra.graph import primitives as p
from tempra.graph.dims import Dim
from tempra.graph.value import Value
from tempra.importer.registry import Ints, importer, one_of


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
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    one_of("auto_pad", auto_pad, {"NOTSET": None, "VALID": None})
    rank, kernel = x.rank - 2, weights.shape[2:]
    strides, dilations = strides or (1,) * rank, dilations or (1,) * rank
    pads, output_padding = pads or (0,) * 2 * rank, output_padding or (0,) * rank
    lengths = {*map(len, (kernel, strides, dilations, output_padding)), len(pads) / 2}
    if rank < 1 or lengths != {rank} or kernel_shape not in ((), kernel):
        raise ShapeError(f"weights of {weights.type} and the attributes do not fit {x.type}")
    if not weights.type.is_static or min(group, *strides, *dilations) < 1 or 0 in kernel:
        raise ModelError("the kernel, group, strides and dilations must be fixed and positive")
    windows = []
    for n, size in enumerate(x.shape[2:]):
        taps = dims.typical(kernel[n])
        reach = (taps - 1) * dilations[n]
        outputs = (size - 1) * strides[n] + reach + 1 + output_padding[n] - pads[n] - pads[n + rank]
        x.graph.require(
            dims.is_at_most(1, outputs), "nothing is left of {} after the pads", x.shape
        )
        x = _spread(x, n + 2, strides[n], max(pads[n] - reach, 0))
        windows.append(p.Window(taps, 1, dilations[n], max(reach - pads[n], 0), outputs))
    result = x.apply(p.Conv(tuple(windows), group), _as_forward_filters(weights, group))
    return result if bias is None else result + bias.along(1, x.rank)


def _spread(x: Value, axis: int, stride: int, cropped: int) -> Value:
    """Zeros after each element along an axis, less the first `cropped` positions."""
    size = x.shape[axis]
    if stride > 1:
        nothing: tuple[Dim, ...] = (0,) * (x.rank + 1)
        gaps = p.Pad(nothing, p.replaced(nothing, axis + 1, stride - 1), "constant")
        spaced = x.reshape(*p.replaced(x.shape, axis, size, 1)).apply(gaps, x.like(0))
        x = spaced.reshape(*p.replaced(x.shape, axis, size * stride))
    return x.slice(axis, cropped, dims.maximum(size * stride - cropped, 0)) if cropped else x


def _as_forward_filters(weights: Value, groups: int) -> Value:
    channels, filters, *kernel = weights.shape
    grouped = weights.reshape(groups, channels // groups, filters, *kernel)
    swapped = grouped.transpose(0, 2, 1, *range(3, grouped.rank))
    result = swapped.reshape(groups * filters, channels // groups, *kernel)
    for axis, taps in enumerate(kernel, 2):
        result = result.slice(axis, taps - 1, taps, -1)
    return result
