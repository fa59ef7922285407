"""Products of codes and 8-bit activations, for the models that allow that rounding."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tempra.backends.cpu.kernels.narrow.panels import (
    VECTORS,
    chunk_of,
    finish_panel,
    prefetch_beyond,
    row_tiles,
    scaled,
)
from tempra.backends.cpu.kernels.tiles import RowBlocks, Tile
from tempra.backends.cpu.llvm.emitter import computed
from tempra.backends.cpu.llvm.ir import IrValue
from tempra.backends.cpu.llvm.multipliers import CodeSums
from tempra.backends.cpu.llvm.routine import Routine, Task
from tempra.lowering.formulas.encoded import EncodedWeight
from tempra.lowering.formulas.lazy import Lazy, position_in, stored_in, strides_of
from tempra.lowering.kernel_graph import KernelBuilder
from tempra.lowering.kernels import MatmulKernel, Store
from tempra.scheduling.staging import without_reductions
from tempra.symbolic import dims, scalar
from tempra.symbolic.dims import Dim
from tempra.symbolic.dtypes import F32, I8, I32
from tempra.symbolic.scalar import Scalar, apply

_SCALE, _SUM, _CODES = range(3)  # These are the words of a chunk of quantized activations.
_LEAST_PEAK = 1e-30  # Its reciprocal is finite.
_MOST_ROWS = 64  # A block of so many rows pays for fetching the weights again.
_SIBLING_DISTANCE = 8  # A product looks this many kernels back for activations to share.


@dataclass(frozen=True)
class QuantizeRows(Task):
    """Round source[0, m, k] to int8, with a scale for each chunk of a row.

    The result is int32 [row, chunk, word]. A chunk has its scale, the sum of its rounded values,
    which zero points are multiplied by, and then its codes.
    """

    kind = "loop"

    source: Lazy

    @property
    def operands(self) -> tuple[Lazy, ...]:
        return (self.source,)

    @property
    def arithmetic(self) -> str:
        return F32.name

    @property
    def tactic(self) -> str:
        return "rounding to int8"

    def emit(self, f: Routine) -> None:
        rows, chunks, words = self.result.shape
        size = 4 * dims.typical(words - _CODES)
        for (row,), _, _ in f.share((rows,), 1, chunks * (32 + 2 * self.source.cost)):
            f.hoist(self.source[0, row, position_in(self.source.shape)[2]])
            for chunk in f.loop(chunks):
                lanes = f.lanes(width=size)
                x = self.source[0, row, chunk * size + lanes]
                peak = apply("max", _across(f, "max", apply("abs", x), size), _LEAST_PEAK)
                steps, scale = apply("round", x * apply("div", 127, peak)), peak * (1 / 127)
                place = f.address(self.result.buffer, self.result.at((row, chunk, 0))[0])
                f.write(f.advanced(place, _SCALE), f.value(scale))
                f.write(f.advanced(place, _SUM), f.value(_across(f, "add", steps, size) * scale))
                codes = f.splat(f.value(scalar.saturate(steps, I8)), size)
                f.write(f.advanced(place, _CODES), codes)


def _across(f: Routine, function: str, x: Scalar, lanes: int) -> Scalar:
    return computed(f.across_lanes(function, F32, f.splat(f.value(x), lanes)))


@dataclass(frozen=True)
class IntegerProduct(Task):
    """result[0, m, n] = epilogue(sum(left[m, k] * weight[k, n] for k)), exact within each chunk.

    `left` is the result of `QuantizeRows`. A lane is a column, so nothing is summed across lanes:
    a shift and a mask give four codes of each column, to multiply by four activations.
    """

    kind = "matmul"

    left: Lazy
    weight: EncodedWeight

    @property
    def operands(self) -> tuple[Lazy, ...]:
        return self.left, self.weight.decoded

    @property
    def multiplications(self) -> Dim:
        return dims.product([*self.result.shape, self.weight.codes.shape[0]])

    @property
    def arithmetic(self) -> str:
        return "int8"

    @property
    def tactic(self) -> str:
        return f"{self.weight.format.bits}-bit weights"

    def emit(self, f: Routine) -> None:
        (_, total, columns), tile = self.result.shape, Tile(4, VECTORS, f.machine.lanes)
        blocks, sums = RowBlocks(total, _MOST_ROWS, tile), f.scratch(_MOST_ROWS * tile.columns)
        cycles = blocks.height * (12 * self.left.shape[1] + self.result.values.cost)
        for (number,), start, stop in f.share((blocks.count,), tile.panels(columns), cycles):
            rows = blocks.block(f, number)
            for panel in f.loop(stop, start):
                for top, height in row_tiles(f, rows.count, total):
                    for place, value in enumerate(self._sums(f, rows.first + top, height, panel)):
                        f.write(f.address(sums, top * tile.columns + place * tile.lanes), value)
                finish_panel(f, self.result, sums, rows.first, rows.count, panel)

    def _sums(self, f: Routine, top: Dim, height: int, panel: Dim) -> list[IrValue]:
        """The vectors of a tile, row after row."""
        weight, size, lanes = self.weight, chunk_of(self.weight), f.machine.lanes
        columns = [vector * lanes + f.lanes() for vector in range(VECTORS)]
        zero = f.splat(f.value(scalar.const(0, F32)), lanes)
        totals = [[f.variable(zero) for _ in columns] for _ in range(height)]
        for chunk in f.loop(self.left.shape[1]):
            k, first = chunk * size, panel * VECTORS * lanes
            prefetch_beyond(f, *(x[k // weight.format.block, first] for x in weight.parameters))
            for low_bit in range(0, weight.format.bits, CodeSums.most_bits(f.machine)):
                dots = self._dots(f, top, height, panel, chunk, low_bit)
                for row in range(height):
                    scale, total = (
                        scalar.bitcast(self.left[top + row, chunk, word], F32)
                        for word in (_SCALE, _SUM)
                    )
                    for column, dot, sums in zip(columns, dots[row], totals[row], strict=True):
                        products = computed(dot.total(2**low_bit), column, I32).to(F32) * scale
                        share = scaled(weight, k, first + column, products, total * (not low_bit))
                        sums.set(f.value(share + computed(sums.get(), column)))
        return [total.get() for row in totals for total in row]

    def _dots(
        self, f: Routine, top: Dim, height: int, panel: Dim, chunk: Dim, low_bit: int
    ) -> list[list[CodeSums]]:
        """The sums of a chunk's activations times those bits of its codes from `low_bit` on."""
        format, panels, lanes = self.weight.format, self.weight.panels, f.machine.lanes
        assert panels is not None
        mask = (2 ** min(format.bits, CodeSums.most_bits(f.machine)) - 1) * 0x01010101
        dots = [[CodeSums(f) for _ in range(VECTORS)] for _ in range(height)]
        for quad in range(chunk_of(self.weight) // 4):
            word = (chunk * chunk_of(self.weight) + 4 * quad) // format.per_word
            shift = panels.layout.shift(4 * quad % format.per_word, format.bits) + low_bit
            if shift == 0:
                prefetch_beyond(f, panels.words[panel, word, 0])
            words = (panels.words[panel, word, n * lanes + f.lanes()] for n in range(VECTORS))
            codes = [
                f.value(apply("and", apply("shr", x, dims.typical(shift)), _word(mask)))
                for x in words
            ]
            for row, sums in enumerate(dots):
                activations = f.splat(f.value(self.left[top + row, chunk, _CODES + quad]), lanes)
                for dot, code in zip(sums, codes, strict=True):
                    dot.add(code, activations)
                f.settle([dot.running for dot in sums])
        return dots


def _word(bits: int) -> int:
    """Those 32 bits as a signed number."""
    return (bits + 2**31) % 2**32 - 2**31


def add_integer_product(
    builder: KernelBuilder, matmul: MatmulKernel, weight: EncodedWeight
) -> None:
    left = _quantized(builder, matmul.a, chunk_of(weight))
    builder.add(IntegerProduct(matmul.result, left, weight))


def _quantized(builder: KernelBuilder, a: Lazy, size: int) -> Lazy:
    """Siblings, such as the two halves of a gated layer, share one copy."""
    _, rows, depth = a.shape
    shape = (rows, dims.ceildiv(depth, size), _CODES + size // 4)
    if depth % size != 0:
        a = without_reductions(builder, a).padded((0, 0, 0), (1, rows, shape[1] * size))
    for kernel in reversed(builder.kernels[-_SIBLING_DISTANCE:]):
        if isinstance(kernel, QuantizeRows) and (kernel.source, kernel.result.shape) == (a, shape):
            return stored_in(kernel.result.buffer, shape)
        if any(load.buffer in kernel.writes for load in a.loads):
            break
    buffer = builder.buffer(I32, dims.product(shape), constant=a.is_constant)
    words = replace(a, shape=shape, value=scalar.const(0, I32), dtype=I32)
    builder.add(QuantizeRows(Store.strided(buffer, strides_of(shape), words), a))
    return stored_in(buffer, shape)
