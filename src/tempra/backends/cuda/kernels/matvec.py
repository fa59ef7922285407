"""Matrix-vector products, which read each weight once and so run at the speed of memory."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tempra.backends.cuda.kernels.loops import LoopTactic, store_all, terms_of
from tempra.backends.cuda.kernels.nibble_matvec import nibble_tactics
from tempra.backends.cuda.kernels.tactic import Size, power_of_two_above
from tempra.backends.cuda.kernels.word_sums import with_sums_over_words
from tempra.backends.cuda.targets import Architecture
from tempra.backends.cuda.triton.writer import Writer
from tempra.lowering.kernels import Kernel
from tempra.scheduling.side_by_side import SideBySide
from tempra.symbolic import dims, scalar
from tempra.symbolic.dims import Dim
from tempra.symbolic.dtypes import I32
from tempra.symbolic.scalar import Load, Reduction

# Of weights in each thread's registers. Codes need more, to spread the work on their operands.
USUAL_BYTES, USUAL_CODE_BYTES = 128, 256
MOST_BYTES = 512
SMALL_BYTES = 2**22  # of all the weights
_LOADS = {2: ("ld.global.b16 $0, [$1];", "=h,l"), 4: ("ld.global.b32 $0, [$1];", "=r,l")}


@dataclass(frozen=True, kw_only=True)
class WholeColumns(LoopTactic):
    """Each block computes `length` results, from whole columns of the weights.

    It lets the next kernel start at once, and loads its weights before it waits for the previous
    one. So the weights of several kernels are on their way at any time, and memory never idles.
    """

    def write(self, kernel: Kernel, out: Writer) -> Dim:
        kernel = with_sums_over_words(kernel)
        (count,) = kernel.result.shape
        out.launch_dependents()
        result = out.tile("n", count, f"{out.program} * {self.length}", self.length, "rows")
        values = [out.specialized(formula[(result,)]) for formula in kernel.formulas]
        sums = [part for part in scalar.walk(*values) if isinstance(part, Reduction)]
        tiles = {
            extent: out.tile(f"k{number}", extent, "0", _span(extent), "columns")
            for number, extent in enumerate(dict.fromkeys(x.axis.extent for x in sums))
        }
        terms = [scalar.substitute(x.body, {x.axis: tiles[x.axis.extent]}) for x in sums]
        out.streamed = {load.buffer for load in _weights(kernel)}
        for term in scalar.walk(*terms):
            if isinstance(term, Load) and _is_shared_by_neighbours(term, tiles.values()):
                _preload_repeated(out, term)
        for value in (*terms, *values):
            out.preload(value, weights_only=True)
        out.wait_for_previous_kernel()
        for value in (*terms, *values):
            out.preload(value, weights_only=False)

        def items(reduction: Reduction) -> str:
            extent, rows = reduction.axis.extent, self.length if scalar.free_axes(reduction) else 1
            return terms_of(out, reduction, tiles[extent], (rows, _span(extent)))

        products = [x for x in sums if scalar.free_axes(x)]
        for x in (x for x in sums if x not in products):  # those of a normalization
            out.define(x, out.let(f"intrinsics.row_{x.function}({items(x)})"))
        if len(products) == 2 and products[0].axis is products[1].axis:  # They share barriers.
            both = out.let(f"intrinsics.two_row_sums({items(products[0])}, {items(products[1])})")
            out.define(products[0], f"{both}[0]")
            out.define(products[1], f"{both}[1]")
        else:
            for x in products:
                out.define(x, out.let(f"intrinsics.row_add({items(x)})"))
        store_all(out, kernel, [result], (self.length, 1))
        return self.blocks(kernel)


def _is_shared_by_neighbours(load: Load, depths: Iterable[Dim]) -> bool:
    """Whether it is a parameter of a block of weights, which several terms of a sum all load."""
    is_plain = load.mask is scalar.TRUE and not load.position.operands
    axes = load.variables.intersection(map(dims.as_atom, depths))
    first, second = (dims.substitute(load.offset, dict.fromkeys(axes, k)) for k in range(2))
    is_shared = bool(axes) and first == second
    return load.buffer.is_constant and is_plain and load.dtype.itemsize in _LOADS and is_shared


def _preload_repeated(out: Writer, load: Load) -> None:
    """Triton would spread such a tile over the threads in its own way, and then move it."""
    offset = out.dim(load.offset)
    if masks := out.live(load.offset):
        offset = f"tl.where({' & '.join(masks)}, {offset}, 0)"
    address, assembly = f"{out.pointer(load.buffer)} + {offset}", _LOADS[load.dtype.itemsize]
    out.define(load, out.let(f"intrinsics.load_in_any_layout({address}, *{assembly})"))


def _span(extent: Dim) -> int:
    return power_of_two_above(dims.typical(extent))


def _weights(kernel: Kernel) -> dict[Load, int]:
    """The loads that differ for each result and each term, with the padded length of their sums."""
    return {
        load: _span(reduction.axis.extent)
        for formula in kernel.formulas
        for reduction in formula.reductions
        for load in scalar.walk(reduction.body)
        if isinstance(load, Load) and load.buffer.is_constant and len(scalar.free_axes(load)) > 1
    }


def matvec_tactics(kernel: Kernel, size: Size, gpu: Architecture) -> Sequence[LoopTactic]:
    """For a `MatvecKernel`, or for several side by side."""
    parts = kernel.parts if isinstance(kernel, SideBySide) else (kernel,)
    count = sum(size(x.result.shape[0]) for x in parts)
    plain, on_tensor_cores = _plain_tactics(parts[0], count, gpu), nibble_tactics(parts, count, gpu)
    return [*on_tensor_cores, *plain]


def _plain_tactics(kernel: Kernel, count: int, gpu: Architecture) -> Sequence[WholeColumns]:
    weights = _weights(with_sums_over_words(kernel))
    each = max(sum(span * load.dtype.itemsize for load, span in weights.items()), 1)
    widest = max((span * load.dtype.itemsize for load, span in weights.items()), default=1)
    usual = USUAL_CODE_BYTES if any(load.dtype == I32 for load in weights) else USUAL_BYTES

    def held(tactic: WholeColumns) -> float:
        return tactic.length * each / (32 * tactic.warps)

    def misfit(tactic: WholeColumns) -> float:
        idle = max(gpu.processors * tactic.length / max(count, 1), 1)
        ratios = held(tactic) / usual, idle, (tactic.warps / min(most_warps, 8)) ** 0.7
        return sum(abs(math.log2(ratio)) for ratio in ratios)

    # Unless each thread has 16 bytes of a column, operands pass through shared memory.
    most_warps = min(max(widest // (32 * 16), 1), 16)
    tactics = [
        WholeColumns(length=length, warps=warps)
        for length in (1, 2, 4, 8, 16, 32)
        for warps in (16, 8, 4, 2, 1)
        if warps <= most_warps
    ]
    best, *others = sorted([x for x in tactics if held(x) <= MOST_BYTES] or tactics[:1], key=misfit)
    # Small weights are all latency, which falls with each thread's share of a single column.
    spread = WholeColumns(length=1, warps=min(4 * most_warps, 16))
    return [*dict.fromkeys([best, *[spread] * (count * each <= SMALL_BYTES), *others])]
