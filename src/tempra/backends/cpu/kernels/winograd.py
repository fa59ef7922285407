"""3 by 3 convolution by Winograd's minimal filtering, from F(2x2, 3x3) to F(4x4, 3x3).

A patch of n by n outputs is At [(G w Gt) * (Bt x B)] A, summed over channels: (n + 2)**2 products
where direct convolution takes 9 n**2. One kernel transforms the input. Another does a matrix
product for each point of the patch, and transforms the sums while they are still in the cache.

The transforms mix all the pixels of a patch. So one that is NaN, infinite or huge would spoil
outputs whose windows do not hold it, and such a patch is computed again by direct convolution.

With a dilation, a patch takes pixels that lie that far apart. A convolution of volumes is
transformed along its last two axes. Without VNNI, bytes are transformed as 16-bit integers, and
their sums are exact.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from tempra.backends.cpu.kernels.convolution import may_be_mostly_padding, share_multiplied
from tempra.backends.cpu.kernels.minimal_filters import (
    FOR_FLOATS,
    FOR_INTEGERS,
    Line,
    MinimalFilter,
)
from tempra.backends.cpu.kernels.prefetch import prefetch_epilogue
from tempra.backends.cpu.kernels.tiles import (
    Left,
    Right,
    RowBlocks,
    Rows,
    Tile,
    best_tile,
    sum_tiles,
)
from tempra.backends.cpu.llvm.emitter import computed
from tempra.backends.cpu.llvm.indices import lane_among
from tempra.backends.cpu.llvm.ir import IrValue, constant
from tempra.backends.cpu.llvm.multipliers import FLOATS, PAIRS, Multiplier, multiplier_for
from tempra.backends.cpu.llvm.routine import Routine, Task
from tempra.backends.cpu.machines import Machine
from tempra.backends.cpu.operands import finished, packed, start_of
from tempra.graph.primitives import Window
from tempra.lowering.formulas.lazy import Lazy, position_in, stored_in, unflatten
from tempra.lowering.kernel_graph import KernelBuilder
from tempra.lowering.kernels import ConvKernel, Store
from tempra.scheduling.staging import with_stored_image
from tempra.symbolic import dims, scalar
from tempra.symbolic.buffer import Buffer
from tempra.symbolic.dims import Dim, Shape
from tempra.symbolic.dtypes import F32, I32
from tempra.symbolic.scalar import Scalar

_LEAST_CHANNELS = 16
_PATCHES = 32  # The sums of a block of so many, for every point, stay in the private cache.
_FUSED_PATCHES = 128  # From here on, there are enough blocks for each thread to have its own.
_SHORT_TILE = 4
_SKEW = 16  # These words between patches put a tile's rows into different cache sets.
_MOST_EXACT_CHANNELS = 2**29 // (9 * 255 * 128)  # The gain takes two of a sum's 32 bits.

# A patch has an outlier if its outputs' magnitudes add up to this many times the least of them,
# plus the floor. Below that, the error that spreads is at most about 0.1% of that.
_OUTLIER_RATIO, _OUTLIER_FLOOR = 2**13, 0.125

# Transforming one point of one vector, on the way in or out, takes as long as this many FMAs.
_TRANSFORM_COST = 8


def _both_ways(
    f: Routine, transform: Callable[[Line], Line], side: int, element: Callable[[int, int], Scalar]
) -> list[Line]:
    """Transform the columns of a square, and then its rows."""
    columns = []
    for x in range(side):
        columns.append(transform([element(y, x) for y in range(side)]))
        for value in columns[-1]:  # Emit it now, while its operands are in registers.
            f.value(value)
    return [transform(row) for row in zip(*columns, strict=True)]


@dataclass(frozen=True)
class WinogradInput(Task):
    """result[patch, point, c] = (Bt x B)[point], where x already has its padding as a formula."""

    kind = "winograd input"

    x: Lazy
    filter: MinimalFilter
    grid: Shape  # It counts the patches by image, row and column.
    dilations: tuple[int, int]
    multiplier: Multiplier

    @property
    def operands(self) -> tuple[Lazy, ...]:
        return (self.x,)

    def emit(self, f: Routine) -> None:
        patches, points, channels = self.result.shape
        vectors = dims.ceildiv(channels, f.machine.lanes * self.multiplier.group)
        for (patch,), start, stop in f.share((patches,), vectors, 4 * points):
            self.emit_patch(f, patch, self.result.buffer, patch, start, stop)

    @property
    def stride(self) -> Dim:
        return dims.product(self.result.shape[1:]) + _SKEW * self.multiplier.group

    def emit_patch(
        self, f: Routine, patch: Dim, buffer: Buffer, slot: Dim, start: Dim, stop: Dim | None
    ) -> None:
        """The vectors of channels from `start` to `stop`, or to the end, into one slot."""
        corner, channels = self.corner(f, patch), self.x.shape[3]

        def element(channel: Dim, y: int, x: int) -> Scalar:
            return self.x[*self.pixel(corner, y, x), channel].to(buffer.dtype)

        for channel in f.vectors(channels, start, stop, f.machine.lanes * self.multiplier.group):
            rows = _both_ways(
                f, self.filter.inputs, self.filter.size + 2, partial(element, channel)
            )
            for point, value in enumerate(itertools.chain(*rows)):
                f.store(buffer, slot * self.stride + point * channels + channel, value)

    def corner(self, f: Routine, patch: Dim) -> Shape:
        """A patch's image, and its first row and column of outputs."""
        image, *place = map(f.let, unflatten(patch, self.grid))
        steps = zip(place, self.dilations, strict=True)
        return image, *(n // d * d * self.filter.size + n % d for n, d in steps)

    def pixel(self, corner: Shape, y: Dim, x: Dim) -> Shape:
        (image, top, left), (down, across) = corner, self.dilations
        return image, top + y * down, left + x * across


@dataclass(frozen=True)
class WinogradProduct(Task):
    """The convolution's result, from transformed patches and right[panel, point, c, column].

    With many patches the source is `fused`: a block is transformed into scratch memory when it is
    needed. With few, threads share each block, and the source runs first as a step of its own.
    """

    kind = "winograd"

    source: WinogradInput
    fused: bool
    right: Lazy
    tile: Tile

    @property
    def operands(self) -> tuple[Lazy, ...]:
        transformed = stored_in(self.source.result.buffer, (self.source.result.buffer.size,))
        return self.source.x, self.right, *[transformed] * (not self.fused)

    @property
    def multiplications(self) -> Dim:
        return dims.product(self.source.result.shape) * self.result.shape[3]

    @property
    def arithmetic(self) -> str:
        return self.tile.multiplier.name

    @property
    def tactic(self) -> str:
        return f"patches of {self.source.filter.size}, {self.tile.rows}x{self.tile.columns} tiles"

    def emit(self, f: Routine) -> None:
        (patches, points, channels), tile = self.source.result.shape, self.tile
        filters = self.result.shape[3]
        blocks = RowBlocks(patches, self._most_patches(f.machine) // tile.rows * tile.rows, tile)
        stride = points * tile.columns + _SKEW
        sums = f.scratch(blocks.most * stride, tile.multiplier.total)
        cycles = blocks.height * points * tile.cycles(channels // tile.multiplier.group)

        def place(point: Dim, top: Dim, row: Dim) -> Dim:
            return (top + row) * stride + point * tile.columns

        for (number,), start, stop in f.share((blocks.count,), tile.panels(filters), cycles):
            rows = blocks.block(f, number)
            left_for = self._transformed(f, rows)
            for panel in f.loop(stop, start):
                first = panel * tile.columns
                for width in _widths(f, filters, panel, tile):
                    for point in f.loop(points):
                        weights = f.address(*start_of(self.right, (panel, point)))
                        left, right = left_for(point), Right(weights, first, width, is_far=True)
                        places = partial(place, point)
                        for top, height in sum_tiles(f, left, rows, right, sums, places):
                            for row in f.loop(height):
                                self._prefetch(f, rows.first + top + row, point, first)
                # The transform's code is long, so one copy of it serves panels of either width.
                filled = _filled(f, filters, panel, tile)
                for row in f.loop(rows.count):
                    corner = self.source.corner(f, rows.first + row)
                    for column in f.vectors(filled):
                        spread = self._emit_patch(
                            f, sums, row * stride + column, corner, first + column
                        )
                        if spread is not None:
                            with f.when(spread, is_rare=True):
                                self._emit_directly(f, corner, panel, column)

    def _most_patches(self, machine: Machine) -> int:
        """Each block reads all the weights. If they are far, it has enough work to hide that."""
        weight_bytes = dims.typical(dims.product(self.right.shape)) * self.right.dtype.itemsize
        return max(_PATCHES, 5 * machine.fetch_cost // 3 * (weight_bytes > 2 * machine.cache))

    def _transformed(self, f: Routine, rows: Rows) -> Callable[[Dim], Left]:
        """The left operand for each point."""
        source, channels = self.source, self.source.x.shape[3]
        buffer, first, group = source.result.buffer, rows.first, self.tile.multiplier.group
        if self.fused:
            buffer, first = f.scratch(rows.among.most * source.stride, buffer.dtype), 0
            with f.unless_done(rows.first):
                for row in f.loop(rows.count):
                    source.emit_patch(f, rows.first + row, buffer, row, 0, None)
        depth = ((channels // group, group),)
        return lambda point: Left(
            buffer, lambda row: (first + row) * source.stride + point * channels, depth
        )

    def _prefetch(self, f: Routine, patch: Dim, pixel: Dim, column: Dim) -> None:
        """One pixel of a patch's outputs for each of the first points, to spread the traffic."""
        size = self.source.filter.size
        for _ in f.if_less(pixel, size * size):
            corner = self.source.corner(f, patch)
            position = *self.source.pixel(corner, pixel // size, pixel % size), column
            prefetch_epilogue(f, self.result, position, self.tile.columns)

    def _emit_patch(
        self, f: Routine, sums: Buffer, offset: Dim, corner: Shape, k: Dim
    ) -> IrValue | None:
        """Store a patch's outputs. For floats, gives whether the patch has an outlier."""
        sizes = _Magnitudes(f, k) if sums.dtype == F32 else None
        size, gain = self.source.filter.size, self.source.filter.gain**2

        def element(y: int, x: int) -> Scalar:
            return scalar.load(sums, offset + (y * (size + 2) + x) * self.tile.columns)

        def inside(axis: int, step: int) -> Scalar:
            extent, dilation = self.result.shape[axis], self.source.dilations[axis - 1]
            is_sure = step == 0 or extent % (size * dilation) == 0
            return scalar.TRUE if is_sure else scalar.less(corner[axis] + step * dilation, extent)

        for y, totals in enumerate(_both_ways(f, self.source.filter.outputs, size + 2, element)):
            with f.when(f.value(inside(1, y))):
                for x, total in enumerate(totals):
                    with f.when(f.value(inside(2, x))):
                        position = *self.source.pixel(corner, y, x), k
                        f.store(*finished(self.result, position, _divided(total, gain)))
                        if sizes:
                            sizes.include(total)
        return sizes.has_outlier() if sizes else None

    def _emit_directly(self, f: Routine, corner: Shape, panel: Dim, column: Dim) -> None:
        """A patch's outputs from their own windows, with the taps recovered from `right`."""
        source, method = self.source, self.source.filter

        def steps(axis: int) -> Dim:
            room = self.result.shape[axis] - corner[axis]
            return dims.minimum(dims.ceildiv(room, source.dilations[axis - 1]), method.size)

        def window(y: Dim, x: Dim, c: Dim) -> Scalar:
            terms = []
            for (dy, rows), (dx, columns) in itertools.product(
                enumerate(method.recovery), repeat=2
            ):
                parts = [
                    self.right[panel, a * (method.size + 2) + b, c, column] * (rows[a] * columns[b])
                    for a, b in itertools.product(rows, columns)
                ]
                element = source.x[*source.pixel(corner, y + dy, x + dx), c]
                terms.append(element.to(F32) * sum(parts[1:], parts[0]))
            return sum(terms[1:], terms[0])

        for y in f.loop(steps(1)):
            for x in f.loop(steps(2)):
                total = f.variable(f.splat(constant(0, "float"), f.machine.lanes))
                for c in f.loop(source.x.shape[3]):
                    total.set(f.value(computed(total.get(), column) + window(y, x, c)))
                position = *source.pixel(corner, y, x), panel * self.tile.columns + column
                f.store(*finished(self.result, position, computed(total.get(), column)))


def _widths(f: Routine, filters: Dim, panel: Dim, tile: Tile) -> Iterator[Dim]:
    """The widths that a panel may have, each in a branch of its own."""
    whole, rest = filters // tile.columns, filters % tile.columns
    if whole == 0 or rest == 0:
        yield rest or tile.columns
        return
    for is_whole in f.either(f.is_less(panel, whole)):
        yield tile.columns if is_whole else rest


def _filled(f: Routine, filters: Dim, panel: Dim, tile: Tile) -> Dim:
    """A panel's width at run time, in a form that shows whether it is of whole vectors."""
    if filters // tile.columns == 0 or filters % tile.columns == 0:
        return dims.minimum(filters, tile.columns)
    unit = tile.lanes if filters % tile.lanes == 0 else 1
    left = (filters - panel * tile.columns) // unit
    return unit * f.let(dims.minimum(left, tile.columns // unit))


class _Magnitudes:
    """The sum and the least of the magnitudes of a patch's outputs, for a vector of filters."""

    def __init__(self, f: Routine, filters: Dim) -> None:
        self.f, self.filters = f, filters
        self.sum, self.least = (
            f.variable(f.splat(constant(start, "float"), f.machine.lanes)) for start in (0, 3e38)
        )

    def include(self, total: Scalar) -> None:
        f, size, least = self.f, self.f.value(scalar.apply("abs", total)), self.least.get()
        self.sum.set(f.binary("fadd", self.sum.get(), size))
        is_less = f.value(scalar.apply("lt", *(computed(x, self.filters) for x in (size, least))))
        self.least.set(f.select(is_less, size, least))

    def has_outlier(self) -> IrValue:
        """All the filters vote, since any one of them may have an output near zero by chance."""
        f, (total, least) = (
            self.f,
            (computed(x.get(), self.filters) for x in (self.sum, self.least)),
        )
        excess = f.value(total * (1 / _OUTLIER_RATIO) - least - _OUTLIER_FLOOR)
        if live := f.live_mask(lane_among(dims.variables(self.filters))):
            excess = f.select(live, excess, f.splat(constant(0, "float"), excess.lanes))
        return f.value(~scalar.apply("le", computed(f.across_lanes("add", F32, excess)), 0))


def _divided(total: Scalar, gain: int) -> Scalar:
    """Divide a multiple of the gain that may have wrapped around, using a modular inverse."""
    if gain == 1:
        return total
    twos = (gain & -gain).bit_length() - 1
    inverse = np.uint32(pow(gain >> twos, -1, 2**32)).view(I32)
    return scalar.apply("shr", total * int(inverse), twos)


def quickest_filter(machine: Machine, conv: ConvKernel) -> MinimalFilter | None:
    """The filter that should be quickest, or None if direct convolution should be."""
    if len(conv.windows) == 3 and not conv.is_integer and conv.groups == 1:
        # A vector of channels must not straddle two slices of the volume.
        is_aligned = conv.x.shape[-1] % machine.lanes == 0
        return quickest_filter(machine, _as_planar(conv)) if is_aligned else None
    filters, *_, channels = map(dims.typical, conv.weights.shape)
    is_plain = [(w.size, w.stride) for w in conv.windows] == [(3, 1)] * 2
    if not is_plain or conv.groups > 1 or min(filters, channels) < _LEAST_CHANNELS:
        return None
    if not conv.weights.is_constant or conv.runs_at_load or may_be_mostly_padding(conv):
        return None
    is_unfit = channels % 2 or channels > _MOST_EXACT_CHANNELS
    if conv.is_integer and (is_unfit or multiplier_for(machine, conv).group == 4):
        return None

    def cost(method: MinimalFilter | None) -> float:
        patches = dims.typical(dims.product(_grid(conv, method.size if method else 1)))
        points = (method.size + 2) ** 2 if method else 9 * share_multiplied(conv)
        transforms = _TRANSFORM_COST * patches * (channels + filters) if method else 0
        return points * (max(patches, machine.fetch_cost) * channels * filters + transforms)

    return min((None, *(FOR_INTEGERS if conv.is_integer else FOR_FLOATS)), key=cost)


def add_winograd(
    builder: KernelBuilder, machine: Machine, conv: ConvKernel, method: MinimalFilter
) -> None:
    multiplier = PAIRS if conv.is_integer else FLOATS
    if conv.x.stride(len(conv.x.shape) - 1) != 1:
        conv = with_stored_image(builder, conv, multiplier.left)
    if len(conv.windows) == 3:
        conv = _as_planar(conv)
    x, (filters, _, _, channels), size = conv.x, conv.weights.shape, method.size
    grid, points = _grid(conv, size), (size + 2) ** 2
    before = (0, *(window.before for window in conv.windows), 0)
    space = (
        (dims.ceildiv(w.outputs, size * w.dilation) * size + 2) * w.dilation for w in conv.windows
    )
    x, (down, across) = x.padded(before, (grid[0], *space, channels)), conv.windows

    shape, dtype = (dims.product(grid), points, channels), multiplier.left
    strides = (points * channels + _SKEW * multiplier.group, channels, 1)
    buffer = builder.buffer(dtype, shape[0] * strides[0])
    nothing = Lazy(shape, scalar.const(0, dtype), dtype)
    store, dilations = Store.strided(buffer, strides, nothing), (down.dilation, across.dilation)
    source = WinogradInput(store, x, method, grid, dilations, multiplier)
    fused = dims.typical(shape[0]) >= _FUSED_PATCHES
    if not fused:
        builder.add(source)
    tile = best_tile(machine, filters, multiplier)
    if conv.is_integer:  # Integer sums have no latency to hide, and short tiles fit few patches.
        tile = replace(tile, rows=min(tile.rows, _SHORT_TILE))
    right = _transformed_weights(builder, conv.weights, method, tile)
    builder.add(WinogradProduct(conv.result, source, fused, right, tile))


def _as_planar(conv: ConvKernel) -> ConvKernel:
    """A convolution of volumes as one of images, whose channels are the slices under a window."""
    (first, *windows), (count, _, height, width, channels) = conv.windows, conv.x.shape
    filters, slices, *taps, _ = conv.weights.shape
    shape = (count * first.outputs, height, width, slices * channels)
    image, y, x, c = position_in(shape)
    volume, z = unflatten(image, (count, first.outputs))
    value = conv.x.at_or([volume, first.source(z, c // channels), y, x, c % channels], 0)
    return replace(
        conv,
        result=conv.result.viewed(lambda lazy: lazy.reshaped(shape[0], *lazy.shape[2:])),
        x=replace(conv.x, shape=shape, value=value),
        weights=conv.weights.transposed(0, 2, 3, 1, 4).reshaped(filters, *taps, shape[3]),
        windows=tuple(windows),
    )


def _grid(conv: ConvKernel, size: int) -> Shape:
    def patches(window: Window) -> Dim:
        """As many as the dilation lie interleaved. Those that would start outside are left out."""
        length, dilation = window.outputs, window.dilation
        if dilation == 1:
            return dims.ceildiv(length, size)
        span = size * dilation
        return length // span * dilation + dims.minimum(length % span, dilation)

    return conv.result.shape[0], *map(patches, conv.windows)


def _transformed_weights(
    builder: KernelBuilder, weights: Lazy, method: MinimalFilter, tile: Tile
) -> Lazy:
    """G w Gt as [panel, point, c, column]. Packing comes first, so that this reads in order."""
    (filters, _, _, channels), dtype = weights.shape, tile.multiplier.right
    matrix = weights.reshaped(filters, 9 * channels).transposed(1, 0)
    w = packed(builder, matrix, tile.columns, tile.multiplier)
    depth = channels // tile.multiplier.group
    factors = builder.literal(np.kron(method.weights, method.weights).astype(dtype))
    shape = (w.shape[0], factors.shape[0], depth, w.shape[2])
    panel, point, c, column = position_in(shape)
    terms = [factors[point, tap] * w[panel, tap * depth + c, column] for tap in range(9)]
    return builder.store(replace(w, shape=shape, value=sum(terms[1:], terms[0])), range(4), dtype)
