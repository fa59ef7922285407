"""Scalar expressions as vector code. An expression is a vector where it depends on a `Lane`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from tempra.backends.cpu.llvm import access, functions
from tempra.backends.cpu.llvm.access import LaneAddresses
from tempra.backends.cpu.llvm.approximations import APPROXIMATIONS
from tempra.backends.cpu.llvm.casts import cast, element_of, saturated_byte, stored_element_of
from tempra.backends.cpu.llvm.indices import Indexer, Lane, is_bound, lane_among
from tempra.backends.cpu.llvm.ir import IrValue, Variable, constant
from tempra.backends.cpu.machines import Machine
from tempra.lowering.formulas.encodings import rounded_to_odd, spelled_out
from tempra.program.records import STATUS
from tempra.symbolic import dims, scalar
from tempra.symbolic.buffer import Buffer, Role
from tempra.symbolic.dims import Atom, Dim
from tempra.symbolic.dtypes import BOOL, F16, F32, F64, I8, U8, DType
from tempra.symbolic.scalar import (
    Apply,
    Check,
    Const,
    Fault,
    Index,
    Indirect,
    Load,
    Reduction,
    Scalar,
    apply,
)

Write = tuple[Buffer, Dim, Scalar]  # A value, after the buffer and the offset that it goes to.

WORKSPACE = IrValue("%workspace", "ptr")
_LINE = 16  # A cache line holds this many floats.
MOST_UNROLLED = 9  # A 3 by 3 window is unrolled, so that its offsets become constants.
_MOST_MASKED_TAPS = 27  # So is a larger one over planes, whose rows of taps then share their masks.
_CHAINS = 4  # A reduction keeps this many vectors apart, so as not to wait on each addition.
_ROWS_AHEAD = 16  # So many short rows take about as long to add as one takes to arrive.
_RUN = 1024  # A partial sum takes this many terms, which bounds the growth of rounding errors.


@dataclass(frozen=True, eq=False)
class Computed(Scalar):
    """A register, as part of an expression."""

    value: IrValue
    lane: Lane | None

    @cached_property
    def variables(self) -> frozenset[Atom]:
        return frozenset({self.lane} if self.lane else ())


def computed(value: IrValue, position: Dim = 0, dtype: DType = F32) -> Scalar:
    """`value`, whose lanes are those of `position`."""
    return Computed(dtype, value, lane_among(dims.variables(position)))


class Emitter(Indexer):
    """Equal expressions are computed once in a block, so no block may read what it later writes."""

    def __init__(self, machine: Machine, faults: list[Fault]) -> None:
        super().__init__(machine)
        self.faults = faults  # The whole program shares this list.
        self.fuses = False  # If set, a product and a sum may be rounded just once.
        self.scratch_size: Dim = _LINE  # In floats. `Routine.remember` uses the first line.
        self.subroutines: dict[str, str] = {}  # The definitions of some of the declarations.
        self._scratch: dict[Buffer, Dim] = {}

    def value(self, expression: Scalar) -> IrValue:
        if expression not in self.known:
            self.known[expression] = self._evaluate(expression)
        return self.known[expression]

    def atom(self, atom: Atom) -> IrValue:
        return self.value(atom.scalar) if isinstance(atom, Indirect) else super().atom(atom)

    def hoist(self, expression: Scalar) -> None:
        """Compute the reductions that the loops still to come would repeat. LLVM moves the rest."""
        for part in scalar.walk(expression):
            if isinstance(part, Reduction) and all(map(is_bound, scalar.free_axes(part))):
                self.value(part)

    # Memory

    def scratch(self, size: Dim, dtype: DType = F32) -> Buffer:
        """Elements of the thread's own, which last until the step is over."""
        buffer = Buffer(Role.STATE, f"scratch{len(self._scratch)}", dtype, size)
        self._scratch[buffer] = 4 * self.scratch_size // dtype.itemsize
        self.scratch_size += dims.ceildiv(size * dtype.itemsize, 4 * _LINE) * _LINE
        return buffer

    def address(self, buffer: Buffer, offset: Dim) -> IrValue:
        base = WORKSPACE if buffer in self._scratch else self.parameter(buffer)
        offset += self._scratch.get(buffer, 0)
        fixed = sum(factor for monomial, factor in dims.terms(offset) if not monomial)
        element = stored_element_of(buffer.dtype)
        return self.advanced(
            self.advanced(base, self.index(offset - fixed), element), fixed, element
        )

    def store(self, buffer: Buffer, offset: Dim, expression: Scalar) -> None:
        lane = lane_among(dims.variables(offset) | expression.variables)
        value = self.value(expression)
        if buffer.dtype == BOOL:
            value = self.convert("zext", value, "i8")
        access.store(self, self._place(buffer, offset, lane), value, self.live_mask(lane))

    def store_together(self, writes: Sequence[Write]) -> None:
        """Store values of one formula, with each costly function applied to them all at once.

        A polynomial is one long chain, and the processor cannot look far enough ahead to overlap
        several that follow each other. LLVM interleaves the parts of a wide vector.
        """
        for twins in zip(*(scalar.walk(value) for *_, value in writes), strict=False):
            calls = [x for x in twins if isinstance(x, Apply) and x.dtype == F32]
            names = {call.function for call in calls}
            are_alike = len(set(calls)) == len(writes) > 1 and len(names) == 1
            if are_alike and (approximation := APPROXIMATIONS.get(names.pop())):
                operands = [self.value(call.arguments[0]) for call in calls]
                self.known.update(zip(calls, self.jointly(approximation, operands), strict=True))
        for write in writes:
            self.store(*write)

    def _load(self, load: Load) -> IrValue:
        mask = None if load.mask is scalar.TRUE else self.value(load.mask)
        lane = lane_among((load if mask and mask.lanes > 1 else load.position).variables)
        place = self._place(load.buffer, load.offset, lane)
        if mask and mask.lanes > 1 and place.stride == 1 and load.buffer not in self._scratch:
            access.prefetch_ahead(self, place)
        value = access.load(self, place, self._both(mask, self.live_mask(lane)))
        return self.compare("ne", value, 0) if load.dtype == BOOL else value

    def _place(self, buffer: Buffer, offset: Dim, lane: Lane | None) -> LaneAddresses:
        element = stored_element_of(buffer.dtype)
        if lane is None:
            return LaneAddresses(self.address(buffer, offset), element, 1)
        varying = dims.total(
            dims.product([factor, *(atom.dim for atom in monomial)])
            for monomial, factor in dims.terms(offset)
            if any(lane in atom.variables for atom in monomial)
        )
        offsets = None if varying is lane.dim else self.splat(self.index(varying), lane.extent)
        start = self.address(buffer, offset - varying)
        return LaneAddresses(start, element, lane.extent, offsets, dims.stride(varying, lane))

    def _both(self, a: IrValue | None, b: IrValue | None) -> IrValue | None:
        return self.binary("and", a, b) if a and b else a or b

    # Expressions

    def _evaluate(self, expression: Scalar) -> IrValue:
        match expression:
            case Computed(value=value):
                return value
            case Const(dtype=dtype, array=array):
                number = array if dtype in (BOOL, F32, F64) else array.view(f"i{dtype.itemsize}")
                return constant(number.item(), element_of(dtype))
            case Index(dim=dim):
                return self.index(dim)
            case Load():
                return self._load(expression)
            case Check():
                return self._check(expression)
            case Reduction():
                return self._reduce(expression)
            case Apply(function="lt", arguments=(Index(dim=a), Index(dim=b))):
                return self.is_less(a, b)
            case Apply(function="saturate", arguments=(x,), dtype=dtype) if dtype in (I8, U8):
                return saturated_byte(self, self.value(x), dtype)
            case Apply(function="cast", arguments=(x,)) if (x.dtype, expression.dtype) == (
                F64,
                F16,
            ):
                return self.value(rounded_to_odd(x).to(F16))
            case Apply() if plainer := spelled_out(expression, self.machine.converts_halves):
                return self.value(plainer)
            case Apply(function="bitcast", arguments=(x,)):
                return self.convert("bitcast", self.value(x), element_of(expression.dtype))
            case Apply(function="cast", arguments=(x,)):
                return cast(self, self.value(x), x.dtype, expression.dtype)
            case Apply(function=name, arguments=(*_, x)) if x.dtype == F16 and name != "select":
                wide = apply(name, *(argument.to(F32) for argument in expression.arguments))
                return self.value(wide.to(expression.dtype))
        assert isinstance(expression, Apply), expression
        operands = [self.value(argument) for argument in expression.arguments]
        dtype = expression.arguments[-1].dtype
        return functions.apply(self, expression.function, dtype, operands, fuses=self.fuses)

    def _check(self, check: Check) -> IrValue:
        """The first failure of a run writes the status. The kernel goes on with a safe value."""
        if check.fault not in self.faults:
            self.faults.append(check.fault)
        code = self.parameter(self.faults.index(check.fault) + 1)
        value, failed = self.value(check.value), self.value(check.failed)
        if live := self.live_mask(lane_among(check.variables)):
            failed = self.binary("and", failed, live)
        lanes = max(value.lanes, failed.lanes, 2)
        flags = self.compute(f"bitcast {self.splat(failed, lanes)} to i{lanes}", f"i{lanes}")
        with self.when(self.compare("ne", flags, 0)):
            status = self.parameter(STATUS)
            swap = self.compute(f"cmpxchg {status}, i64 0, {code} monotonic monotonic", "{i64, i1}")
            with self.when(self.compute(f"extractvalue {swap}, 1", "i1")):
                first = self.compute(f"call {flags.type} @llvm.cttz({flags}, i1 0)", flags.element)
                values = self.splat(cast(self, value, check.dtype, STATUS.dtype), lanes)
                culprit = self.compute(f"extractelement {values}, {first}", "i64")
                self.write(self.address(STATUS, 1), culprit)
        return value

    # Reductions

    def _reduce(self, reduction: Reduction) -> IrValue:
        function, dtype, extent = reduction.function, reduction.dtype, reduction.axis.extent

        def element(at: Dim) -> Scalar:
            return scalar.substitute(reduction.body, {reduction.axis: at})

        self.hoist(reduction.body)
        lane = lane_among(reduction.variables)
        total = _Total(self, function, dtype, lane.extent if lane else 1)
        most = _MOST_MASKED_TAPS if lane and _masks_lanes(reduction, lane) else MOST_UNROLLED
        if isinstance(extent, int) and extent <= most:
            for at in range(extent):
                total.include(self.value(element(at)))
        elif lane:

            def term(at: Dim) -> IrValue:
                self._prefetch_rows(reduction, lane, at + _ROWS_AHEAD)
                return self.value(element(at))

            total.include_each(extent, term)
        else:
            return self.fold(function, dtype, extent, element)
        return total.variable.get()

    def _prefetch_rows(self, reduction: Reduction, lane: Lane, row: Dim) -> None:
        """A sum down columns reads short pieces of rows, which the processor does not foresee."""
        for load in (part for part in scalar.walk(reduction.body) if isinstance(part, Load)):
            step = dims.stride(load.offset, reduction.axis)
            is_far = isinstance(step, int) and step > 2 * lane.extent
            if is_far and dims.stride(load.offset, lane) == 1 and not load.position.operands:
                offset = dims.substitute(load.offset, {reduction.axis: row, lane: 0})
                if all(map(is_bound, scalar.free_axes(scalar.index(offset)))):
                    for line in range(0, lane.extent * load.dtype.itemsize, 4 * _LINE):
                        self.prefetch(self.advanced(self.address(load.buffer, offset), line, "i8"))

    def fold(
        self, function: str, dtype: DType, extent: Dim, element: Callable[[Dim], Scalar]
    ) -> IrValue:
        """Combine `element` at each position along an axis into one scalar, by vectors."""
        lanes = self.machine.lanes
        width = _CHAINS * lanes
        total = _Total(self, function, dtype, lanes)
        if extent // width != 0:
            wide = _Total(self, function, dtype, width)
            wide.include_each(
                extent // width, lambda n: self.value(element(n * width + self.lanes(width=width)))
            )
            total.include(wide.narrowed(lanes))
        for at in self.vectors(extent % width):
            value = self.value(element(extent // width * width + at))
            live = self.live_mask(lane_among(dims.variables(at)))
            total.include(self.select(live, value, total.nothing) if live else value)
        return total.narrowed(1)

    def across_lanes(self, function: str, dtype: DType, vector: IrValue) -> IrValue:
        total = _Total(self, function, dtype, vector.lanes)
        total.variable.set(vector)
        return total.narrowed(1)


def _masks_lanes(reduction: Reduction, lane: Lane) -> bool:
    """Whether it is like a pool, whose terms are one load that may fall in the padding."""
    loads = [part for part in scalar.walk(reduction.body) if isinstance(part, Load)]
    return len(loads) == 1 and {lane, reduction.axis} <= loads[0].mask.variables


class _Total:
    """The running result of a reduction, in each lane."""

    def __init__(self, emitter: Emitter, function: str, dtype: DType, lanes: int) -> None:
        self.emitter, self.function, self.dtype = emitter, function, dtype
        self.nothing = emitter.value(scalar.identity(function, dtype))
        self.variable: Variable = emitter.variable(emitter.splat(self.nothing, lanes))

    def include(self, value: IrValue) -> None:
        self.variable.set(self._combined([self.variable.get(), value]))

    def include_each(self, count: Dim, value: Callable[[Dim], IrValue]) -> None:
        f = self.emitter
        if (self.function, self.dtype) != ("add", F32) or dims.at_most(count, _RUN):
            for at in f.loop(count):
                self.include(value(at))
            return
        for start in f.loop(count, step=_RUN):
            run = _Total(f, self.function, self.dtype, self.variable.lanes)
            for at in f.loop(dims.minimum(start + _RUN, count), start):
                run.include(value(at))
            self.include(run.variable.get())

    def narrowed(self, lanes: int) -> IrValue:
        value = self.variable.get()
        while value.lanes > lanes:
            half = value.lanes // 2
            halves = (range(half), range(half, value.lanes))
            value = self._combined([self.emitter.shuffle(value, picks) for picks in halves])
        return value

    def _combined(self, values: list[IrValue]) -> IrValue:
        return functions.apply(self.emitter, self.function, self.dtype, values)
