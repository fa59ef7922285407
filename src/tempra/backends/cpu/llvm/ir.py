"""LLVM IR, written as text: typed values, instructions and structured control flow."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeAlias

from tempra.backends.cpu.machines import Machine

BYTES = {"i8": 1, "i16": 2, "i32": 4, "i64": 8, "float": 4, "double": 8, "ptr": 8}
_PURE = " nounwind willreturn memory(none)"


@dataclass(slots=True, unsafe_hash=True)  # A frozen one takes three times as long to make.
class IrValue:
    """A register or a constant. With one lane it is a scalar."""

    name: str
    element: str
    lanes: int = 1

    @property
    def type(self) -> str:
        return type_of(self.element, self.lanes)

    @property
    def is_constant(self) -> bool:
        return not self.name.startswith("%")

    def __str__(self) -> str:
        return f"{type_of(self.element, self.lanes)} {self.name}"


Operand: TypeAlias = "IrValue | float"


def type_of(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


def constant(number: float, element: str) -> IrValue:
    if element not in ("float", "double"):
        return IrValue(str(int(number)), element)
    if element == "float":  # LLVM writes a float as the double of the same value.
        (number,) = struct.unpack("f", struct.pack("f", number))
    return IrValue(f"0x{struct.pack('>d', number).hex()}", element)


def integers(numbers: Sequence[int], element: str) -> IrValue:
    return IrValue(f"<{_listed([f'{element} {n}' for n in numbers])}>", element, len(numbers))


@dataclass(frozen=True)
class Variable:
    """A stack slot, which LLVM turns into a register."""

    builder: IrBuilder
    slot: IrValue
    element: str
    lanes: int

    def get(self) -> IrValue:
        return self.builder.read(self.slot, self.element, self.lanes)

    def set(self, value: IrValue) -> None:
        self.builder.write(self.slot, self.builder.splat(value, self.lanes))


class IrBuilder:
    """The body of one function. Numbers and scalars stretch to fit the vectors beside them."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.declarations: dict[str, None] = {}
        self._slots: list[str] = []
        self._lines: list[str] = []
        self._numbers = itertools.count()

    def definition(self, signature: str, parameters: Iterable[object], attributes: str = "") -> str:
        header = f"define {signature}({_listed(parameters)}) nounwind {attributes} {{"
        return "\n".join([header, *self._slots, *self._lines, "ret void", "}", ""])

    def fresh(self, element: str, lanes: int = 1) -> IrValue:
        return IrValue(f"%v{next(self._numbers)}", element, lanes)

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    def compute(self, instruction: str, element: str, lanes: int = 1) -> IrValue:
        name = f"%v{next(self._numbers)}"
        self._lines.append(f"{name} = {instruction}")
        return IrValue(name, element, lanes)

    # Arithmetic

    def matched(self, *operands: Operand) -> list[IrValue]:
        element, lanes = "", 1
        for x in operands:
            if isinstance(x, IrValue):
                element, lanes = element or x.element, max(lanes, x.lanes)
        typed = [x if isinstance(x, IrValue) else constant(x, element) for x in operands]
        return [self.splat(x, lanes) for x in typed]

    def binary(self, operation: str, a: Operand, b: Operand) -> IrValue:
        x, y = self.matched(a, b)
        return self.compute(f"{operation} {x}, {y.name}", x.element, x.lanes)

    def compare(self, predicate: str, a: Operand, b: Operand) -> IrValue:
        x, y = self.matched(a, b)
        kind = "fcmp" if x.element in ("float", "double") else "icmp"
        return self.compute(f"{kind} {predicate} {x}, {y.name}", "i1", x.lanes)

    def select(self, condition: IrValue, a: Operand, b: Operand) -> IrValue:
        x, y = (self.splat(value, condition.lanes) for value in self.matched(a, b))
        return self.compute(f"select {condition}, {x}, {y}", x.element, x.lanes)

    def convert(self, operation: str, x: IrValue, element: str) -> IrValue:
        if x.element == element:
            return x
        return self.compute(f"{operation} {x} to {type_of(element, x.lanes)}", element, x.lanes)

    def intrinsic(self, name: str, *operands: Operand) -> IrValue:
        """An intrinsic whose operands and result are all of one type."""
        values = self.matched(*operands)
        first = values[0]
        call = f"call {first.type} @llvm.{name}({_listed(values)})"
        return self.compute(call, first.element, first.lanes)

    def external(
        self, name: str, result: str, *arguments: IrValue, is_pure: bool = False
    ) -> IrValue:
        """Call a function of the process. LLVM may move a pure one out of loops."""
        self.declarations[f"declare {result} @{name}({_listed(a.type for a in arguments)})"] = None
        call = f"call {result} @{name}({_listed(arguments)}){_PURE * is_pure}"
        if result != "void":
            return self.compute(call, result)
        self.do(call)
        return IrValue("poison", result)

    def opaque(self, x: IrValue) -> IrValue:
        """The same scalar or x86 vector register, of which LLVM then knows nothing."""
        call = f'call {x.type} asm "", "={"r" if x.lanes == 1 else "x"},0"({x}){_PURE}'
        return self.compute(call, x.element, x.lanes)

    # Vectors

    def splat(self, x: IrValue, lanes: int) -> IrValue:
        if x.lanes >= lanes:
            return x
        if x.is_constant:
            return IrValue(f"splat ({x})", x.element, lanes)
        single = f"insertelement {type_of(x.element, lanes)} poison, {x}, i32 0"
        return self.shuffle(self.compute(single, x.element, lanes), [0] * lanes)

    def shuffle(self, x: IrValue, picks: Sequence[int], after: IrValue | None = None) -> IrValue:
        if len(picks) == 1:
            return self.lane(x, picks[0])
        instruction = f"shufflevector {x}, {after or x}, {integers(picks, 'i32')}"
        return self.compute(instruction, x.element, len(picks))

    def lane(self, x: IrValue, number: int) -> IrValue:
        return x if x.lanes == 1 else self.compute(f"extractelement {x}, i32 {number}", x.element)

    def any_lane(self, truths: IrValue) -> IrValue:
        flags = f"i{truths.lanes}"
        return self.compare("ne", self.compute(f"bitcast {truths} to {flags}", flags), 0)

    def lanewise(self, function: Callable[..., IrValue], *operands: IrValue) -> IrValue:
        """Apply a function of scalars to each lane in turn."""
        lanes = max(x.lanes for x in operands)
        parts = [function(*(self.lane(x, n) for x in operands)) for n in range(lanes)]
        if lanes == 1:
            return parts[0]
        result = IrValue("poison", parts[0].element, lanes)
        for n, part in enumerate(parts):
            result = self.compute(f"insertelement {result}, {part}, i32 {n}", part.element, lanes)
        return result

    def concatenated(self, vectors: Sequence[IrValue]) -> IrValue:
        """Vectors of one width as one. Some are repeated at its end, up to a power of two."""
        while len(vectors) > 1:
            pairs = itertools.zip_longest(vectors[::2], vectors[1::2])
            vectors = [self.shuffle(a, range(2 * a.lanes), b) for a, b in pairs]
        return vectors[0]

    def jointly(
        self, function: Callable[[IrBuilder, IrValue], IrValue], vectors: Sequence[IrValue]
    ) -> list[IrValue]:
        """Apply a pointwise function to vectors as one, if they are of one width."""
        count, lanes = len(vectors), vectors[0].lanes
        if lanes == 1 or any(x.lanes != lanes for x in vectors):
            return [function(self, x) for x in vectors]
        result = function(self, self.concatenated(vectors))
        return [self.shuffle(result, range(n * lanes, (n + 1) * lanes)) for n in range(count)]

    def settle(self, vectors: Sequence[IrValue]) -> None:
        """Have these in registers before any later load is issued.

        AVX2's largest tile takes every register, so a load that LLVM moved up would spill a sum.
        """
        if self.machine.lanes == 8 and "avx2" in self.machine.features:
            constraints = ",".join("x" * len(vectors))
            self.do(f'call void asm sideeffect "", "{constraints}"({_listed(vectors)})')

    # Memory

    def advanced(self, pointer: IrValue, count: IrValue | int, element: str = "float") -> IrValue:
        step = constant(count, "i64") if isinstance(count, int) else count
        if step.name == "0":
            return pointer
        instruction = f"getelementptr {element}, {pointer}, {step}"
        return self.compute(instruction, "ptr", max(pointer.lanes, step.lanes))

    def read(self, pointer: IrValue, element: str, lanes: int = 1) -> IrValue:
        instruction = f"load {type_of(element, lanes)}, {pointer}, align {BYTES.get(element, 1)}"
        return self.compute(instruction, element, lanes)

    def write(self, pointer: IrValue, value: IrValue) -> None:
        self.do(f"store {value}, {pointer}, align {BYTES.get(value.element, 1)}")

    def prefetch(self, pointer: IrValue) -> None:
        """Ask for a line in the second-level cache. Any address is safe."""
        self.do(f"call void @llvm.prefetch({pointer}, i32 0, i32 2, i32 1)")

    def variable(self, initial: IrValue) -> Variable:
        slot = self.fresh("ptr")
        self._slots.append(f"{slot.name} = alloca {initial.type}")
        variable = Variable(self, slot, initial.element, initial.lanes)
        variable.set(initial)
        return variable

    # Control flow. A generator stands for a loop: the body of the `for` over it is the loop's.

    @contextmanager
    def when(self, condition: IrValue, is_rare: bool = False) -> Iterator[None]:
        """LLVM takes deep loops for hot ones, and gives them registers, unless they are rare."""
        inside, after = self._label(), self._label()
        odds = ', !prof !{!"branch_weights", i32 1, i32 100000000}' if is_rare else ""
        self.do(f"br {condition}, label %{inside}, label %{after}{odds}\n{inside}:")
        yield
        self.do(f"br label %{after}\n{after}:")

    def either(self, condition: IrValue) -> Iterator[bool]:
        """Both sides of a branch: the first runs where the condition holds."""
        then, otherwise, after = self._label(), self._label(), self._label()
        self.do(f"br {condition}, label %{then}, label %{otherwise}\n{then}:")
        yield True
        self.do(f"br label %{after}\n{otherwise}:")
        yield False
        self.do(f"br label %{after}\n{after}:")

    def repeat(self, condition: Callable[[], IrValue]) -> Iterator[None]:
        head = self._label()
        self.do(f"br label %{head}\n{head}:")
        with self.when(condition()):
            yield
            self.do(f"br label %{head}\n{self._label()}:")

    def count(self, start: IrValue, stop: IrValue, step: int = 1) -> Iterator[IrValue]:
        counter = self.variable(start)
        for _ in self.repeat(lambda: self.compare("slt", counter.get(), stop)):
            current = counter.get()
            yield current
            counter.set(self.binary("add nsw", current, step))

    def leave(self) -> None:
        self.do(f"ret void\n{self._label()}:")

    def _label(self) -> str:
        return f"b{next(self._numbers)}"


def _listed(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))
