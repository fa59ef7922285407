"""What the kernels for narrow weights share. Each works on a panel of two vectors of columns."""

from __future__ import annotations

from collections.abc import Iterator

from tempra.backends.cpu.kernels.tiles import LINE_BYTES
from tempra.backends.cpu.llvm.emitter import Emitter
from tempra.backends.cpu.machines import Machine
from tempra.backends.cpu.operands import finished
from tempra.lowering.formulas.encoded import CodeLayout, EncodedWeight
from tempra.lowering.kernels import Store
from tempra.symbolic import dims, scalar
from tempra.symbolic.buffer import Buffer
from tempra.symbolic.dims import Dim
from tempra.symbolic.dtypes import F32
from tempra.symbolic.scalar import Load, Scalar

VECTORS = 2  # in a row of a panel
CHUNK = 32  # The most codes along the depth that are summed before their scale is applied.
_HEIGHTS = (4, 2, 1)  # Eight sums leave enough of 16 registers to decode in.
_AHEAD = 48  # Weights are prefetched this many rows of a panel ahead, or 3 kB with AVX2.


def code_layout(machine: Machine) -> CodeLayout:
    """Each lane is a column, and four fields make the bytes that dot product instructions take."""
    return CodeLayout(VECTORS * machine.lanes, fields=4, depth=CHUNK)


def chunk_of(weight: EncodedWeight) -> int:
    """The longest run of codes that is whole words and never spans two blocks."""
    block = weight.format.block
    return CHUNK if weight.scales.shape[0] == 1 else min(block & -block, CHUNK)


def row_tiles(f: Emitter, rows: Dim, total: Dim) -> Iterator[tuple[Dim, int]]:
    """The top row and the height of each tile, in a block of a matrix of `total` rows."""
    covered: Dim = 0
    for height in _HEIGHTS:
        is_needed = height == _HEIGHTS[0] or dims.multiple(total) % (2 * height) != 0
        if is_needed and not dims.at_most(total, height - 1):
            count = f.let((rows - covered) // height)
            for number in f.loop(count):
                yield covered + number * height, height
            covered = f.let(covered + count * height)


def scaled(weight: EncodedWeight, k: Dim, n: Dim, products: Scalar, activations: Scalar) -> Scalar:
    """A chunk's share of column n, from its sums of activation * code and of activations alone."""
    scale, zero, offset = (x[k // weight.format.block, n].to(F32) for x in weight.parameters)
    share = (products if scalar.known(zero) == 0 else products - zero * activations) * scale
    return share if scalar.known(offset) == 0 else share + offset * activations


def prefetch_beyond(f: Emitter, *values: Scalar) -> None:
    """Prefetch the panels that these values read, further on. The loads must be of whole rows."""
    width = VECTORS * f.machine.lanes
    for load in (x for x in scalar.walk(*values) if isinstance(x, Load)):
        start = f.address(load.buffer, load.offset + _AHEAD * width)
        for line in range(0, width * load.dtype.itemsize, LINE_BYTES):
            f.prefetch(f.advanced(start, line, "i8"))


def finish_panel(
    f: Emitter, result: Store, sums: Buffer, first: Dim, rows: Dim, panel: Dim
) -> None:
    """Apply the epilogue to sums[row, column], for that many rows of the result from `first` on."""
    width = VECTORS * f.machine.lanes
    for _, live in f.pieces(result.shape[2], width, panel, panel + 1):
        for row in f.loop(rows):
            column = f.lanes(live, width)
            total = scalar.load(sums, row * width + column)
            f.store(*finished(result, (0, first + row, panel * width + column), total))
