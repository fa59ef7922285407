"""Products of narrow weights and float activations."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from tempra.backends.cpu.kernels.matmul import TiledProduct
from tempra.backends.cpu.kernels.narrow.panels import (
    CHUNK,
    chunk_of,
    finish_panel,
    prefetch_beyond,
    row_tiles,
    scaled,
)
from tempra.backends.cpu.kernels.tiles import Right, Rows
from tempra.backends.cpu.llvm import access
from tempra.backends.cpu.llvm.access import LaneAddresses
from tempra.backends.cpu.llvm.emitter import computed
from tempra.backends.cpu.llvm.ir import IrValue, constant
from tempra.backends.cpu.llvm.routine import Routine
from tempra.backends.cpu.machines import Machine
from tempra.graph.encoded import WORD_BITS
from tempra.lowering.formulas.encoded import EncodedWeight, decoded_element
from tempra.lowering.formulas.lazy import Lazy
from tempra.symbolic import dims, scalar
from tempra.symbolic.buffer import Buffer
from tempra.symbolic.dims import Dim
from tempra.symbolic.dtypes import F32
from tempra.symbolic.scalar import Scalar, apply

_FEW_ROWS = 12  # Up to this many, decoding again for each tile beats writing a decoded panel.
_CHAINS = 4  # A tile keeps this many rows of sums, so that no addition waits for the one before.


@dataclass(frozen=True)
class DecodingProduct(TiledProduct):
    """A tiled product whose `right` is a formula that widens panels of narrow weights.

    With few rows it is evaluated in registers. With more, each panel is decoded into scratch
    memory, where ordinary tiles read it. The depth of `right` is a multiple of `step`, which is
    how many of its rows are decoded together.
    """

    step: int = field(default=_CHAINS, kw_only=True)
    source: Lazy | None = field(default=None, kw_only=True)  # what `right` is a packed copy of

    @property
    def tactic(self) -> str:
        return f"{self.right.dtype} weights"

    def fits_cache(self, machine: Machine) -> bool:
        """Each block decodes the weights again, so it should be tall."""
        return False

    def emit_block(self, f: Routine, b: Dim, rows: Rows, start: Dim, stop: Dim | None) -> None:
        total = self.result.shape[1]
        for _ in f.if_less(_FEW_ROWS, total):
            super().emit_block(f, b, rows, start, stop)
        for _ in f.if_less(total, _FEW_ROWS + 1):
            left, sums = self.copy_left(f), f.scratch(_FEW_ROWS * self.tile.columns)
            for panel in f.loop(self.right.shape[1] if stop is None else stop, start):
                for top, height in row_tiles(f, total, total):
                    for row, value in enumerate(self.sums(f, left, top, height, panel)):
                        f.write(f.address(sums, (top + row) * self.tile.columns), value)
                finish_panel(f, self.result, sums, 0, total, panel)

    def right_of(self, f: Routine, b: Dim, panel: Dim, width: Dim) -> Right:
        depth, columns = self.right.shape[2], self.tile.columns
        decoded = f.scratch(depth * columns)
        for trip in f.loop(depth // self.step):
            places = range(self.step)
            prefetch_beyond(f, *(self.right[b, panel, trip * self.step + n, 0] for n in places))
            for k in (trip * self.step + n for n in places):
                column = f.lanes(width=columns)
                f.store(decoded, k * columns + column, self.element(f, panel, k, column))
        return Right(f.address(decoded, 0), panel * columns, width, is_far=False)

    def element(self, f: Routine, panel: Dim, k: Dim, column: Dim) -> Scalar:
        """A decoded row of a panel."""
        return self.right[0, panel, k, column]

    @property
    def stride(self) -> Dim:
        """That of the rows in `copy_left`."""
        return dims.ceildiv(self.left.shape[2], CHUNK) * CHUNK

    def copy_left(self, f: Routine) -> Buffer:
        """The few rows, padded with zeros. Each thread makes its copy once."""
        left = f.scratch(_FEW_ROWS * self.stride)
        with f.unless_done(0):
            for row in f.loop(self.left.shape[1]):
                for k in f.vectors(self.stride):
                    f.store(left, row * self.stride + k, self.left.at_or([0, row, k], 0))
        return left

    def sums(self, f: Routine, left: Buffer, top: Dim, height: int, panel: Dim) -> list[IrValue]:
        """A wide vector for each row of a tile."""
        sums, column = _Sums(f, height, self.tile.columns), f.lanes(width=self.tile.columns)
        for trip in f.loop(self.right.shape[2] // self.step):
            places = [trip * self.step + n for n in range(self.step)]
            prefetch_beyond(f, *(self.right[0, panel, k, 0] for k in places))
            for k in places:
                rows = [scalar.load(left, (top + row) * self.stride + k) for row in range(height)]
                sums.add(rows, self.element(f, panel, k, column))
        return sums.totals()


@dataclass(frozen=True)
class EncodedProduct(DecodingProduct):
    """For codes of any format. A table of levels is held in registers."""

    weight: EncodedWeight = field(kw_only=True)

    @property
    def tactic(self) -> str:
        return f"{self.weight.format.bits}-bit weights"

    def element(self, f: Routine, panel: Dim, k: Dim, column: Dim) -> Scalar:
        format, panels = self.weight.format, self.weight.panels
        assert panels is not None
        shift = dims.typical(panels.layout.shift(k % format.per_word, format.bits))
        word = apply("shr", panels.words[panel, k // format.per_word, column], shift)
        code = apply("and", word, 2**format.bits - 1)
        level = code.to(F32)
        if format.levels:
            level = computed(_looked_up(f, format.levels, f.value(code)), column)
        block, n = k // format.block, panel * self.tile.columns + column
        return decoded_element(level, *(x[block, n] for x in self.weight.parameters))


@dataclass(frozen=True)
class CodeProduct(EncodedProduct):
    """For codes that stand for their own numbers. With few rows, each takes three instructions.

    A mask leaves the code where it is in its word, so it is too large by a power of two, which the
    copy of the activations makes up for. The scale and the zero point apply to a chunk's sum.
    """

    @property
    def stride(self) -> Dim:
        """Each chunk is followed by its sum."""
        return self._chunks * (chunk_of(self.weight) + 1)

    @property
    def _chunks(self) -> Dim:
        return dims.ceildiv(self.left.shape[2], chunk_of(self.weight))

    def copy_left(self, f: Routine) -> Buffer:
        size, left = chunk_of(self.weight), f.scratch(_FEW_ROWS * self.stride)
        factors = _floats([2.0 ** -self._shifts(n)[1] for n in range(size)])
        with f.unless_done(0):
            for row, chunk in f.nest([self.left.shape[1], self._chunks]):
                x = self.left.at_or([0, row, chunk * size + f.lanes(width=size)], 0)
                values = f.splat(f.value(x), size)
                place = f.address(left, row * self.stride + chunk * (size + 1))
                f.write(place, f.binary("fmul", values, factors))
                f.write(f.advanced(place, size), f.across_lanes("add", F32, values))
        return left

    def _shifts(self, k: int) -> tuple[int, int]:
        """How far a word is shifted for its code k, and where the code then starts.

        Only the highest code is moved, since it holds the sign bit.
        """
        format, panels = self.weight.format, self.weight.panels
        assert panels is not None
        shift = dims.typical(panels.layout.shift(k % format.per_word, format.bits))
        return (shift, 0) if shift + format.bits == WORD_BITS else (0, shift)

    def sums(self, f: Routine, left: Buffer, top: Dim, height: int, panel: Dim) -> list[IrValue]:
        weight, size, width = self.weight, chunk_of(self.weight), self.tile.columns
        assert weight.panels is not None
        words, format, column = weight.panels.words, weight.format, f.lanes(width=width)
        totals = [f.variable(f.splat(constant(0, "float"), width)) for _ in range(height)]
        for chunk in f.loop(self._chunks):
            starts = [(top + row) * self.stride + chunk * (size + 1) for row in range(height)]
            sums, first = _Sums(f, height, width), chunk * size
            prefetch_beyond(f, *(self.right[0, panel, first + k, 0] for k in range(size)))
            for k in range(size):
                moved, at = self._shifts(k)
                word = apply("shr", words[panel, (first + k) // format.per_word, column], moved)
                code = apply("and", word, (2**format.bits - 1) << at).to(F32)
                sums.add([scalar.load(left, start + k) for start in starts], code)
            for total, start, products in zip(totals, starts, sums.totals(), strict=True):
                parts = computed(products, column), scalar.load(left, start + size)
                share = scaled(weight, first, panel * width + column, *parts)
                total.set(f.value(share + computed(total.get(), column)))
        return [total.get() for total in totals]


class _Sums:
    """The sums of a tile's rows. A short tile has several sets, which take turns."""

    def __init__(self, f: Routine, height: int, width: int) -> None:
        self.f, zero = f, f.splat(constant(-0.0, "float"), width)
        self.sets = [[f.variable(zero) for _ in range(height)] for _ in range(_CHAINS // height)]

    def add(self, activations: Sequence[Scalar], weights: Scalar) -> None:
        f, self.sets = self.f, [*self.sets[1:], self.sets[0]]
        for x, total in zip(activations, self.sets[0], strict=True):
            total.set(f.intrinsic("fmuladd", f.value(x), f.value(weights), total.get()))

    def totals(self) -> list[IrValue]:
        first, *others = ([total.get() for total in sums] for sums in self.sets)
        for sums in others:
            first = [self.f.binary("fadd", a, b) for a, b in zip(first, sums, strict=True)]
        return first


def _floats(numbers: Sequence[float]) -> IrValue:
    listed = ", ".join(str(constant(x, "float")) for x in numbers)
    return IrValue(f"<{listed}>", "float", len(numbers))


def _looked_up(f: Routine, levels: Sequence[float], codes: IrValue) -> IrValue:
    """levels[code] in each lane, for 16 levels. AVX2 picks among eight in one instruction."""
    if "avx2" not in f.machine.features:
        table = f"@levels = internal constant {_floats(levels)}"
        f.declarations[table] = None
        return access.load(
            f, LaneAddresses(IrValue("@levels", "ptr"), "float", codes.lanes, codes), None
        )

    def of_eight(start: int) -> IrValue:
        picks = f.shuffle(codes, range(start, start + 8))
        low, high = (
            f.compute(f"call <8 x float> @llvm.x86.avx2.permps({half}, {picks})", "float", 8)
            for half in (_floats(levels[:8]), _floats(levels[8:]))
        )
        return f.select(f.compare("sgt", picks, 7), high, low)

    return f.concatenated([of_eight(start) for start in range(0, codes.lanes, 8)])
