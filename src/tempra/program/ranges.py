"""What calibration found out about a tensor, and how a weight is quantized and stored."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tempra.symbolic.dtypes import F32, Array

SCALES = " (scales)"  # A quantized weight's scales are stored under its name plus this.


class Range(NamedTuple):
    """Magnitudes above `peak` may be clipped.

    A matrix product first divides the `outliers` among its channels, and multiplies its weights to
    match. The values then lie from `low` to `high`.
    """

    peak: float
    low: float
    high: float
    outliers: tuple[tuple[int, float], ...] = ()  # each channel with its divisor

    def divisors(self, channels: int) -> Array:
        divisors = np.ones(channels, F32)
        for channel, divisor in self.outliers:
            divisors[channel : channel + 1] = divisor
        return divisors


class Scaling(NamedTuple):
    """How a weight is quantized: by output channel, and smoothed for the input `tensor`, if any."""

    axis: int  # of the output channels
    tensor: str = ""

    def factors(self, shape: tuple[int, ...], range_: Range) -> Array:
        """What smoothing multiplies a matrix of weights by."""
        return np.expand_dims(range_.divisors(shape[1 - self.axis]), self.axis)


class Packing(NamedTuple):
    """A weight that is stored as flat bytes, each with codes of 2 or 4 bits from its low bits up.

    With an `axis` of output channels, the model has floats, and each block of 32 along the other
    axis stands for (code - 8) * scale. The scales are float16 [channel, block].
    """

    type: str  # of the codes
    shape: tuple[int, ...]
    axis: int | None = None
