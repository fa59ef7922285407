"""Index arithmetic and loops, in terms of the graph's own symbolic dimensions.

A loop counter is an `Axis` named after its register, and the lanes of a vector are one more axis.
Kernels therefore compute positions with ordinary operators, and the algebra of `symbolic.dims` says
whether an access is uniform, contiguous or scattered.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tempra.backends.cpu.llvm.ir import IrBuilder, IrValue, constant, integers
from tempra.backends.cpu.machines import Machine
from tempra.symbolic import dims
from tempra.symbolic.buffer import Buffer
from tempra.symbolic.dims import Atom, Axis, Call, Dim, Symbol

_UNBOUNDED = 2**48
_BITS_OF_2_52 = 0x433 << 52


@dataclass(frozen=True, eq=False)
class Lane(Axis):
    """The lanes of a vector. Only the first `live` count, and there is always at least one."""

    extent: int
    live: Dim


def lane_among(variables: Iterable[Atom]) -> Lane | None:
    return next((variable for variable in variables if isinstance(variable, Lane)), None)


def is_bound(axis: Axis) -> bool:
    """Whether an axis has a value at this point in the code."""
    return isinstance(axis, Lane) or axis.name.startswith("%")


class Indexer(IrBuilder):
    def __init__(self, machine: Machine) -> None:
        super().__init__(machine)
        self.parameters: dict[Buffer | Dim, IrValue] = {}
        self.known: ChainMap[Any, IrValue] = ChainMap()  # The enclosing blocks computed these.

    def parameter(self, argument: Buffer | Dim) -> IrValue:
        """Something that the runtime passes in: an address, or a size that it works out."""
        if argument not in self.parameters:
            self.parameters[argument] = self.fresh("ptr" if isinstance(argument, Buffer) else "i64")
        return self.parameters[argument]

    def index(self, dim: Dim) -> IrValue:
        if isinstance(dim, int):
            return constant(dim, "i64")
        if dim not in self.known:
            atom = dims.as_atom(dim)
            self.known[dim] = self._polynomial(dim) if atom is None else self.atom(atom)
        return self.known[dim]

    def atom(self, atom: Atom) -> IrValue:
        if all(isinstance(variable, Symbol) for variable in atom.variables):
            return self.parameter(atom.dim)
        if isinstance(atom, Lane):
            return integers(range(atom.extent), "i64")
        if isinstance(atom, Call):
            return self._call(atom)
        assert isinstance(atom, Axis), atom
        assert is_bound(atom), atom
        return IrValue(atom.name, "i64")

    def named(self, value: IrValue, below: Dim = _UNBOUNDED) -> Dim:
        """A register that is not negative, as a dimension."""
        return Axis(value.name, below).dim

    def let(self, dim: Dim) -> Dim:
        """The value of a dimension that is not negative, kept whole in the formulas that use it.

        LLVM would otherwise carry its formula into each loop.
        """
        return dim if isinstance(dim, int) else self.named(self.opaque(self.index(dim)))

    def is_less(self, a: Dim, b: Dim) -> IrValue:
        lane = lane_among(dims.variables(excess := a - b))
        if lane is None:
            return self.compare("slt", self.index(a), self.index(b))
        if lane not in dims.variables(coarse := excess // lane.extent):  # All lanes agree.
            return self.is_less(coarse, 0)
        step = dims.stride(excess, lane)
        if not isinstance(step, int) or abs(step) > 2**20:
            return self.compare("slt", self.index(a), self.index(b))
        # Lanes of 32 bits match those of the floats that the result will select.
        room = self.index(step * lane.dim - excess)
        room = self.intrinsic("smax", self.intrinsic("smin", room, 2**30), -(2**30))
        steps = integers([step * n for n in range(lane.extent)], "i32")
        return self.compare("slt", steps, self.convert("trunc", room, "i32"))

    # Control flow

    @contextmanager
    def scope(self) -> Iterator[None]:
        self.known = self.known.new_child()
        yield
        self.known = self.known.parents

    @contextmanager
    def when(self, condition: IrValue, is_rare: bool = False) -> Iterator[None]:
        with super().when(condition, is_rare), self.scope():
            yield

    def either(self, condition: IrValue) -> Iterator[bool]:
        for side in super().either(condition):
            with self.scope():
                yield side

    def if_less(self, a: Dim, b: Dim) -> Iterator[None]:
        """Code that runs if a < b. Where that cannot be, none is emitted."""
        if not dims.at_most(b, a):
            with self.when(self.is_less(a, b)):
                yield

    def loop(self, stop: Dim, start: Dim = 0, step: int = 1) -> Iterator[Dim]:
        if not isinstance(start, int) or not isinstance(stop, int) or start + step < stop:
            for counter in self.count(self.index(start), self.index(stop), step):
                yield self.named(counter, stop)
        elif start < stop:
            with self.scope():
                yield start

    def nest(self, shape: Iterable[Dim]) -> Iterator[tuple[Dim, ...]]:
        match list(shape):
            case [outermost, *others]:
                for index in self.loop(outermost):
                    yield from ((index, *rest) for rest in self.nest(others))
            case _:
                yield ()

    def pieces(
        self, extent: Dim, size: int, start: Dim = 0, stop: Dim | None = None
    ) -> Iterator[tuple[Dim, Dim]]:
        """Cut an axis into pieces, and give the number and length of those from `start` to `stop`.

        The caller's code is emitted twice: for the whole pieces, and for a shorter last one.
        """
        whole, rest = extent // size, extent % size
        if rest == 0:
            yield from ((n, size) for n in self.loop(whole if stop is None else stop, start))
            return
        if whole != 0:
            end = whole if stop is None else dims.minimum(stop, whole)
            yield from ((n, size) for n in self.loop(end, start))
        for _ in self.if_less(0, rest) if stop is None else self.if_less(whole, stop):
            yield self.let(whole), rest

    def vectors(
        self, extent: Dim, start: Dim = 0, stop: Dim | None = None, width: int | None = None
    ) -> Iterator[Dim]:
        """The positions along an axis, a vector at a time. `start` and `stop` count vectors."""
        width = width or self.machine.lanes
        for number, live in self.pieces(extent, width, start, stop):
            yield number * width + self.lanes(live, width)

    def lanes(self, live: Dim | None = None, width: int | None = None) -> Dim:
        width = width or self.machine.lanes
        return Lane("lane", width, width if live is None else live).dim

    def live_mask(self, lane: Lane | None) -> IrValue | None:
        if lane is None or lane.live == lane.extent:
            return None
        return self.is_less(lane.dim, lane.live)

    def _polynomial(self, dim: Dim) -> IrValue:
        terms = []
        for monomial, factor in dims.terms(dim):
            factors = [self.index(atom.dim) for atom in monomial]
            scale = [] if factor == 1 and factors else [constant(factor, "i64")]
            terms.append(self._combined("mul", [*factors, *scale]))
        return self._combined("add", terms)

    def _combined(self, operation: str, values: list[IrValue]) -> IrValue:
        result, *others = sorted(values, key=lambda value: value.lanes)  # Scalars are cheaper.
        for value in others:
            result = self.binary(operation, result, value)
        return result

    def _call(self, call: Call) -> IrValue:
        left, right = self.index(call.left), self.index(call.right)
        if call.function in ("min", "max"):
            return self.intrinsic(f"s{call.function}", left, right)
        if dims.bounds(call.right)[0] < 1:  # The tensor is empty then, but division must not trap.
            right = self.intrinsic("smax", right, 1)
        low, high = dims.bounds(call.left)
        if low >= 0:
            narrow = max(high, dims.bounds(call.right)[1]) < 2**31
            return self._unsigned(call.function, left, right, "i32" if narrow else "i64")
        # For negative x, x // d == ~(~x // d).
        sign = self.binary("ashr", left, 63)
        quotient = self._unsigned("//", self.binary("xor", left, sign), right, "i64")
        quotient = self.binary("xor", quotient, sign)
        if call.function == "//":
            return quotient
        return self.binary("sub", left, self.binary("mul", quotient, right))

    def _unsigned(self, function: str, left: IrValue, right: IrValue, element: str) -> IrValue:
        if left.lanes > 1 and not right.is_constant:
            quotient = self._quotients(left, right)
            if function == "//":
                return quotient
            return self.binary("sub", left, self.binary("mul", quotient, right))
        a, b = (self.convert("trunc", x, element) for x in (left, right))
        return self.convert(
            "zext", self.binary("udiv" if function == "//" else "urem", a, b), "i64"
        )

    def _quotients(self, left: IrValue, right: IrValue) -> IrValue:
        """No processor divides vectors of integers. Below 2**52, doubles give the same quotients.

        Such an integer is the fraction of the double that is 2**52 larger.
        """

        def as_double(x: IrValue) -> IrValue:
            raised = self.convert("bitcast", self.binary("or", x, _BITS_OF_2_52), "double")
            return self.binary("fsub", raised, 2.0**52)

        whole = self.intrinsic("floor", self.binary("fdiv", as_double(left), as_double(right)))
        bits = self.convert("bitcast", self.binary("fadd", whole, 2.0**52), "i64")
        quotients = self.variable(self.binary("xor", bits, _BITS_OF_2_52))
        are_huge = self.compare("uge", self.binary("or", left, right), 2**52)
        with self.when(self.any_lane(are_huge), is_rare=True):
            quotients.set(self.binary("udiv", left, right))
        return quotients.get()
