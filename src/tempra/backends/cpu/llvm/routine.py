"""A whole kernel as a function: its share of the work, its entry point and its arguments.

Every kernel is `void (i64* cells, i32* picks, i64 first, i64 last, ptr workspace)`. It does the
blocks from `first` up to `last`, and its argument number n is `cells[picks[n]]`. The workspace is
the thread's own, and its first word is zero when a step begins.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import ClassVar

from tempra.backends.cpu.llvm.emitter import WORKSPACE, Emitter
from tempra.backends.cpu.llvm.ir import IrBuilder, IrValue, constant
from tempra.lowering.formulas.lazy import Position, unflatten
from tempra.lowering.kernels import Kernel
from tempra.symbolic import dims
from tempra.symbolic.dims import Dim, Shape

ENTRY = "@kernel"
_FIRST, _LAST = IrValue("%first", "i64"), IrValue("%last", "i64")
_BLOCK_CYCLES = 8192  # Less work than this is not worth moving to another core.


class Routine(Emitter):
    blocks: Dim

    def share(self, outer: Shape, inner: Dim, cycles: Dim) -> Iterator[tuple[Position, Dim, Dim]]:
        """Divide items of about `cycles` each, indexed by `outer` and then `inner`, into blocks.

        Gives each outer position in this call's blocks, with its range of inner positions.
        """
        rows = dims.product(outer)
        items = rows * inner
        size = dims.maximum(_BLOCK_CYCLES // dims.maximum(cycles, 1), 1)
        self.blocks = dims.ceildiv(items, size)
        first = self.let(self.named(_FIRST) * size)
        last = self.let(dims.minimum(self.named(_LAST) * size, items))
        if rows == 1:
            yield unflatten(0, outer), first, last
            return
        width = self.let(inner)
        for row in self.loop(dims.ceildiv(last, width), first // width):
            position = tuple(map(self.let, unflatten(row, outer)))
            if inner == 1:
                yield position, 0, 1
            else:
                start = self.let(dims.maximum(first - row * width, 0))
                yield position, start, self.let(dims.minimum(last - row * width, width))

    def remember(self, key: Dim) -> None:
        """Note what this thread's scratch memory holds, for its later calls in the same step."""
        self.write(WORKSPACE, self.index(key + 1))

    def last_was(self, key: Dim) -> Dim:
        """1 if that is the key last remembered, and otherwise 0."""
        is_same = self.compare("eq", self.read(WORKSPACE, "i64"), self.index(key + 1))
        return self.named(self.convert("zext", is_same, "i64"), 2)

    @contextmanager
    def unless_done(self, key: Dim) -> Iterator[None]:
        """Code that fills scratch memory, skipped if it is already filled for the same key."""
        with self.when(self.is_less(self.last_was(key), 1)):
            self.remember(key)
            yield

    def module(self, *, flushes: bool) -> str:
        """The body is a function of its own, so that it can say that its buffers do not overlap."""
        parameters = [*self.parameters.values(), _FIRST, _LAST, WORKSPACE]
        declared = (f"ptr noalias {p.name}" if p.element == "ptr" else p for p in parameters)
        body = self.definition("internal void @body", declared, "noinline")

        entry = IrBuilder(self.machine)
        cells, picks = entry.fresh("ptr"), entry.fresh("ptr")
        arguments = []
        for number, parameter in enumerate(self.parameters.values()):
            pick = entry.read(entry.advanced(picks, number, "i32"), "i32")
            arguments.append(entry.read(entry.advanced(cells, pick, "i64"), parameter.element))
        shared = [_FIRST, _LAST, WORKSPACE]
        with _subnormals_flushed(entry) if flushes else nullcontext():
            entry.do(f"call void @body({', '.join(map(str, [*arguments, *shared]))})")
        wrapper = entry.definition(f"void {ENTRY}", [cells, picks, *shared])
        return "\n".join([*self.declarations, body, wrapper])


@dataclass(frozen=True)
class Task(Kernel, ABC):
    """A kernel in a form that the CPU has code for, with operands where that code wants them."""

    kind: ClassVar[str]
    is_product: ClassVar[bool] = True  # Products flush subnormals and use fused multiply-add.

    @property
    def tactic(self) -> str:
        return ""

    @abstractmethod
    def emit(self, f: Routine) -> None: ...


@contextmanager
def _subnormals_flushed(b: IrBuilder) -> Iterator[None]:
    """Many x86 cores take a hundred cycles over a subnormal number. ARM cores do not."""
    if b.machine.is_arm:
        yield
        return
    as_zero = 0x8040  # These are MXCSR's flush-to-zero and denormals-are-zero bits.
    saved = b.variable(constant(0, "i32"))
    b.do(f"call void @llvm.x86.sse.stmxcsr({saved.slot})")
    changed = b.variable(b.binary("or", saved.get(), as_zero))
    b.do(f"call void @llvm.x86.sse.ldmxcsr({changed.slot})")
    yield
    b.do(f"call void @llvm.x86.sse.ldmxcsr({saved.slot})")
