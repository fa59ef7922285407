"""Running totals, scatters and non-maximum suppression, whose steps depend on earlier ones."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from tempra.backends.cpu.kernels.sorting import RowSort
from tempra.backends.cpu.llvm.emitter import computed
from tempra.backends.cpu.llvm.ir import IrValue, Variable, constant
from tempra.backends.cpu.llvm.routine import Routine, Task
from tempra.lowering import serial
from tempra.symbolic import dims, scalar
from tempra.symbolic.buffer import Buffer
from tempra.symbolic.dims import Dim
from tempra.symbolic.dtypes import I64
from tempra.symbolic.scalar import Scalar

_ZERO = constant(0, "i64")
_SCATTERED_COLUMNS = 128  # With fewer each, threads would fight over cache lines.
_STRIP = 1024  # So many columns are scanned together, which reads memory in long runs.


@dataclass(frozen=True)
class RowScan(serial.ScanKernel, Task):
    """Where the rows run down the columns of a tensor, neighbouring rows share a vector."""

    kind, is_product = "scan", False

    def emit(self, f: Routine) -> None:
        (rows, columns), lanes = self.result.shape, f.machine.lanes
        if not self._runs_down_columns or dims.typical(rows) < lanes:
            for (row,), _, _ in f.share((rows,), 1, 4 * columns):
                total = f.variable(f.value(self._nothing))
                for column in f.loop(columns):
                    so_far = computed(total.get(), 0, self._nothing.dtype)
                    total.set(f.value(self._include(f, row, column, so_far)))
            return
        totals, vectors = f.scratch(_STRIP, self._nothing.dtype), _STRIP // lanes
        for (strip,), _, _ in f.share((dims.ceildiv(rows, _STRIP),), 1, 2 * _STRIP * columns):
            for place in f.vectors(_STRIP):
                f.store(totals, place, self._nothing)
            first = strip * vectors
            stop = dims.minimum(first + vectors, dims.ceildiv(rows, lanes))
            for column in f.loop(columns):
                for row in f.vectors(rows, first, stop):
                    place = row - strip * _STRIP
                    f.store(
                        totals, place, self._include(f, row, column, scalar.load(totals, place))
                    )

    @property
    def _nothing(self) -> Scalar:
        return scalar.identity(self.function, self.result.values.value.dtype)

    @property
    def _runs_down_columns(self) -> bool:
        values = self.result.values
        strides = (dims.stride(load.offset, values.axes[1]) for load in values.loads)
        return any(stride not in (None, -1, 0, 1) for stride in strides)

    def _include(self, f: Routine, row: Dim, column: Dim, so_far: Scalar) -> Scalar:
        """Store the running total after one more element, and give it."""
        total = scalar.apply(self.function, so_far, self.result.values[row, column])
        offset, _ = self.result.at((row, column))
        f.store(self.result.buffer, offset, total.to(self.result.buffer.dtype))
        return total


@dataclass(frozen=True)
class OrderedScatter(serial.ScatterKernel, Task):
    """Updates are applied in order. Threads take different columns."""

    kind, is_product = "scatter", False

    @property
    def _only_moves_indices(self) -> bool:
        is_plain = self.function is None and self.updates.shape[1] == 1
        return is_plain and self.result.buffer.dtype == self.updates.value.dtype == I64

    def emit(self, f: Routine) -> None:
        (count, width), result = self.updates.shape, self.result
        vectors = _SCATTERED_COLUMNS // f.machine.lanes
        for _, first, last in f.share((), dims.ceildiv(width, _SCATTERED_COLUMNS), 4 * count):
            start = first * vectors
            stop = dims.minimum(last * vectors, dims.ceildiv(width, f.machine.lanes))
            for number in f.loop(count):
                has_row, row = self.target(number)
                if self._only_moves_indices:
                    # NonZero skips its targets as the data decides, and no branch could be
                    # predicted. So an update without a row is written to scratch memory.
                    nowhere = f.address(f.scratch(1, I64), 0)
                    place = f.address(result.buffer, result.at((row, 0))[0])
                    index = f.value(self.updates[number, 0])
                    f.write(f.select(f.value(has_row), place, nowhere), index)
                    continue
                with f.when(f.value(has_row)):
                    for column in [0] if width == 1 else f.vectors(width, start, stop):
                        value = self.updates[number, column]
                        if self.function:
                            value = scalar.apply(self.function, result.values[row, column], value)
                        offset, _ = result.at((row, column))
                        f.store(result.buffer, offset, value.to(result.buffer.dtype))


@dataclass(frozen=True)
class GreedyNms(serial.NmsKernel, Task):
    """The chosen boxes are kept together by corner, and compared a vector at a time."""

    kind, is_product = "suppression", False

    def emit(self, f: Routine) -> None:
        (rows, limit), candidates = self.result.shape, self.candidates.shape[1]
        lanes = f.machine.lanes
        corners = [f.scratch(limit + lanes, self.boxes.value.dtype) for _ in range(4)]
        for (row,), _, _ in f.share((rows,), 1, 20 * candidates * dims.ceildiv(limit, lanes)):
            count, number = f.variable(_ZERO), f.variable(_ZERO)
            for _ in f.repeat(partial(self._goes_on, f, count, number)):
                candidate = self.candidates[row, f.named(number.get())]
                with f.when(f.value(scalar.apply("le", 0, candidate))):
                    box, chosen = self.box(row, candidate), f.named(count.get())
                    with f.when(self._stays(f, box, corners, chosen)):
                        # The box fills a whole vector, so that no lane ever reads stale memory.
                        for buffer, corner in zip(corners, box, strict=True):
                            f.store(buffer, chosen + f.lanes(), corner)
                        f.store(self.result.buffer, row * limit + chosen, candidate)
                        count.set(f.index(chosen + 1))
                number.set(f.binary("add", number.get(), 1))

    def _goes_on(self, f: Routine, count: Variable, number: Variable) -> IrValue:
        has_room = f.compare("slt", count.get(), f.index(self.result.shape[1]))
        has_more = f.compare("slt", number.get(), f.index(self.candidates.shape[1]))
        return f.binary("and", has_room, has_more)

    def _stays(
        self, f: Routine, box: Sequence[Scalar], corners: Sequence[Buffer], chosen: Dim
    ) -> IrValue:
        """Whether a box overlaps none of those chosen. The search ends at the first overlap."""
        first, stays = f.variable(_ZERO), f.variable(constant(True, "i1"))

        def goes_on() -> IrValue:
            return f.binary("and", stays.get(), f.compare("slt", first.get(), f.index(chosen)))

        for _ in f.repeat(goes_on):
            places = f.named(first.get()) + f.lanes()
            rivals = [scalar.load(buffer, places) for buffer in corners]
            overlaps = f.value(self.share_too_much(box, rivals) & scalar.less(places, chosen))
            stays.set(f.binary("xor", f.any_lane(overlaps), 1))
            first.set(f.binary("add", first.get(), f.machine.lanes))
        return stays.get()


SERIAL_TASKS: dict[type, type[Task]] = {
    serial.ScanKernel: RowScan,
    serial.ScatterKernel: OrderedScatter,
    serial.SortKernel: RowSort,
    serial.NmsKernel: GreedyNms,
}
