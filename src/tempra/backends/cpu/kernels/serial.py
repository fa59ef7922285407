"""Running totals, sorts, scatters and suppression. Threads take whole rows."""

from __future__ import annotations

from dataclasses import dataclass

from tempra.backends.cpu.llvm.emitter import computed
from tempra.backends.cpu.llvm.ir import IrValue, constant
from tempra.backends.cpu.llvm.routine import Routine, Task
from tempra.lowering import serial
from tempra.symbolic import dims, scalar
from tempra.symbolic.dims import Dim
from tempra.symbolic.dtypes import I64

_ZERO = constant(0, "i64")


@dataclass(frozen=True)
class RowScan(serial.ScanKernel, Task):
    kind, is_product = "scan", False

    def emit(self, f: Routine) -> None:
        (rows, columns), values = self.result.shape, self.result.values
        dtype = values.value.dtype
        for (row,), _, _ in f.share((rows,), 1, 4 * columns):
            total = f.variable(f.value(scalar.identity(self.function, dtype)))
            for column in f.loop(columns):
                so_far = computed(total.get(), dtype=dtype)
                combined = scalar.apply(self.function, so_far, values[row, column])
                total.set(f.value(combined))
                offset, _ = self.result.at((row, column))
                f.store(self.result.buffer, offset, combined.to(self.result.buffer.dtype))


@dataclass(frozen=True)
class OrderedScatter(serial.ScatterKernel, Task):
    """Updates are applied in order. Threads take different columns."""

    kind, is_product = "scatter", False

    def emit(self, f: Routine) -> None:
        (count, width), result = self.updates.shape, self.result
        for _, start, stop in f.share((), dims.ceildiv(width, f.machine.lanes), 4 * count):
            for number in f.loop(count):
                has_row, row = self.target(number)
                with f.when(f.value(has_row)):
                    for column in [0] if width == 1 else f.vectors(width, start, stop):
                        value = self.updates[number, column]
                        if self.function:
                            value = scalar.apply(self.function, result.values[row, column], value)
                        offset, _ = result.at((row, column))
                        f.store(result.buffer, offset, value.to(result.buffer.dtype))


@dataclass(frozen=True)
class HeapSort(serial.SortKernel, Task):
    """The result's row is a heap of the best columns so far, with the worst on top."""

    kind, is_product = "sort", False

    def emit(self, f: Routine) -> None:
        (rows, wanted), columns = self.result.shape, self.keys.shape[1]
        rows *= dims.is_at_most(1, wanted)
        for (row,), _, _ in f.share((rows,), 1, 4 * columns + 100 * wanted):
            heap, size = f.address(self.result.buffer, row * wanted), f.index(wanted)
            for first in f.count(_ZERO, size):
                f.write(f.advanced(heap, first, "i64"), first)
            for n in f.loop(wanted // 2):
                top = f.index(wanted // 2 - 1 - n)
                self._sink(f, row, heap, size, top, f.read(f.advanced(heap, top, "i64"), "i64"))
            for column in f.loop(columns, wanted):
                with f.when(self._precedes(f, row, f.index(column), f.read(heap, "i64"))):
                    self._sink(f, row, heap, size, _ZERO, f.index(column))
            for n in f.loop(wanted - 1):
                end = f.index(wanted - 1 - n)
                last = f.read(place := f.advanced(heap, end, "i64"), "i64")
                f.write(place, f.read(heap, "i64"))
                self._sink(f, row, heap, end, _ZERO, last)

    def _sink(
        self, f: Routine, row: Dim, heap: IrValue, size: IrValue, top: IrValue, item: IrValue
    ) -> None:
        """Put an item in the hole at `top`, or as far below it as it belongs."""
        hole, end = f.variable(top), f.variable(size)

        def left() -> IrValue:
            return f.binary("add", f.binary("shl", hole.get(), 1), 1)

        for _ in f.repeat(lambda: f.compare("slt", left(), end.get())):
            places = (
                left(),
                f.intrinsic("smin", f.binary("add", left(), 1), f.binary("sub", size, 1)),
            )
            a, b = (f.read(f.advanced(heap, place, "i64"), "i64") for place in places)
            is_right = self._precedes(f, row, a, b)
            child = f.select(is_right, b, a)
            for sinks in f.either(self._precedes(f, row, item, child)):
                if sinks:
                    f.write(f.advanced(heap, hole.get(), "i64"), child)
                    hole.set(f.select(is_right, places[1], places[0]))
                else:
                    end.set(_ZERO)
        f.write(f.advanced(heap, hole.get(), "i64"), item)

    def _precedes(self, f: Routine, row: Dim, a: IrValue, b: IrValue) -> IrValue:
        first, second = (f.named(f.binary("add", column, 0)) for column in (a, b))
        return f.value(self.precedes(row, first, second))


@dataclass(frozen=True)
class GreedyNms(serial.NmsKernel, Task):
    kind, is_product = "suppression", False

    def emit(self, f: Routine) -> None:
        (rows, limit), candidates = self.result.shape, self.candidates.shape[1]
        for (row,), _, _ in f.share((rows,), 1, 20 * candidates * limit):
            chosen, count = f.address(self.result.buffer, row * limit), f.variable(_ZERO)
            for number in f.loop(candidates):
                box, has_room = (
                    self.candidates[row, number],
                    f.compare("slt", count.get(), f.index(limit)),
                )
                with f.when(f.binary("and", has_room, f.value(scalar.apply("le", 0, box)))):
                    stays = f.variable(constant(True, "i1"))
                    for earlier in f.count(_ZERO, count.get()):
                        with f.when(stays.get()):
                            rival = computed(
                                f.read(f.advanced(chosen, earlier, "i64"), "i64"), dtype=I64
                            )
                            stays.set(f.value(~self.overlaps(row, box, rival)))
                    with f.when(stays.get()):
                        f.write(f.advanced(chosen, count.get(), "i64"), f.value(box))
                        count.set(f.binary("add", count.get(), 1))


SERIAL_TASKS: dict[type, type[Task]] = {
    serial.ScanKernel: RowScan,
    serial.ScatterKernel: OrderedScatter,
    serial.SortKernel: HeapSort,
    serial.NmsKernel: GreedyNms,
}
