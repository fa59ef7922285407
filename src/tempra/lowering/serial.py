"""The kernels that work along rows in order: running totals, sorts, scatters and suppression."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tempra.graph import serial as ops
from tempra.graph.value import Value
from tempra.lowering.formulas.lazy import (
    Lazy,
    Position,
    digits_of,
    natural_order,
    pointwise,
    stored_in,
    strides_of,
)
from tempra.lowering.kernel_graph import KernelBuilder
from tempra.lowering.kernels import Kernel, LoopKernel, Store
from tempra.symbolic import dims, scalar
from tempra.symbolic.dims import Dim, Shape
from tempra.symbolic.dtypes import BOOL, I64, is_float
from tempra.symbolic.scalar import Scalar, apply

SCAN_CHUNK = 4096


@dataclass(frozen=True)
class ScanKernel(Kernel):
    """result[row, n] is the result's own formula, combined over the columns up to n."""

    function: str


@dataclass(frozen=True)
class SortKernel(Kernel):
    """result[row, n] is the column of the row's n-th key. The keys are in memory."""

    keys: Lazy
    descending: bool

    @property
    def operands(self) -> tuple[Lazy, ...]:
        return (self.keys,)

    def precedes(self, row: Dim, a: Dim, b: Dim) -> Scalar:
        """Whether one column comes before another."""
        x, y = self.keys[row, a], self.keys[row, b]
        x, y = (y, x) if self.descending else (x, y)
        return apply("or", _is_below(x, y), ~_is_below(y, x) & scalar.less(a, b))


@dataclass(frozen=True)
class ScatterKernel(Kernel):
    """result[targets[n], :] takes updates[n, :], for the targets in range.

    The buffer is filled beforehand, and the result's formula reads it.
    """

    is_update = True

    targets: Lazy
    updates: Lazy
    function: str | None

    @property
    def operands(self) -> tuple[Lazy, ...]:
        return self.targets, self.updates

    def target(self, number: Dim) -> tuple[Scalar, Dim]:
        """Whether an update has a row, and a row that is safe to use."""
        return within(self.targets[(number,)], self.result.shape[0])


@dataclass(frozen=True)
class NmsKernel(Kernel):
    """See `graph.serial.Suppress`. Rows are classes of images, and hold -1 beforehand."""

    is_update = True

    boxes: Lazy  # [rows, boxes, 4]
    candidates: Lazy
    allowed: Lazy
    margin: int

    @property
    def operands(self) -> tuple[Lazy, ...]:
        return self.boxes, self.candidates, self.allowed

    def box(self, row: Dim, number: Scalar) -> list[Scalar]:
        """The low corner and the high one. Any number is safe."""
        _, place = within(number, self.boxes.shape[1])
        return [self.boxes[row, place, n] for n in range(4)]

    def overlaps(self, row: Dim, a: Scalar, b: Scalar) -> Scalar:
        """Whether the boxes of two numbers share too much."""
        return self.share_too_much(self.box(row, a), self.box(row, b))

    def share_too_much(self, x: Sequence[Scalar], y: Sequence[Scalar]) -> Scalar:
        """Whether the intersection of two boxes, over their union, is more than is allowed."""
        height, width = (
            apply("max", apply("min", x[n + 2], y[n + 2]) - apply("max", x[n], y[n]), 0)
            for n in (0, 1)
        )
        first, second = (
            (box[2] - box[0] + self.margin) * (box[3] - box[1] + self.margin) for box in (x, y)
        )
        shared = height * width
        return apply("lt", self.allowed.value, shared / (first + second - shared))


def within(index: Scalar, extent: Dim) -> tuple[Scalar, Dim]:
    is_inside = apply("le", 0, index) & apply("lt", index, scalar.index(extent))
    return is_inside, scalar.indirect(scalar.select(is_inside, index, 0), extent)


def emit_serial(
    value: Value, operands: Sequence[Lazy], builder: KernelBuilder, blocks: int
) -> Lazy:
    """Add the kernels of a serial primitive, whose operands hold no reductions.

    A scan of fewer long rows than `blocks` is done in chunks.
    """
    if isinstance(value.op, ops.Accumulate) and not value.is_constant:
        lines, length = map(dims.typical, value.shape)
        if lines < blocks and length > 4 * SCAN_CHUNK:
            x = replace(operands[0], nodes=operands[0].nodes + value.nodes, dtype=value.dtype)
            return _scan_in_chunks(x, value.op.function, builder)
    buffer = builder.buffer(value.dtype, value.size, constant=value.is_constant)
    result = stored_in(buffer, value.shape)

    def store(values: Lazy, strides: Shape = ()) -> Store:
        nodes = tuple(dict.fromkeys(values.nodes + value.nodes))
        return Store.strided(
            buffer, strides or strides_of(values.shape), replace(values, nodes=nodes)
        )

    match value.op, operands:
        case ops.Accumulate(function), [x]:
            # The result lies as the operand does, even where the rows run down its columns.
            fine = x.reshaped(*digits_of(x, 0), x.shape[1])
            strides = strides_of(fine.shape, natural_order(fine))
            builder.add(
                ScanKernel(store(fine, strides).viewed(lambda y: y.reshaped(*x.shape)), function)
            )
            return stored_in(buffer, fine.shape, strides).reshaped(*x.shape)
        case ops.Order(descending=descending), [x]:
            builder.add(SortKernel(store(result), builder.dense(x, x.dtype), descending))
        case ops.Scatter(function), [x, targets, updates]:
            targets = targets if updates.shape[1] == 1 else builder.dense(targets, I64)
            builder.add(LoopKernel(store(x)))
            if 0 not in updates.shape:
                builder.add(ScatterKernel(store(result), targets, updates, function))
        case ops.Suppress(limit, margin), [boxes, candidates, allowed]:
            (images, classes, count), (_, *box) = candidates.shape, boxes.shape
            rows = images * classes
            boxes = builder.dense(boxes, boxes.dtype).reshaped(images, 1, *box)
            boxes = boxes.broadcast_to(images, classes, *box).reshaped(rows, *box)
            candidates = builder.dense(candidates, I64).reshaped(rows, count)
            builder.add(LoopKernel(store(pointwise((rows, limit), lambda at: scalar.index(-1)))))
            builder.add(
                NmsKernel(store(result.reshaped(rows, limit)), boxes, candidates, allowed, margin)
            )
    return result


def _scan_in_chunks(x: Lazy, function: str, builder: KernelBuilder) -> Lazy:
    """Reduce each chunk, scan those totals, and scan each chunk from the total before it."""
    (rows, length), nothing = x.shape, scalar.identity(function, x.value.dtype)
    count = dims.ceildiv(length, SCAN_CHUNK)
    chunks = x.padded((0, 0), (rows, count * SCAN_CHUNK), nothing).reshaped(rows, count, SCAN_CHUNK)

    def scanned(values: Lazy) -> Lazy:
        buffer = builder.buffer(values.dtype, dims.product(values.shape))
        store = Store.strided(buffer, strides_of(values.shape), replace(values, nodes=x.nodes))
        builder.add(ScanKernel(store, function))
        return stored_in(buffer, values.shape)

    def total(at: Position) -> Scalar:
        return scalar.reduce(function, SCAN_CHUNK, lambda n: chunks[*at, n])

    totals = replace(pointwise((rows, count), total), nodes=x.nodes)
    running = scanned(builder.store(totals, range(2)))

    def seeded(at: Position) -> Scalar:
        before = running.at_or([at[0], at[1] - 1], nothing)
        return apply(function, scalar.select(scalar.less(at[2], 1), before, nothing), chunks[at])

    whole = scanned(pointwise(chunks.shape, seeded, x.dtype).reshaped(rows * count, SCAN_CHUNK))
    return whole.reshaped(rows, count * SCAN_CHUNK).view(x.shape, lambda at: at)


def _is_below(x: Scalar, y: Scalar) -> Scalar:
    if x.dtype == BOOL:
        return ~x & y
    if is_float(x.dtype):
        return apply("eq", x, x) & ~apply("le", y, x)
    return apply("lt", x, y)
