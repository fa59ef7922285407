"""Depthwise convolution, and convolution in groups that are no wider than a vector."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from tempra.backends.cpu.kernels.loops import Loops
from tempra.backends.cpu.llvm.emitter import computed
from tempra.backends.cpu.llvm.ir import IrValue, constant
from tempra.backends.cpu.llvm.multipliers import FLOATS, multiplier_for
from tempra.backends.cpu.llvm.routine import Routine, Task
from tempra.backends.cpu.machines import Machine
from tempra.backends.cpu.operands import finished, packed
from tempra.graph.primitives import Window
from tempra.lowering.formulas.bodies import under_window
from tempra.lowering.formulas.lazy import Lazy, Position, flatten
from tempra.lowering.kernel_graph import KernelBuilder
from tempra.lowering.kernels import ConvKernel
from tempra.lowering.products import depthwise_as_formula, is_dequantized
from tempra.scheduling.layouts import stays_in_planes
from tempra.symbolic import dims, scalar
from tempra.symbolic.dims import Dim
from tempra.symbolic.dtypes import F32

_STRIP_LENGTHS = (8, 7, 6, 5, 4)  # Eight sums hide an FMA's latency and leave room for 7 weights.
_TOGETHER = 4  # The epilogues of this many outputs fit the registers side by side.


@dataclass(frozen=True)
class _Strip:
    """Neighbouring outputs along the last spatial axis."""

    first: Dim
    length: int
    # How many inputs at each end may be padding. With None, any of them may be.
    unsure: tuple[int, int] | None


@dataclass(frozen=True)
class Depthwise(Task):
    """result[n, *pixel, c] = epilogue(sum(x[n, *source, c] * weights[c // lanes, tap, c % lanes])).

    Lanes are channels. A strip of outputs is summed in registers, so each input is loaded once for
    each row of the window. Rows of padding are skipped, and only a strip's ends are masked.

    With a `group` of several channels, each tap has that many weights. For each of them, a lane
    takes one member of its own group, so a NaN stays within that group.
    """

    kind = "depthwise"

    x: Lazy
    weights: Lazy
    windows: tuple[Window, ...]
    group: int = 1

    @property
    def operands(self) -> tuple[Lazy, ...]:
        return self.x, self.weights

    @property
    def multiplications(self) -> Dim:
        return dims.product(self.result.shape) * self.weights.shape[1]

    @property
    def tactic(self) -> str:
        return f"groups of {self.group}" if self.group > 1 else ""

    def emit(self, f: Routine) -> None:
        *rows, width, channels = self.result.shape
        cycles = width * (self.weights.shape[1] + self.result.values.cost) // 2
        vectors = dims.ceildiv(channels, f.machine.lanes)
        for row, start, stop in f.share(tuple(rows), vectors, cycles):
            self.emit_row(f, row, start, stop)

    def emit_row(self, f: Routine, row: Position, start: Dim, stop: Dim | None) -> None:
        """The vectors of channels from `start` to `stop`, or to the end, along one row."""
        for strip in self._strips(f):
            for channel in f.vectors(self.result.shape[-1], start, stop):
                self._emit_strip(f, row, strip, channel)

    def _strips(self, f: Routine) -> Iterator[_Strip]:
        """The last strip overlaps the one before. Where none fits, pixels go one at a time."""
        window, size = self.windows[-1], self.x.shape[-2]
        width, typical = window.outputs, dims.typical(window.outputs)
        length = min(_STRIP_LENGTHS, key=lambda n: -(-typical // n) * (n + 2))
        length = min(length, width) if isinstance(width, int) else length
        half = -(-window.dilation * (window.size - 1) // 2)
        pads = window.before, window.reach - size
        before, after = (max(pad, 0) if isinstance(pad, int) else half for pad in pads)
        fits = dims.is_at_most(length, width)
        fits *= dims.is_at_most(pads[0], before) * dims.is_at_most(pads[1], after)
        for _ in f.if_less(0, fits):
            for first in f.loop(width, step=length):
                yield _Strip(f.let(dims.minimum(first, width - length)), length, (before, after))
        for _ in f.if_less(fits, 1):
            yield from (_Strip(first, 1, None) for first in f.loop(width))

    def _emit_strip(self, f: Routine, row: Position, strip: _Strip, channel: Dim) -> None:
        (image, *pixel), (*outer, window), lanes = row, self.windows, f.machine.lanes
        sizes = tuple(w.size for w in self.windows)
        users: dict[int, list[tuple[int, int]]] = defaultdict(list)
        for output in range(strip.length):
            for tap in range(window.size):
                users[output * window.stride + tap * window.dilation].append((output, tap))
        before, after = strip.unsure or (max(users) + 1, 0)

        sums = [f.variable(f.splat(constant(0, "float"), lanes)) for _ in range(strip.length)]
        for taps in f.nest(sizes[:-1]):
            source, is_inside = under_window(outer, pixel, taps), scalar.TRUE
            for index, size in zip(source, self.x.shape[1:], strict=False):
                is_inside &= scalar.inside(index, size)
            with f.when(f.value(is_inside)):
                for member in f.loop(self.group) if self.group == lanes else range(self.group):
                    places = (flatten((*taps, tap), sizes) for tap in range(window.size))
                    weights = [
                        self.weights[channel // lanes, at * self.group + member, f.lanes()]
                        for at in places
                    ]
                    for offset in sorted(users):
                        column = window.source(strip.first, 0) + offset
                        is_sure = before <= offset <= max(users) - after
                        element = self._input(f, (image, *source, column, channel), member, is_sure)
                        for output, tap in users[offset]:
                            factors = element, f.value(weights[tap])
                            sums[output].set(f.intrinsic("fmuladd", *factors, sums[output].get()))
        totals = [computed(total.get(), channel) for total in sums]
        writes = [
            finished(self.result, (*row, strip.first + output, channel), total)
            for output, total in enumerate(totals)
        ]
        for start in range(0, len(writes), _TOGETHER):
            f.store_together(writes[start : start + _TOGETHER])

    def _input(self, f: Routine, at: Position, member: Dim, is_inside: bool) -> IrValue:
        """For each of a vector of channels, one member of its group."""
        (*pixel, channel), group, lanes = at, self.group, f.machine.lanes
        element = self.x[*pixel, channel // group * group + member if group == lanes else channel]
        if not is_inside:
            element = scalar.guarded(scalar.inside(pixel[-1], self.x.shape[-2]), element, 0)
        if group in (1, lanes):
            return f.value(element)
        picks = [lane - lane % group + dims.typical(member) for lane in range(lanes)]
        return f.shuffle(f.splat(f.value(element), lanes), picks)


def has_narrow_groups(machine: Machine, conv: ConvKernel) -> bool:
    """Whether a vector holds whole groups, each with one or a few filters for each channel."""
    filters, *_, group = map(dims.typical, conv.weights.shape)
    each = filters // conv.groups
    if conv.groups == 1 or machine.lanes % group or multiplier_for(machine, conv) != FLOATS:
        return False
    return each == group or (each % group == 0 and 2 * each <= machine.lanes)


def add_depthwise(builder: KernelBuilder, machine: Machine, conv: ConvKernel) -> None:
    if stays_in_planes(conv):  # Its lanes are then pixels, and not channels.
        weights = builder.dense(conv.weights, F32)
        builder.add(Loops(depthwise_as_formula(replace(conv, weights=weights))))
        return
    x, (channels, *taps, group) = conv.x, conv.weights.shape
    if channels != x.shape[-1]:  # Each group is repeated until every filter has a channel.
        each = channels // conv.groups
        x = x.view(
            (*x.shape[:-1], channels),
            lambda at: (*at[:-1], at[-1] // each * group + at[-1] % group),
        )
    if x.stride(len(x.shape) - 1) != 1 and not is_dequantized(x):
        x = builder.store(x, range(len(x.shape)), F32)
    weights = conv.weights.reshaped(channels, dims.product(taps) * group).transposed(1, 0)
    weights = packed(builder, weights, machine.lanes)
    builder.add(Depthwise(conv.result, x, weights, conv.windows, dims.typical(group)))
