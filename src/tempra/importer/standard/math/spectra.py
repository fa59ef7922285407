"""DFT and STFT, and the windows and filters that go with them.

A complex number is a last axis of size 2.
"""

from __future__ import annotations

import functools
import math
import operator

from tempra.errors import ModelError
from tempra.graph.graph import Graph
from tempra.graph.value import Value
from tempra.importer.registry import Dims, Sizes, element_type, importer
from tempra.importer.standard.axes import chosen_size, marks
from tempra.importer.standard.math.fourier import fourier
from tempra.symbolic import dims
from tempra.symbolic.dims import Dim
from tempra.symbolic.dtypes import F64, computed_as


@importer("DFT", since=17)
def dft_17(
    x: Value, length: Sizes = (), *, axis: int = 1, inverse: int = 0, onesided: int = 0
) -> Value:
    return dft(x, length, (axis,), inverse=inverse, onesided=onesided)


@importer("DFT", since=20)
def dft(
    x: Value, length: Sizes = (), axis: Dims = (-2,), *, inverse: int = 0, onesided: int = 0
) -> Value:
    message = "axis = {} is not one axis of the signal"
    x.graph.require(int(len(axis) == 1), message, axis)
    *here, is_last = marks(x.graph, axis, x.rank)
    x.graph.require(1 - is_last, message, axis)
    space = x.shape[:-1]
    before = dims.product(
        chosen_size([dims.total(here[n + 1 :])], [size], 1) for n, size in enumerate(space)
    )
    after = dims.product(
        chosen_size([dims.total(here[:n])], [size], 1) for n, size in enumerate(space)
    )
    given = chosen_size(here, space, 0)
    count = length[0] if length else 2 * (given - 1) if inverse and onesided else given
    lines = x.reshape(before, given, after, x.shape[-1]).transpose(0, 2, 1, 3)
    result = _transform(lines, count, bool(inverse), bool(onesided)).transpose(0, 2, 1, 3)
    shape = (chosen_size([mark], [result.shape[1]], n) for mark, n in zip(here, space, strict=True))
    return result.reshape(*shape, result.shape[-1])


@importer("STFT", since=17)
def stft(
    signal: Value,
    step: Sizes,
    window: Value | None = None,
    length: Sizes = (),
    *,
    onesided: int = 1,
) -> Value:
    signal.require_rank(2, 3)
    signal = signal if signal.rank == 3 else signal.reshape(*signal.shape, 1)
    graph, total, hop = signal.graph, signal.shape[1], dims.product(step)
    count = length[0] if length else total if window is None else window.size
    fits = dims.is_at_most(count, total) * dims.is_at_most(1, hop)
    graph.require(fits, "frames of {}, {} apart, do not fit {}", (count,), step, signal.shape)
    if window is not None:
        graph.require(
            dims.is_equal(count, window.size), "a window of {} does not fit", window.shape
        )
        count = window.size
    starts = graph.iota(dims.maximum(total - count, 0) // hop + 1) * hop
    frames = signal.gather(1, starts.along(0, 2) + graph.iota(count))
    frames = frames if window is None else frames * window.along(0, 2)
    return _transform(frames, count, inverse=False, onesided=bool(onesided))


def _transform(x: Value, length: Dim, inverse: bool, onesided: bool) -> Value:
    """Of [..., points, 1 or 2], which is cut or padded with zeros to fit the length."""
    graph, dtype, bins = x.graph, x.dtype, length // 2 + 1
    graph.require(dims.is_at_most(1, length), "a transform cannot have length {}", (length,))
    if x.shape[-1] not in (1, 2):
        raise ModelError(f"the last axis of {x.type} must be 1 for real or 2 for complex numbers")
    is_from_half = inverse and onesided
    points = dims.minimum(x.shape[-2], bins if is_from_half else length)
    x = x.slice(-2, 0, points).cast(computed_as(dtype))
    if is_from_half:  # Each bin stands for its mirror image too.
        x = _is_own_mirror(x, length).select(x, x * 2)
    result = fourier(x, length, bins if onesided and not inverse else length, 1 if inverse else -1)
    if is_from_half:
        result = result.slice(-1, 0, 1)
    elif x.shape[-1] == 1:  # These bins are real. Rounding errors would decide their phase.
        result = (_is_own_mirror(result, length) & (graph.iota(2) > 0)).select(0, result)
    return (result / length if inverse else result).cast(dtype)


def _is_own_mirror(spectrum: Value, length: Dim) -> Value:
    """True for the bin of frequency 0, and for the Nyquist frequency's."""
    twice = spectrum.graph.iota(spectrum.shape[-2]).along(0, 2) * 2
    return twice.map("eq", 0) | twice.map("eq", length)


def _cosine_window(
    terms: tuple[float, ...],
    size: Sizes,
    *,
    graph: Graph,
    output_datatype: int = 1,
    periodic: int = 1,
) -> Value:
    count = dims.product(size)
    angle = graph.iota(count).cast(F64) * math.tau / (count - (not periodic))
    waves = ((angle * n).map("cos") * term for n, term in enumerate(terms))
    return functools.reduce(operator.add, waves).cast(element_type(output_datatype))


_WINDOWS = {"Hann": (0.5, -0.5), "Hamming": (25 / 46, -21 / 46), "Blackman": (0.42, -0.5, 0.08)}
for _name, _terms in _WINDOWS.items():
    importer(f"{_name}Window", since=17)(functools.partial(_cosine_window, _terms))


@importer("HammingWindow", since=29)
def hamming_window(
    size: Sizes,
    *,
    graph: Graph,
    alpha: float = 0.54,
    beta: float = 0.46,
    output_datatype: int = 1,
    periodic: int = 1,
) -> Value:
    return _cosine_window(
        (alpha, -beta), size, graph=graph, output_datatype=output_datatype, periodic=periodic
    )


@importer("MelWeightMatrix", since=17)
def mel_weights(
    bands: Sizes,
    length: Sizes,
    rate: Value,
    lowest: Value,
    highest: Value,
    *,
    output_datatype: int = 1,
) -> Value:
    """Triangles whose corners are evenly spaced in log(1 + hertz / 700)."""
    graph, count, points = rate.graph, dims.product(bands), dims.product(length)
    low, high = ((edge.reshape().cast(F64) / 700).map("log1p") for edge in (lowest, highest))
    mels = graph.iota(count + 2).cast(F64) * ((high - low) / (count + 2)) + low
    hertz = mels.map("expm1") * 700
    corners = (hertz * (points + 1) / rate.reshape().cast(F64)).map("floor")
    left, centre, right = (corners.slice(0, n, count) for n in range(3))
    bins = graph.iota(points // 2 + 1).cast(F64).along(0, 2)
    rising, falling = (bins - left) / (centre - left), (right - bins) / (right - centre)
    sloped = (bins < centre).select(rising, falling).map("max", 0)
    return bins.map("eq", centre).select(1, sloped).cast(element_type(output_datatype))
