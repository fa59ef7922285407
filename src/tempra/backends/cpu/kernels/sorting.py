"""Sorting rows: a heap for the best few of many columns, and a radix sort otherwise."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from tempra.backends.cpu.llvm.ir import IrValue, constant
from tempra.backends.cpu.llvm.routine import Routine, Task
from tempra.lowering import serial
from tempra.symbolic import dims
from tempra.symbolic.dims import Dim
from tempra.symbolic.dtypes import F32, F64, I32, I64, is_float

_ZERO = constant(0, "i64")
_DIGITS = 256  # A pass of the radix sort orders by one byte.
_SHORTEST_RADIX_ROW = 256  # A shorter row does not pay for clearing and summing the counts.
_LONGEST_RADIX_ROW = 2**31 - 1  # Columns and counts are kept in 32 bits.
_HEAP_SHARE = 16  # A heap is used if fewer than one column in this many is wanted.


@dataclass(frozen=True)
class RowSort(serial.SortKernel, Task):
    """Threads take whole rows. The method is chosen at run time, and both give the same order."""

    kind, is_product = "sort", False

    def emit(self, f: Routine) -> None:
        (rows, wanted), columns = self.result.shape, self.keys.shape[1]
        rows *= dims.is_at_most(1, wanted)
        longest = dims.minimum(_HEAP_SHARE * wanted, _LONGEST_RADIX_ROW)
        by_radix = dims.is_at_most(_SHORTEST_RADIX_ROW, columns) * dims.is_at_most(columns, longest)
        for (row,), _, _ in f.share((rows,), 1, 4 * columns + 100 * wanted):
            for _ in f.if_less(0, by_radix):
                self._radix_sort(f, row, by_radix * columns)
            for _ in f.if_less(by_radix, 1):
                self._heap_sort(f, row)

    def _radix_sort(self, f: Routine, row: Dim, capacity: Dim) -> None:
        """A stable sort from the lowest byte up. An item has 32 bits of a key above its column."""
        wanted, columns = self.result.shape[1], self.keys.shape[1]
        items, spare = (f.address(f.scratch(capacity, I64), 0) for _ in range(2))
        counts = f.address(f.scratch(4 * _DIGITS, I32), 0)

        def item_at(start: IrValue, number: Dim) -> IrValue:
            return f.advanced(start, f.index(number), "i64")

        def column_at(number: Dim) -> IrValue:
            return f.binary("and", f.read(item_at(items, number), "i64"), 2**32 - 1)

        def count_for(item: IrValue, byte: Dim) -> IrValue:
            digit = f.binary("and", f.binary("lshr", item, f.index(32 + 8 * byte)), _DIGITS - 1)
            return f.advanced(counts, f.binary("add", digit, f.index(byte * _DIGITS)), "i32")

        def increment(place: IrValue) -> IrValue:
            f.write(place, f.binary("add", before := f.read(place, "i32"), 1))
            return before

        for half in range(2 if self.keys.value.dtype.itemsize == 8 else 1):
            for n in f.loop(4 * _DIGITS):
                f.write(f.advanced(counts, f.index(n), "i32"), constant(0, "i32"))
            for n in f.loop(columns):
                column = f.named(column_at(n)) if half else n
                key = f.binary("lshr", self._unsigned_key(f, row, column), 32 * half)
                item = f.binary("or", f.binary("shl", key, 32), f.index(column))
                f.write(item_at(items, n), item)
                for place in [count_for(item, byte) for byte in range(4)]:
                    increment(place)
            for byte in range(4):  # An even number of passes leaves the items where they began.
                total = f.variable(constant(0, "i32"))
                for digit in f.loop(_DIGITS):
                    place = f.advanced(counts, f.index(byte * _DIGITS + digit), "i32")
                    count = f.read(place, "i32")
                    f.write(place, total.get())
                    total.set(f.binary("add", total.get(), count))
                for n in f.loop(columns):
                    item = f.read(item_at(items, n), "i64")
                    f.write(f.advanced(spare, increment(count_for(item, byte)), "i64"), item)
                items, spare = spare, items
        for n in f.loop(wanted):
            f.write(f.address(self.result.buffer, row * wanted + n), column_at(n))

    def _unsigned_key(self, f: Routine, row: Dim, column: Dim) -> IrValue:
        """An i64 that orders as the key must. A narrow key has its order in the low 32 bits."""
        key = self.keys[row, column]
        is_wide = key.dtype.itemsize == 8
        width, element = (64, "i64") if is_wide else (32, "i32")
        sign = -(2 ** (width - 1))
        if is_float(key.dtype):
            # Adding zero makes -0 equal to 0. Every NaN becomes the greatest key.
            x = f.binary("fadd", f.value(key.to(F64 if is_wide else F32)), 0)
            bits = f.convert("bitcast", x, element)
            bits = f.binary("xor", bits, f.binary("or", f.binary("ashr", bits, width - 1), sign))
            bits = f.select(f.compare("uno", x, x), -1, bits)
        elif key.dtype.kind == "i":
            bits = f.binary("xor", f.convert("sext", f.value(key), element), sign)
        else:
            bits = f.convert("zext", f.value(key), element)
        return f.convert("zext", f.binary("xor", bits, -1) if self.descending else bits, "i64")

    def _heap_sort(self, f: Routine, row: Dim) -> None:
        """The result's row is a heap of the best columns so far, with the worst on top."""
        wanted = self.result.shape[1]
        heap, size = f.address(self.result.buffer, row * wanted), f.index(wanted)
        for first in f.count(_ZERO, size):
            f.write(f.advanced(heap, first, "i64"), first)
        for n in f.loop(wanted // 2):
            top = f.index(wanted // 2 - 1 - n)
            self._sink(f, row, heap, size, top, f.read(f.advanced(heap, top, "i64"), "i64"))
        for column in self._contenders(f, row, heap):
            with f.when(self._precedes(f, row, f.index(column), f.read(heap, "i64"))):
                self._sink(f, row, heap, size, _ZERO, f.index(column))
        for n in f.loop(wanted - 1):
            end = f.index(wanted - 1 - n)
            last = f.read(place := f.advanced(heap, end, "i64"), "i64")
            f.write(place, f.read(heap, "i64"))
            self._sink(f, row, heap, end, _ZERO, last)

    def _contenders(self, f: Routine, row: Dim, heap: IrValue) -> Iterator[Dim]:
        """The remaining columns. A vector of them is skipped if none beats the heap's worst."""
        wanted, columns, lanes = self.result.shape[1], self.keys.shape[1], f.machine.lanes
        for start in f.loop(columns, wanted, lanes):
            count = f.let(dims.minimum(columns - start, lanes))
            may_enter = f.variable(f.is_less(count, lanes))
            for _ in f.if_less(lanes - 1, count):
                worst = f.named(f.read(heap, "i64"))
                is_better = f.value(self.precedes(row, start + f.lanes(), worst))
                may_enter.set(f.any_lane(f.splat(is_better, lanes)))
            with f.when(may_enter.get()):
                yield from (start + n for n in f.loop(count))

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
