"""A convolution of an image whose pixels are repeated, as smaller ones of the image itself.

After nearest upsampling by 2, a 3 by 3 window sees only 2 by 2 different pixels. So each of the
four phases of the output is a 2 by 2 convolution, with sums of the taps as its weights. That takes
4/9 of the products, and the large image is never stored.
"""

from __future__ import annotations

import functools
import itertools
import operator
from dataclasses import replace

from tempra.graph.primitives import Window
from tempra.lowering.formulas.lazy import Lazy, Position, position_in
from tempra.lowering.kernels import ConvKernel
from tempra.symbolic import dims, scalar
from tempra.symbolic.scalar import Scalar

FACTOR = 2
LEAST_PIXELS = 2048  # With fewer, reading four sets of weights costs more than the products saved.


def in_phases(conv: ConvKernel) -> list[ConvKernel]:
    """The convolution of each phase, or nothing if the image is not upsampled."""
    if len(conv.windows) != 2 or conv.groups > 1 or conv.precision.itemsize == 1:
        return []
    images, height, width, channels = conv.x.shape
    sizes = (height, width, *(window.outputs for window in conv.windows))
    is_plain = all(
        (w.size, w.stride, w.dilation) == (3, 1, 1) and isinstance(w.before, int)
        for w in conv.windows
    )
    if not is_plain or not conv.weights.is_constant or any(n % FACTOR != 0 for n in sizes):
        return []
    fine = conv.x.reshaped(images, height // FACTOR, FACTOR, width // FACTOR, FACTOR, channels)
    shape = (images, height // FACTOR, width // FACTOR, channels)
    is_repeated = fine.value.variables.isdisjoint([fine.axes[2], fine.axes[4]])
    if not is_repeated or dims.typical(dims.product(shape[:3])) < LEAST_PIXELS:
        return []
    small = fine.view(shape, lambda at: (at[0], at[1], 0, at[2], 0, at[3]))
    return [_phase(conv, small, phase) for phase in itertools.product(range(FACTOR), repeat=2)]


def _phase(conv: ConvKernel, small: Lazy, phase: tuple[int, ...]) -> ConvKernel:
    # Along each axis, the pixel of the small image that each tap reads, relative to the output's.
    steps = [
        [dims.typical(window.source(start, tap)) // FACTOR for tap in range(window.size)]
        for window, start in zip(conv.windows, phase, strict=True)
    ]
    windows = tuple(
        Window(along[-1] - along[0] + 1, 1, 1, -along[0], window.outputs // FACTOR)
        for window, along in zip(conv.windows, steps, strict=True)
    )
    filters, _, _, channels = conv.weights.shape
    shape = (filters, windows[0].size, windows[1].size, channels)
    k, *merged, c = position_in(shape)

    def term(tap: tuple[int, ...]) -> Scalar:
        belongs = scalar.TRUE
        for index, along, number in zip(merged, steps, tap, strict=True):
            belongs &= scalar.apply("eq", scalar.index(index), along[number] - along[0])
        return scalar.select(belongs, conv.weights[k, *tap, c], 0)

    terms = map(term, itertools.product(*(range(window.size) for window in conv.windows)))
    weights = replace(conv.weights, shape=shape, value=functools.reduce(operator.add, terms))

    def source(at: Position) -> Position:
        return at[0], at[1] * FACTOR + phase[0], at[2] * FACTOR + phase[1], at[3]

    outputs = (small.shape[0], *(window.outputs for window in windows), filters)
    result = conv.result.viewed(lambda lazy: lazy.view(outputs, source))
    return replace(conv, result=result, x=small, weights=weights, windows=windows)
