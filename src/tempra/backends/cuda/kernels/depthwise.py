"""Convolutions in groups of one channel or a few, which are too narrow for tensor cores."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from tempra.backends.cuda.kernels.matmul import column_slices
from tempra.backends.cuda.kernels.tactic import Size, Tactic
from tempra.backends.cuda.targets import Architecture
from tempra.backends.cuda.triton.writer import Writer
from tempra.lowering.formulas.bodies import under_window
from tempra.lowering.kernels import TOTAL, ConvKernel
from tempra.symbolic import dims, scalar
from tempra.symbolic.dims import Dim
from tempra.symbolic.scalar import Scalar

MOST_TERMS = 128  # of a sum, since they are written out
GROUP_WIDTHS: tuple[int, ...] = 1, 2, 4, 8  # in channels, and in filters


def is_direct(conv: ConvKernel) -> bool:
    """Whether a convolution is for this file's tactics."""
    filters, *_, channels = conv.weights.shape
    is_narrow = conv.groups > 1 and {filters // conv.groups, channels} <= {*GROUP_WIDTHS}
    is_short = dims.at_most(dims.product(conv.weights.shape[1:]), MOST_TERMS)
    return is_short and (conv.is_depthwise or (is_narrow and conv.precision.itemsize > 1))


@dataclass(frozen=True, kw_only=True)
class Patches(Tactic):
    """Each thread computes a `patch` of pixels for `vector` neighbouring channels.

    Every tap of every pixel is written out, and equal loads are one expression, so a patch loads
    each of its inputs and weights once. Taps go column by column, to keep few weights alive.
    """

    patch: tuple[int, ...]
    vector: int

    @property
    def length(self) -> int:
        return 32 * self.warps * self.vector

    def count_in(self, space: Sequence[int]) -> int:
        """How many patches cover an image."""
        return math.prod(-(-size // side) for size, side in zip(space, self.patch, strict=True))

    def write(self, kernel: ConvKernel, out: Writer) -> Dim:
        images, *space, channels = kernel.result.shape
        grid = (images, *map(dims.ceildiv, space, self.patch), channels)
        flat = out.tile("x", dims.product(grid), f"{out.program} * {self.length}", self.length)
        self.write_patch(kernel, out, out.split(flat, grid))
        return dims.ceildiv(dims.product(grid), self.length)

    def write_patch(
        self, kernel: ConvKernel, out: Writer, at: Sequence[Dim], where: Scalar = scalar.TRUE
    ) -> list[tuple[str, Scalar]]:
        """The patch at [image, *corner, channel]. Gives each value, and where it was stored."""
        image, *corner, channel = at
        pixels = [
            [
                start * side + step
                for start, side, step in zip(corner, self.patch, steps, strict=True)
            ]
            for steps in itertools.product(*map(range, self.patch))
        ]
        taps = [
            tap[::-1] for tap in itertools.product(*(range(w.size) for w in kernel.windows[::-1]))
        ]
        width = dims.typical(kernel.weights.shape[-1])
        terms = [*itertools.product(taps, range(width))]
        if len(terms) * self.vector <= 64:
            for tap, n in terms:
                out.preload(kernel.weights[channel, *tap, n], weights_only=True)
        out.wait_for_previous_kernel()
        read = functools.cache(lambda *source: self._inputs(kernel, out, [image, *source], channel))
        sums, stored = [scalar.const(0, TOTAL.dtype)] * len(pixels), []
        for tap, n in terms:
            weight = kernel.weights[channel, *tap, n]
            for number, pixel in enumerate(pixels):
                sums[number] += read(*under_window(kernel.windows, pixel, tap))[n] * weight
                out.value(sums[number])
        out.launch_dependents()
        for number, pixel in enumerate(pixels):
            inside = where
            for index, size in zip(pixel, kernel.result.shape[1:-1], strict=True):
                inside &= scalar.less(index, size)
            position = [image, *pixel, channel]
            _, value = kernel.result.at(position)
            out.define(total := out.placeholder(TOTAL.dtype), out.value(sums[number]))
            value = scalar.replace(scalar.masked(value, inside), {TOTAL: total})
            code = out.result(kernel.result, position, value, self._shape)
            out.store(kernel.result, position, code, inside)
            stored.append((code, inside))
        return stored

    @property
    def _shape(self) -> tuple[int, ...]:
        return (self.length,)

    def _inputs(
        self, kernel: ConvKernel, out: Writer, pixel: list[Dim], channel: Dim
    ) -> list[Scalar]:
        """Those of a pixel that a filter sums."""
        return [kernel.x.at_or([*pixel, channel], 0)]


@dataclass(frozen=True, kw_only=True)
class GroupPatches(Patches):
    """Each thread has a whole group, of `vector` filters, and loads its channels as one vector."""

    def write(self, kernel: ConvKernel, out: Writer) -> Dim:
        (images, *space, _), threads = kernel.result.shape, 32 * self.warps
        grid = (images, *map(dims.ceildiv, space, self.patch), kernel.groups)
        flat = out.tile("x", dims.product(grid), f"{out.program} * {threads}", threads, "rows")
        *corner, group = out.split(flat, grid)
        own = out.tile("own", self.vector, "0", self.vector, "columns")
        self.write_patch(kernel, out, [*corner, group * self.vector + own])
        return dims.ceildiv(dims.product(grid), threads)

    @property
    def _shape(self) -> tuple[int, ...]:
        return 32 * self.warps, self.vector

    def _inputs(
        self, kernel: ConvKernel, out: Writer, pixel: list[Dim], channel: Dim
    ) -> list[Scalar]:
        rows, width = self._shape[0], dims.typical(kernel.weights.shape[-1])
        place = channel // self.vector * width + out.tile("c", width, "0", width, "columns")
        value = kernel.x.at_or([*pixel, place], 0)
        tile = out.let(f"tl.broadcast_to({out.value(value)}, ({rows}, {width}))")
        inputs = [out.placeholder(value.dtype) for _ in range(width)]
        for x, code in zip(inputs, column_slices(out, tile, rows, width, width), strict=True):
            out.define(x, code)
        return inputs


def patch_instructions(kernel: ConvKernel, tactic: Patches) -> float:
    """Roughly what one thread issues, with a penalty for the registers that it holds."""
    taps, pixels = math.prod(window.size for window in kernel.windows), math.prod(tactic.patch)
    reads = math.prod(
        min((side - 1) * window.stride + window.size, side * window.size)
        for side, window in zip(tactic.patch, kernel.windows, strict=True)
    )
    terms = taps * dims.typical(kernel.weights.shape[-1])
    work = pixels * (terms + 6) * tactic.vector + (reads + terms) * (tactic.vector + 5) + 60
    return work * (1 + (pixels + reads / 2) * tactic.vector / 300)


def depthwise_tactics(kernel: ConvKernel, size: Size, gpu: Architecture) -> Sequence[Patches]:
    images, *space, channels = map(size, kernel.result.shape)
    terms = size(dims.product(kernel.weights.shape[1:]))
    kind, vectors = Patches, GROUP_WIDTHS
    if not kernel.is_depthwise:
        kind, vectors = GroupPatches, (channels // kernel.groups,)
    patches = {
        ((1,) * len(space) + patch)[-len(space) :]
        for patch in [(1, 1), (2, 1), (2, 2), (4, 1), (4, 2), (7, 1), (7, 2), (4, 4)]
    }
    tactics = [
        kind(patch=patch, vector=vector, warps=4)
        for patch in sorted(patches)
        for vector in vectors
        if channels % vector == 0
        and math.prod(patch) * vector <= 64
        and math.prod(patch) * terms <= 400
    ]

    def instructions(tactic: Patches) -> float:
        """Issued by the busiest scheduler, with a penalty for too few warps to hide loads."""
        threads = images * tactic.count_in(space) * channels / tactic.vector
        return patch_instructions(kernel, tactic) * (threads / (128 * gpu.processors) + 3)

    return sorted(tactics, key=instructions)
