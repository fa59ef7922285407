"""Matrix-vector products with 4-bit weights, on tensor cores."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from tempra.backends.cuda.kernels.loops import LoopTactic, store_all, terms_of
from tempra.backends.cuda.kernels.tactic import power_of_two_above
from tempra.backends.cuda.targets import Architecture
from tempra.backends.cuda.triton.writer import Writer
from tempra.lowering.kernels import Kernel, OverflowCheck
from tempra.lowering.matvec import packed_factors
from tempra.scheduling.overflow import can_overflow, overflow_fault
from tempra.symbolic import dims, scalar
from tempra.symbolic.dims import Axis, Dim
from tempra.symbolic.dtypes import F16, F32
from tempra.symbolic.scalar import Load, Reduction, Scalar

RUN = 32  # codes
WARP_DEPTH = 4 * RUN
MOST_WORDS = 64  # of weights in each thread's registers
_UNIT = 2.0**24  # A code is read as a subnormal float16, which is this many times smaller.


@dataclass(frozen=True, kw_only=True)
class NibbleColumns(LoopTactic):
    """As in `WholeColumns`, a block loads whole columns before it waits for the previous kernel.

    Its threads compute the row together, and each takes about one instruction for a weight.
    """

    is_gluon = True

    @property
    def registers(self) -> int:
        """ptxas would take a few more, and leave room for one block fewer."""
        return 2 * MOST_WORDS

    def write(self, kernel: Kernel, out: Writer) -> Dim:
        (count,) = kernel.result.shape
        out.launch_dependents()
        first = out.let(f"{out.program} * {self.length}")
        # The same indices, in the layout of the results and in that of the weights.
        result = out.tile("n", count, first, self.length)
        column = out.tile("m", count, first, self.length, "rows")
        values = [out.specialized(formula[(result,)]) for formula in kernel.formulas]
        sums = [part for part in scalar.walk(*values) if isinstance(part, Reduction)]
        products = {x: factors for x in sums if (factors := packed_factors(x))}
        ((axis, operand),) = {(x.axis, operand) for x, (operand, _) in products.items()}

        span = max(power_of_two_above(dims.typical(axis.extent)), WARP_DEPTH * self.warps)
        depth = out.tile("k", axis.extent, "0", span, ragged=True, steps=f"nibbles.depths({span})")
        runs = dims.ceildiv(axis.extent, RUN)
        run = out.tile("r", runs, "0", span // RUN, "columns", ragged=runs != span // RUN)
        operand = scalar.substitute(operand, {axis: depth})
        at_runs: dims.Substitution = {Axis("n", count): column, axis: run * RUN}
        code_sums, plain = {x: out.placeholder(F32) for x in products}, out.placeholder(F32)
        words, terms = {}, {}
        for x, (_, weight) in products.items():
            word, *parameters = (scalar.substitute(part, at_runs) for part in weight.operands)
            words[x], terms[x] = _words(out, word), _scaled(code_sums[x], plain, *parameters)
        for value in (*terms.values(), operand, *values):
            out.preload(value, weights_only=True)
        out.wait_for_previous_kernel()
        for value in (operand, *values):
            out.preload(value, weights_only=False)

        for x in (x for x in sums if x not in products):  # those of a normalization
            out.define(x, out.let(f"tl.sum({terms_of(out, x, depth, (span,))}, 0)"))
        row = _in_halves(out, kernel, operand, depth, span)
        pairs = out.let(f"nibbles.operands({row}, {self.length})")
        out.define(plain, out.let(f"nibbles.operand_sums({pairs})"))
        for x in products:
            out.define(code_sums[x], out.let(f"nibbles.run_sums({words[x]}, {pairs})"))
        # All are stored before any is read, so that they share a barrier.
        shares = {x: out.let(f"nibbles.warp_sums({out.value(terms[x])})") for x in products}
        for x, share in shares.items():
            out.define(x, out.let(f"nibbles.column_sums({share}) * {_UNIT}"))
        store_all(out, kernel, [result], (self.length,))
        return self.blocks(kernel)


def _words(out: Writer, first: Scalar) -> str:
    assert isinstance(first, Load)
    mask = " & ".join(out.live(first.offset)) or out.value(scalar.TRUE)
    return out.let(f"nibbles.load({out.pointer(first.buffer)} + {out.dim(first.offset)}, {mask})")


def _scaled(codes: Scalar, plain: Scalar, scale: Scalar, zero: Scalar, offset: Scalar) -> Scalar:
    """A run's sum, from those of its codes times the operands and of the plain operands."""
    total = (codes if scalar.known(zero) == 0 else codes - plain * zero) * scale
    return total if scalar.known(offset) == 0 else total + plain * offset


def _in_halves(out: Writer, kernel: Kernel, operand: Scalar, depth: Dim, span: int) -> str:
    """The row in float16, with zeros past its end."""
    check = OverflowCheck(overflow_fault(kernel.nodes)) if can_overflow(operand) else None
    (is_inside,) = out.live(depth)
    out.approximately(operand)  # The rounding loses far more.
    halves = out.rounded(operand.to(F16), check, (span,), [is_inside])
    return f"tl.where({is_inside}, {halves}, 0.0)"


def _depth_and_products(kernel: Kernel) -> tuple[int, int] | None:
    """Of a kernel whose products all suit tensor cores, and whose other sums are along its row."""
    sums = {x for formula in kernel.formulas for x in formula.reductions}
    weights = [factors[1] for x in sums if (factors := packed_factors(x))]
    of_row = [x for x in sums if x.function == "add" and not scalar.free_axes(x)]
    extents = {x.axis.extent for x in sums}
    if not weights or len(weights) + len(of_row) != len(sums) or len(extents) > 1:
        return None
    suits = all(x.format.bits == 4 and not x.format.levels and x.precision == F16 for x in weights)
    return (dims.typical(*extents), len(weights)) if suits else None


def nibble_tactics(parts: Sequence[Kernel], count: int, gpu: Architecture) -> list[NibbleColumns]:
    """For the loops of one launch, which have `count` results in all."""
    shapes = [shape for x in parts if (shape := _depth_and_products(x))]
    if len(shapes) < len(parts) or not gpu.has_wide_tensor_cores:
        return []
    depth, products = map(max, zip(*shapes, strict=True))
    span = max(power_of_two_above(depth), WARP_DEPTH)

    def words(tactic: NibbleColumns) -> float:
        return tactic.length * products * span / 8 / (32 * tactic.warps)

    def misfit(tactic: NibbleColumns) -> float:
        """Every block computes the row, so few are best, as long as half the card has one."""
        idle = max(gpu.processors / 2 * tactic.length / max(count, 1), 1)
        ratios = MOST_WORDS / words(tactic), idle**2, (tactic.warps / 5) ** 1.5
        return sum(abs(math.log2(ratio)) for ratio in ratios)

    tactics = (
        NibbleColumns(length=length, warps=warps)
        for length, warps in itertools.product((8, 16, 32, 64), (1, 2, 4, 8, 16))
        if warps * WARP_DEPTH <= span
    )
    return sorted((x for x in tactics if words(x) <= MOST_WORDS), key=misfit)
