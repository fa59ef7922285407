"""Depthwise convolution: no sum over channels, so no tensor cores, and mostly memory traffic."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tempra.backends.cuda.kernels.tactic import Size, Tactic
from tempra.backends.cuda.targets import Architecture
from tempra.backends.cuda.triton.writer import Writer
from tempra.lowering.formulas.bodies import over_taps, under_window
from tempra.lowering.formulas.lazy import Position, position_in
from tempra.lowering.kernels import TOTAL, ConvKernel, LoopKernel
from tempra.symbolic import dims, scalar
from tempra.symbolic.dims import Dim

MOST_TAPS = 128  # they are written out


def as_loop(conv: ConvKernel) -> LoopKernel:
    """The same sums as a formula, whose threads can follow any layout."""
    image, *pixel, channel = position_in(conv.result.shape)

    def term(tap: Position) -> scalar.Scalar:
        source = under_window(conv.windows, pixel, tap)
        return conv.x.at_or([image, *source, channel], 0) * conv.weights[channel, *tap, 0]

    value = scalar.replace(conv.result.values.value, {TOTAL: over_taps("add", conv.windows, term)})
    values = replace(conv.result.values, value=value, nodes=conv.nodes)
    return LoopKernel(replace(conv.result, values=values))


@dataclass(frozen=True, kw_only=True)
class Patches(Tactic):
    """Each thread computes a `patch` of pixels for `vector` neighbouring channels.

    Every tap of every pixel is written out, and equal loads are one expression, so a patch loads
    each of its inputs and weights once. Taps go column by column, to keep few weights alive.
    """

    patch: tuple[int, ...]
    vector: int

    def write(self, kernel: ConvKernel, out: Writer) -> Dim:
        images, *space, channels = kernel.result.shape
        grid = (images, *map(dims.ceildiv, space, self.patch), channels)
        length, count = 32 * self.warps * self.vector, dims.product(grid)
        flat = out.tile("x", count, f"{out.program} * {length}", length)
        image, *corner, channel = out.split(flat, grid)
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
        sums = [scalar.const(0, TOTAL.dtype)] * len(pixels)
        for tap in taps:
            weight = kernel.weights[channel, *tap, 0]
            for number, pixel in enumerate(pixels):
                sums[number] += read(*under_window(kernel.windows, pixel, tap)) * weight
                out.value(sums[number])
        out.launch_dependents()
        for number, pixel in enumerate(pixels):
            inside = scalar.TRUE
            for index, size in zip(pixel, space, strict=True):
                inside &= scalar.less(index, size)
            position = [image, *pixel, channel]
            _, value = kernel.result.at(position)
            total = scalar.Argument(TOTAL.dtype, number)
            out.define(total, out.value(sums[number]))
            value = scalar.replace(scalar.masked(value, inside), {TOTAL: total})
            code = out.result(kernel.result, position, value, (length,))
            out.store(kernel.result, position, code, inside)
        return dims.ceildiv(count, length)


def depthwise_tactics(kernel: ConvKernel, size: Size, gpu: Architecture) -> Sequence[Tactic]:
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
        threads = images * channels / tactic.vector
        reads = 1
        for extent, side, window in zip(space, tactic.patch, kernel.windows, strict=True):
            threads *= -(-extent // side)
            reads *= min((side - 1) * window.stride + window.size, side * window.size)
        work = (
            math.prod(tactic.patch) * (taps + 6) * tactic.vector
            + (reads + taps) * (tactic.vector + 5)
            + 60
        )
        registers = (math.prod(tactic.patch) + reads / 2) * tactic.vector
        return work * (threads / (128 * gpu.processors) + 3) * (1 + registers / 300)

    return sorted(tactics, key=instructions)
