"""What calibration keeps of a tensor, in memory that does not grow, and the range that follows."""

from __future__ import annotations

import math

import numpy as np

from tempra.errors import InputError
from tempra.program.ranges import Range
from tempra.symbolic.dtypes import F32, Array

METHODS = ("entropy", "minmax", "percentile")
BINS = 4096  # The histogram's bins double in width as needed, so at least half are in use.
PERCENTILE = 99.999
SMOOTHS_FROM = 4  # A tensor is smoothed if a channel's peak is this many times the median one's.
OUTLIER = 2  # In such a tensor, the channels from this many times the median are divided.
STRENGTH = 0.5  # how much of a channel's excess, as an exponent, moves into the weights


class Statistics:
    def __init__(self, name: str, *, by_channel: bool) -> None:
        self.name, self.by_channel = name, by_channel
        self._counts, self._top = np.zeros(BINS, np.int64), 0.0
        self._low, self._high = np.zeros(1, F32), np.zeros(1, F32)

    def add(self, values: Array) -> None:
        if values.size == 0:
            return
        values = values.astype(F32, copy=False)
        rows = values.reshape(-1, values.shape[-1] if self.by_channel else 1)
        self._low, self._high = (
            np.minimum(self._low, rows.min(0)),
            np.maximum(self._high, rows.max(0)),
        )
        if not math.isfinite(peak := float(self._peaks.max())):
            raise InputError(
                f"tensor {self.name!r} holds an infinity or NaN, even in fp32",
                hint="check this batch and its preprocessing",
            )
        if not peak:
            return
        self._top = self._top or 2.0 ** max(math.frexp(peak)[1], -100)
        while self._top <= peak:
            merged = self._counts.reshape(-1, 2).sum(1)
            self._counts, self._top = np.pad(merged, (0, BINS // 2)), 2 * self._top
        bins = (np.abs(values.ravel()) * (BINS / self._top)).astype(np.int16)
        self._counts += np.bincount(bins, minlength=BINS)

    def range(self, method: str) -> Range:
        """A smoothed tensor is never clipped: its outliers carry meaning."""
        peaks = self._peaks
        peak, usual = float(peaks.max()), float(np.median(peaks))
        if self.by_channel and peak > SMOOTHS_FROM * usual > 0:
            divisors = np.maximum(peaks / usual, 1) ** STRENGTH
            divisors[peaks < OUTLIER * usual] = 1
            outliers = tuple((int(c), float(divisors[c])) for c in np.flatnonzero(divisors > 1))
            low, high = (self._low / divisors).min(), (self._high / divisors).max()
            return Range(peak, float(low), float(high), outliers)
        low, high = float(self._low.min()), float(self._high.max())
        if method != "minmax" and peak:
            bins = (
                _least_divergence(self._counts, 128 if low else 256)
                if method == "entropy"
                else _percentile(self._counts)
            )
            peak = min(peak, bins * self._top / BINS)
        return Range(peak, max(low, -peak), min(high, peak))

    @property
    def _peaks(self) -> Array:
        return np.asarray(np.maximum(self._high, -self._low))


def _percentile(counts: Array) -> int:
    return int(np.searchsorted(counts.cumsum(), counts.sum() * PERCENTILE / 100)) + 1


def _least_divergence(counts: Array, levels: int) -> int:
    """The number of bins to keep, so that clipping and rounding lose the least information.

    Exact zeros and other repeated values, such as a background's, would outweigh everything else,
    though rounding costs them nothing in this sense. So no bin counts as far above its neighbours.
    """
    used = int(np.flatnonzero(counts)[-1]) + 1
    around = np.lib.stride_tricks.sliding_window_view(np.pad(counts[:used], 4, "reflect"), 9)
    counts = np.minimum(counts[:used], 2 * np.median(around, 1) + 4)

    def divergence(cut: int) -> float:
        clipped, level = counts[:cut].copy(), np.arange(cut) * levels // cut
        clipped[-1] += counts[cut:].sum()
        seen = clipped > 0
        shares = np.bincount(level, counts[:cut]) / np.maximum(np.bincount(level, seen), 1)
        rounded = shares[level][seen]
        if not rounded.all():
            return math.inf
        p, q = clipped[seen] / clipped.sum(), rounded / rounded.sum()
        return float((p * np.log(p / q)).sum())

    return min(range(used, levels - 1, -16), key=divergence, default=used)
