"""The instructions that multiply and add. In each, a lane of 32 bits holds a group of operands.

Where a target's features lack the instruction, portable code of the same meaning stands in.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from tempra.backends.cpu.llvm.ir import IrBuilder, IrValue, constant, type_of
from tempra.backends.cpu.machines import Machine
from tempra.lowering.kernels import ProductKernel
from tempra.precision.formats import BF16
from tempra.symbolic.dtypes import F32, I8, I16, I32, U8, DType


@dataclass(frozen=True)
class Multiplier:
    """The types of an instruction's two operands, and of the sums that it adds to."""

    left: DType
    right: DType
    total: DType

    @property
    def group(self) -> int:
        """How many products go into each sum at once."""
        return 4 // self.left.itemsize

    @property
    def name(self) -> str:
        """The precision, as reports show it."""
        return "int8" if self.total == I32 else self.left.name

    @property
    def word(self) -> str:
        return "float" if self.group == 1 else "i32"

    def accumulate(self, b: IrBuilder, x: IrValue, weights: IrValue, total: IrValue) -> IrValue:
        features, bits = b.machine.features, 32 * total.lanes
        if self == FLOATS:
            return b.intrinsic("fmuladd", x, weights, total)
        if self == QUADS and ("avx512vnni" in features or ("avxvnni" in features and bits == 256)):
            return _call(b, f"x86.avx512.vpdpbusd.{bits}", total, [total], "i8", x, weights)
        if self == SIGNED_QUADS and "dotprod" in features:
            return _call(b, "aarch64.neon.sdot.v4i32.v16i8", total, [total], "i8", x, weights)
        if self == BFLOATS and "avx512bf16" in features:
            return _call(b, f"x86.avx512bf16.dpbf16ps.{bits}", total, [total], "bfloat", x, weights)
        if self == PAIRS and _PAIR_PRODUCTS[bits][0] in features:
            return b.binary(
                "add", total, _call(b, _PAIR_PRODUCTS[bits][1], total, [], "i16", x, weights)
            )
        for pair in zip(_members(b, x, self.left), _members(b, weights, self.right), strict=True):
            if self == BFLOATS:
                total = b.intrinsic("fmuladd", *pair, total)
            else:
                total = b.binary("add", total, b.binary("mul", *pair))
        return total


FLOATS = Multiplier(F32, F32, F32)
BFLOATS = Multiplier(BF16, BF16, F32)
QUADS = Multiplier(U8, I8, I32)  # VNNI's vpdpbusd
SIGNED_QUADS = Multiplier(I8, I8, I32)  # ARM's sdot
# Before VNNI, x86's only product of bytes saturates at 16 bits. Widening them first is exact.
PAIRS = Multiplier(I16, I16, I32)

_PAIR_PRODUCTS = {
    128: ("sse4.2", "x86.sse2.pmadd.wd"),
    256: ("avx2", "x86.avx2.pmadd.wd"),
    512: ("avx512bw", "x86.avx512.pmaddw.d.512"),
}


_BYTE_PRODUCTS = {
    128: "x86.ssse3.pmadd.ub.sw.128",
    256: "x86.avx2.pmadd.ub.sw",
    512: "x86.avx512.pmaddubs.w.512",
}


class CodeSums:
    """In each lane, the exact sum of up to 32 products of an unsigned code and an int8.

    Before VNNI, x86 adds products of bytes in 16 bits, which hold such a sum for codes of 4 bits.
    """

    def __init__(self, b: IrBuilder) -> None:
        self.b, lanes = b, b.machine.lanes
        has_instruction = _PAIR_PRODUCTS[32 * lanes][0] in b.machine.features
        self.is_short = has_instruction and not b.machine.multiplies_bytes
        element, count = ("i16", 2 * lanes) if self.is_short else ("i32", lanes)
        self.running = b.splat(constant(0, element), count)

    @staticmethod
    def most_bits(machine: Machine) -> int:
        """Of a code. A longer one is multiplied in parts."""
        return 8 if machine.has_vnni else 4

    def add(self, codes: IrValue, activations: IrValue) -> None:
        """Each lane of both has four bytes."""
        b = self.b
        if self.is_short:
            name = _BYTE_PRODUCTS[32 * codes.lanes]
            pairs = _call(b, name, self.running, [], "i8", codes, activations)
            self.running = b.binary("add", self.running, pairs)
        else:
            multiplier = SIGNED_QUADS if b.machine.has_sdot else QUADS
            self.running = multiplier.accumulate(b, codes, activations, self.running)

    def total(self, factor: int) -> IrValue:
        """The sums in 32 bits, times a small factor."""
        b, lanes = self.b, self.b.machine.lanes
        if not self.is_short:
            return b.binary("mul", self.running, factor)
        operands = f"{self.running}, {b.splat(constant(factor, 'i16'), 2 * lanes)}"
        name = _PAIR_PRODUCTS[32 * lanes][1]
        return b.compute(f"call {type_of('i32', lanes)} @llvm.{name}({operands})", "i32", lanes)


def multiplier_for(machine: Machine, kernel: ProductKernel) -> Multiplier:
    if kernel.is_integer:
        return QUADS if machine.has_vnni else SIGNED_QUADS if machine.has_sdot else PAIRS
    return BFLOATS if kernel.precision == BF16 and machine.has_bfloat16 else FLOATS


def _call(
    b: IrBuilder, name: str, like: IrValue, first: list[IrValue], element: str, *words: IrValue
) -> IrValue:
    """Call an intrinsic on `first`, and then on the `words` as vectors of their members."""
    lanes = words[0].lanes * (4 if element == "i8" else 2)
    groups = [b.compute(f"bitcast {x} to {type_of(element, lanes)}", element, lanes) for x in words]
    arguments = ", ".join(map(str, [*first, *groups]))
    return b.compute(f"call {like.type} @llvm.{name}({arguments})", like.element, like.lanes)


def _members(b: IrBuilder, words: IrValue, dtype: DType) -> Iterator[IrValue]:
    """Each member of the groups in turn, widened to 32 bits."""
    bits = 8 * dtype.itemsize
    for above in range(0, 32, bits):
        top = b.binary("shl", words, above)
        if dtype == BF16:
            yield b.convert("bitcast", b.binary("and", top, -(2**16)), "float")
        else:
            yield b.binary("lshr" if dtype == U8 else "ashr", top, 32 - bits)
