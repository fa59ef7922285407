"""Depthwise convolution: no sum over channels, so no tensor cores, and mostly memory traffic."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from tempra.backends.cuda.kernels.tactic import Size, Tactic
from tempra.backends.cuda.targets import Architecture
from tempra.backends.cuda.triton.writer import Writer
from tempra.lowering.formulas.bodies import under_window
from tempra.lowering.kernels import TOTAL, ConvKernel
from tempra.symbolic import dims, scalar
from tempra.symbolic.dims import Dim
from tempra.symbolic.scalar import Scalar

MOST_TAPS = 128  # they are written out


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
        if len(taps) * self.vector <= 64:
            for tap in taps:
                out.preload(kernel.weights[channel, *tap, 0], weights_only=True)
        out.wait_for_previous_kernel()
        read = functools.cache(lambda *source: kernel.x.at_or([image, *source, channel], 0))
        sums, stored = [scalar.const(0, TOTAL.dtype)] * len(pixels), []
        for tap in taps:
            weight = kernel.weights[channel, *tap, 0]
            for number, pixel in enumerate(pixels):
                sums[number] += read(*under_window(kernel.windows, pixel, tap)) * weight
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
            code = out.result(kernel.result, position, value, (self.length,))
            out.store(kernel.result, position, code, inside)
            stored.append((code, inside))
        return stored


def patch_instructions(kernel: ConvKernel, tactic: Patches) -> float:
    """Roughly what one thread issues, with a penalty for the registers that it holds."""
    taps, pixels = math.prod(window.size for window in kernel.windows), math.prod(tactic.patch)
    reads = math.prod(
        min((side - 1) * window.stride + window.size, side * window.size)
        for side, window in zip(tactic.patch, kernel.windows, strict=True)
    )
    work = pixels * (taps + 6) * tactic.vector + (reads + taps) * (tactic.vector + 5) + 60
    return work * (1 + (pixels + reads / 2) * tactic.vector / 300)


def depthwise_tactics(kernel: ConvKernel, size: Size, gpu: Architecture) -> Sequence[Patches]:
    images, *space, channels = map(size, kernel.result.shape)
    taps = math.prod(window.size for window in kernel.windows)
    patches = {
        ((1,) * len(space) + patch)[-len(space) :]
        for patch in [(1, 1), (2, 1), (2, 2), (4, 1), (4, 2), (7, 1), (7, 2), (4, 4)]
    }
    tactics = [
        Patches(patch=patch, vector=vector, warps=4)
        for patch in sorted(patches)
        for vector in (1, 2, 4, 8)
        if channels % vector == 0
        and math.prod(patch) * vector <= 64
        and math.prod(patch) * taps <= 400
    ]

    def instructions(tactic: Patches) -> float:
        """Issued by the busiest scheduler, with a penalty for too few warps to hide loads."""
        threads = images * tactic.count_in(space) * channels / tactic.vector
        return patch_instructions(kernel, tactic) * (threads / (128 * gpu.processors) + 3)

    return sorted(tactics, key=instructions)
