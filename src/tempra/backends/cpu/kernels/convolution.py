"""Dense and grouped convolution, as a product whose left operand is never gathered into patches."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from tempra.backends.cpu.kernels.dots import DotConvolution, prefers_dots
from tempra.backends.cpu.kernels.loops import Loops
from tempra.backends.cpu.kernels.matmul import TiledProduct
from tempra.backends.cpu.kernels.tiles import IndirectLeft, Rows, Tap, Tile, best_tile
from tempra.backends.cpu.llvm.ir import IrValue
from tempra.backends.cpu.llvm.multipliers import FLOATS, Multiplier, multiplier_for
from tempra.backends.cpu.llvm.routine import Routine
from tempra.backends.cpu.machines import Machine
from tempra.backends.cpu.operands import as_left, depth_loops, packed, start_of, with_sign_restored
from tempra.graph.primitives import Window
from tempra.lowering.formulas.bodies import under_window
from tempra.lowering.formulas.lazy import Lazy, Position, natural_order, unflatten
from tempra.lowering.kernel_graph import KernelBuilder
from tempra.lowering.kernels import ConvKernel, Store
from tempra.lowering.products import depthwise_as_formula
from tempra.scheduling.staging import with_padding, with_stored_image, without_reductions
from tempra.symbolic import dims, scalar
from tempra.symbolic.dims import Dim
from tempra.symbolic.dtypes import F32

_FEW_CHANNELS = 8  # An image in planes stays in planes if it has at most this many channels.
_LONG_TAP = 32  # With this many channels, a tap's products outweigh finding its address.
_WIDE_DILATION = 6  # From here on, a window can outgrow the image that it meets in practice.
_MOST_INSIDE = 0.75  # Padding is skipped if less than this share of the taps is inside the image.


@dataclass(frozen=True)
class DirectConvolution(TiledProduct):
    """A row is a pixel, and the batch is the group. The depth's loops walk the window in place.

    The image carries its padding, so no load is masked. With channels last, a row of the window is
    one contiguous run.
    """

    kind = "convolution"
    interleaves_batch = True


@dataclass(frozen=True, kw_only=True)
class IndirectConvolution(DirectConvolution):
    """A convolution that skips its padding, of which widely dilated windows hold a great deal.

    `left` is the image as [n, *pixel, group, channel], with no padding. A tile skips a tap that is
    outside the image for all its pixels. Otherwise, those for which it is outside read `zeros`.
    """

    windows: tuple[Window, ...]
    zeros: Lazy

    @property
    def operands(self) -> tuple[Lazy, ...]:
        return *super().operands, self.zeros

    @property
    def multiplications(self) -> Dim:
        """Those of the taps inside the image. Tiles across an edge of it do a few more."""
        images, *space, groups, channels = self.left.shape
        taps = map(_taps_inside, self.windows, space)
        return dims.product([images, *taps, groups, channels, self.result.shape[2]])

    @property
    def tactic(self) -> str:
        return f"{super().tactic}, padding skipped"

    def left_of(self, f: Routine, b: Dim, rows: Rows) -> IndirectLeft:
        images, *space, _, channels = self.left.shape
        sizes = tuple(window.size for window in self.windows)
        pixels = (images, *(window.outputs for window in self.windows))
        zeros, group = f.address(*start_of(self.zeros, ())), self.tile.multiplier.group

        def taps_of(row: Dim) -> Tap:
            image, *pixel = map(f.let, unflatten(rows.first + row, pixels))

            def tap(number: Dim) -> tuple[IrValue, IrValue]:
                source = under_window(self.windows, pixel, unflatten(number, sizes))
                is_inside = f.value(reduce(operator.and_, map(scalar.inside, source, space)))
                address = f.address(*start_of(self.left, (image, *source, b)))
                return is_inside, f.select(is_inside, address, zeros)

            return tap

        return IndirectLeft(taps_of, ((dims.product(sizes), 0), (channels // group, group)))


def add_convolution(builder: KernelBuilder, machine: Machine, conv: ConvKernel) -> None:
    multiplier = multiplier_for(machine, conv)
    if multiplier == FLOATS and conv.weights.shape[0] == conv.weights.shape[-1] == 1:
        _add_filter(builder, conv)
        return
    conv = _in_whole_groups(replace(conv, x=without_reductions(builder, conv.x)), multiplier.group)
    # Bytes that `as_left` moves by 128 have padding that is not zero, which cannot be skipped.
    if _skips_padding(conv) and as_left(conv.x, multiplier) is conv.x:
        _add_indirect(builder, machine, conv, multiplier)
    else:
        _add_direct(builder, machine, conv, multiplier)


def _add_filter(builder: KernelBuilder, conv: ConvKernel) -> None:
    """One filter over one channel would leave all but one lane of a tile idle."""
    conv = with_padding(replace(conv, x=without_reductions(builder, conv.x)))
    x, weights = builder.dense(conv.x, F32), builder.dense(conv.weights, F32)
    builder.add(Loops(depthwise_as_formula(replace(conv, x=x, weights=weights))))


def _add_direct(
    builder: KernelBuilder, machine: Machine, conv: ConvKernel, multiplier: Multiplier
) -> None:
    x, rank = conv.x, len(conv.x.shape)
    by_planes = natural_order(x)[-1] != rank - 1 and dims.at_most(x.shape[-1], _FEW_CHANNELS)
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
    result, weights = _as_matrices(conv, depth_order)
    if multiplier == FLOATS and prefers_dots(machine, depth_loops(left), result.shape[2]):
        builder.add(DotConvolution(result, left, builder.dense(weights.transposed(0, 2, 1), F32)))
        return
    result, right, tile = _as_product(builder, machine, conv, multiplier, depth_order)
    builder.add(DirectConvolution(result, left, right, tile))


def _add_indirect(
    builder: KernelBuilder, machine: Machine, conv: ConvKernel, multiplier: Multiplier
) -> None:
    x, channels, last = conv.x, conv.weights.shape[-1], len(conv.x.shape) - 1
    if x.access is None or x.access.dtype != multiplier.left or x.stride(last) != 1:
        x = with_stored_image(builder, conv, multiplier.left).x
    left = x.reshaped(*x.shape[:-1], conv.groups, channels)
    zeros = builder.literal(np.zeros(dims.typical(channels), multiplier.left))
    result, right, tile = _as_product(builder, machine, conv, multiplier, range(last))
    builder.add(IndirectConvolution(result, left, right, tile, windows=conv.windows, zeros=zeros))


def _as_product(
    builder: KernelBuilder,
    machine: Machine,
    conv: ConvKernel,
    multiplier: Multiplier,
    depth_order: Sequence[int],
) -> tuple[Store, Lazy, Tile]:
    """The result as matrices, the packed weights, and their tile."""
    result, weights = _as_matrices(conv, depth_order)
    tile = best_tile(machine, result.shape[2], multiplier)
    right = packed(builder, weights, tile.columns, multiplier)
    return with_sign_restored(builder, conv, result, weights, multiplier), right, tile


def _as_matrices(conv: ConvKernel, depth_order: Sequence[int]) -> tuple[Store, Lazy]:
    """The result as [group, pixel, filter], and the weights as [group, depth, filter]."""
    (filters, *taps, channels), groups = conv.weights.shape, conv.groups
    each, pixels = filters // groups, dims.product(conv.result.shape[:-1])
    weights = conv.weights.reshaped(groups, each, *taps, channels)
    weights = weights.transposed(0, *(2 + axis for axis in depth_order), 1)
    result = conv.result.viewed(lambda y: y.reshaped(pixels, groups, each).transposed(1, 0, 2))
    return result, weights.reshaped(groups, dims.product(taps) * channels, each)


def share_multiplied(conv: ConvKernel) -> float:
    """The share of its taps that a convolution multiplies, at the typical sizes."""
    return _share_inside(conv) if _skips_padding(conv) else 1


def may_be_mostly_padding(conv: ConvKernel) -> bool:
    """Whether a run may bring an image far smaller than a widely dilated window."""
    return any(
        w.dilation >= _WIDE_DILATION
        and not isinstance(size, int)
        and not dims.at_most(2 * w.dilation, size)
        for w, size in zip(conv.windows, conv.x.shape[1:-1], strict=True)
    )


def _skips_padding(conv: ConvKernel) -> bool:
    """Whether a dilated window meets so much padding that finding each tap's address pays."""
    is_dilated = any(w.dilation > 1 for w in conv.windows)
    if not is_dilated or not _pads(conv) or dims.typical(conv.weights.shape[-1]) < _LONG_TAP:
        return False
    # A sound is long in practice, whatever its declared bounds.
    is_at_risk = len(conv.windows) > 1 and may_be_mostly_padding(conv)
    return is_at_risk or _share_inside(conv) < _MOST_INSIDE


def _share_inside(conv: ConvKernel) -> float:
    inside = dims.product(map(_taps_inside, conv.windows, conv.x.shape[1:-1]))
    taps = dims.product(w.outputs * w.size for w in conv.windows)
    return dims.typical(inside) / max(dims.typical(taps), 1)


def _taps_inside(window: Window, size: Dim) -> Dim:
    """How many pairs of an output and a tap fall inside an axis of that size."""

    def outputs_before(position: Dim, tap: int) -> Dim:
        count = dims.ceildiv(position - window.source(0, tap), window.stride)
        return dims.minimum(dims.maximum(count, 0), window.outputs)

    return dims.total(outputs_before(size, t) - outputs_before(0, t) for t in range(window.size))


def _in_whole_groups(conv: ConvKernel, size: int) -> ConvKernel:
    """Pad with zeros, until a row of the window is a multiple of what one instruction takes.

    The zeros are extra channels, or extra taps if that takes fewer. Only integers get extra taps,
    since in floats a zero weight could meet a NaN outside the window.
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
