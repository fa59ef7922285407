"""Dense and grouped convolution, as a product whose left operand is never gathered into patches."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tempra.backends.cpu.kernels.matmul import TiledProduct
from tempra.backends.cpu.kernels.tiles import best_tile
from tempra.backends.cpu.llvm.multipliers import multiplier_for
from tempra.backends.cpu.machines import Machine
from tempra.backends.cpu.operands import as_left, depth_loops, packed, with_sign_restored
from tempra.lowering.bodies import under_window
from tempra.lowering.kernel_graph import KernelBuilder
from tempra.lowering.kernels import ConvKernel
from tempra.lowering.lazy import Lazy, Position, natural_order, unflatten
from tempra.scheduling.staging import with_padding, with_stored_image, without_reductions
from tempra.symbolic import dims
from tempra.symbolic.dims import Dim

_FEW_CHANNELS = 8  # up to this many, an image is read plane by plane if that is how it lies


@dataclass(frozen=True)
class DirectConvolution(TiledProduct):
    """A row is a pixel, and the batch is the group. The depth's loops walk the window in place.

    The image carries its padding, so no load is masked. With channels last, a row of the window is
    one contiguous run.
    """

    kind = "convolution"
    interleaves_batch = True


def add_convolution(builder: KernelBuilder, machine: Machine, conv: ConvKernel) -> None:
    multiplier = multiplier_for(machine, conv)
    conv = _in_whole_groups(replace(conv, x=without_reductions(builder, conv.x)), multiplier.group)
    x, groups = conv.x, conv.groups
    filters, *taps, channels = conv.weights.shape
    rank = len(x.shape)
    by_planes = natural_order(x)[-1] != rank - 1 and dims.at_most(channels * groups, _FEW_CHANNELS)
    by_planes &= multiplier.group == 1
    order = (0, rank - 1, *range(1, rank - 1)) if by_planes else tuple(range(rank))
    depth_order = [axis - 1 for axis in order[1:]]

    left = _windows(as_left(x, multiplier), conv, depth_order)
    is_contiguous = by_planes or x.stride(rank - 1) == 1
    if _pads(conv) or not is_contiguous or depth_loops(left, multiplier) is None:
        conv = with_padding(conv)
        conv = replace(conv, x=as_left(conv.x, multiplier))
        conv = with_stored_image(builder, conv, multiplier.left, order)
        left = _windows(conv.x, conv, depth_order)

    each = filters // groups
    weights = conv.weights.reshaped(groups, each, *taps, channels)
    weights = weights.transposed(0, *(2 + axis for axis in depth_order), 1)
    weights = weights.reshaped(groups, dims.product(taps) * channels, each)
    tile = best_tile(machine, each, multiplier)
    right = packed(builder, weights, tile.columns, multiplier)
    result = conv.result.viewed(
        lambda y: y.reshaped(left.shape[1], groups, each).transposed(1, 0, 2)
    )
    result = with_sign_restored(builder, conv, result, weights, multiplier)
    builder.add(DirectConvolution(result, left, right, tile))


def _in_whole_groups(conv: ConvKernel, size: int) -> ConvKernel:
    """With zeros added, until a row of the window is a multiple of what one instruction takes.

    They are more channels, or more taps if that makes fewer. In floats, a tap could meet a NaN.
    """
    *pixels, _ = conv.x.shape
    *taps, channels = conv.weights.shape
    if (wider := dims.ceildiv(channels, size) * size) == channels:
        return conv
    *windows, last = conv.windows
    longer = next(n for n in itertools.count(last.size) if n * channels % size == 0)
    is_one_run = conv.groups == 1 and last.dilation == 1
    if is_one_run and conv.is_integer and dims.at_most(longer * channels + 1, last.size * wider):
        weights = conv.weights.padded((0,) * (len(taps) + 1), (*taps[:-1], longer, channels))
        return replace(conv, weights=weights, windows=(*windows, replace(last, size=longer)))
    x = conv.x.reshaped(*pixels, conv.groups, channels)
    x = x.padded((0,) * len(x.shape), (*x.shape[:-1], wider)).reshaped(*pixels, conv.groups * wider)
    weights = conv.weights.padded((0,) * (len(taps) + 1), (*taps, wider))
    return replace(conv, x=x, weights=weights)


def _pads(conv: ConvKernel) -> bool:
    return not all(
        dims.at_most(window.before, 0) and dims.at_most(window.reach, size)
        for window, size in zip(conv.windows, conv.x.shape[1:-1], strict=True)
    )


def _windows(x: Lazy, conv: ConvKernel, depth_order: Sequence[int]) -> Lazy:
    """x as [group, pixel, *depth]. The depth is the taps and the channel, in the given order."""
    sizes, pixels = conv.weights.shape[1:], conv.result.shape[:-1]

    def source(at: Position) -> list[Dim]:
        group, row, *depth = at
        image, *pixel = unflatten(row, pixels)
        *tap, channel = (depth[depth_order.index(axis)] for axis in range(len(sizes)))
        return [image, *under_window(conv.windows, pixel, tap), group * sizes[-1] + channel]

    return x.view((conv.groups, dims.product(pixels), *(sizes[n] for n in depth_order)), source)
