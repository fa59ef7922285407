"""Write a kernel's Triton source. Templates bind axes to blocks of indices; formulas follow.

Every name in the source is made here, so nothing that a user wrote ever reaches it.
"""

from __future__ import annotations

import itertools
import math
from collections import ChainMap
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

from tempra.backends.cuda.targets import Architecture
from tempra.backends.cuda.triton import elements, overflow, spelling
from tempra.backends.cuda.triton.reach import reach_of
from tempra.lowering.formulas.encodings import bits_type, spelled_out
from tempra.lowering.formulas.lazy import unflatten
from tempra.lowering.kernel_graph import DeviceLengths
from tempra.lowering.kernels import OverflowCheck, Store
from tempra.program.records import STATUS, TensorMap
from tempra.symbolic import dims, scalar
from tempra.symbolic.buffer import Buffer
from tempra.symbolic.dims import Atom, Axis, Call, Dim, Shape, Symbol
from tempra.symbolic.dtypes import BOOL, F32, DType, is_added, is_float
from tempra.symbolic.scalar import Apply, Check, Const, Fault, Index, Indirect, Load, Scalar

Parameter: TypeAlias = "Buffer | TensorMap | Dim"
NARROW_LIMIT = 2**31 - 2**16  # of 32-bit indices, with room for a ragged tile
_SAFE_AFTER_ROUGH = {"add", "sub", "mul", "min", "max", "neg", "select"}
_SAFE_AFTER_ROUGH |= {*spelling.ROUGH, *scalar.CONVERSIONS}
# Parameters are keyed by their values. Multiplied by this 1, a value gets a key of its own.
_OWN_KEY = Call("max", 1, 1).dim


class Writer:
    def __init__(
        self,
        gpu: Architecture,
        fixed: Mapping[Symbol, int],
        faults: list[Fault],
        wide: bool,
        warps: int,
        is_gluon: bool,
    ) -> None:
        """`fixed` are the sizes that the kernel is specialized for; `wide` indexes in 64 bits."""
        self.gpu, self.faults, self.wide, self.warps = gpu, faults, wide, warps
        self.is_gluon = is_gluon
        self.fixed: dict[Atom, Dim] = dict(fixed.items())
        self.parameters: dict[Parameter, tuple[str, str]] = {}  # each with its name and type
        self.magnitudes: dict[Dim, None] = {}  # what must stay below NARROW_LIMIT
        self.conditions: list[Dim] = []  # under which this kernel may be used
        self.backwards = ""  # the parameter that says whether work is taken from the end
        self.after_wait = ""  # a statement that follows each wait for the previous kernel
        self.part = ""  # in a launch of several loops, the block's number within its own
        self.streamed: Collection[Buffer] = ()  # read once, and so first to leave the caches
        self._lines: list[str] = []
        self._functions: list[tuple[str, Sequence[str], list[str]]] = []
        self._lengths: dict[Atom, str] = {}
        self._narrow_calls: set[Call] = set()
        self._step: Axis | None = None
        self._depth = 1
        self._names = itertools.count()
        self._known: ChainMap[Any, str] = ChainMap()
        self._live: dict[Axis, str | None] = {}  # in the order that they were bound
        self._specialized: dict[Scalar, Scalar] = {}
        self._rough, self._is_exact = False, True

    def source(self) -> str:
        names = [name for name, _ in self.parameters.values()]
        body = [*self._descriptor_prefetches(), *self._lines]
        functions = [
            (name, [*self.everywhere, *own], lines) for name, own, lines in self._functions
        ]
        return "\n".join(
            "\n".join([f"def {name}({', '.join(parameters)}):", *lines, ""])
            for name, parameters, lines in [*functions, ("kernel", names, body)]
        )

    def _descriptor_prefetches(self) -> Iterator[str]:
        """In PTX, each descriptor is followed by its tensor's shape and strides."""
        number = 0
        for parameter in self.parameters:
            if isinstance(parameter, TensorMap):
                yield f'    intrinsics.prefetch_descriptor("{number}")'
                number += 2 * len(parameter.shape)
            number += 1

    @property
    def everywhere(self) -> list[str]:
        """The names that each `function` takes first. Call one only once all are written."""
        return [*(name for name, _ in self.parameters.values()), *self._lengths.values()]

    # Statements

    def line(self, text: str) -> None:
        self._lines += ["    " * self._depth + line.strip() for line in text.strip().splitlines()]

    def name(self) -> str:
        return f"v{next(self._names)}"

    def let(self, code: str) -> str:
        self.line(f"{(name := self.name())} = {code}")
        return name

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(header + ":")
        self._depth, self._known = self._depth + 1, self._known.new_child()
        yield
        self._depth, self._known = self._depth - 1, self._known.parents

    @contextmanager
    def function(self, name: str, parameters: Sequence[str]) -> Iterator[None]:
        outer = self._lines, self._known
        self._lines, self._known = [], ChainMap()
        yield
        self._functions.append((name, parameters, self._lines))
        self._lines, self._known = outer

    def wait_for_previous_kernel(self) -> None:
        if self.gpu.is_hopper_or_later:
            self.line("intrinsics.wait_for_previous_kernel()")
            self.line(self.after_wait)

    def launch_dependents(self) -> None:
        if self.gpu.is_hopper_or_later:
            self.line("intrinsics.launch_dependents()")

    def parameter(self, parameter: Parameter, kind: str) -> str:
        return self.parameters.setdefault(parameter, (f"p{len(self.parameters)}", kind))[0]

    def argument(self, size: Dim) -> str:
        """A size as an int64 parameter of its own, so that its value never changes the source."""
        key = size * _OWN_KEY + Call("min", len(self.parameters), 0).dim
        return self.parameter(key, "i64")

    def pointer(self, buffer: Buffer) -> str:
        self.magnitudes[self.size(buffer.size)] = None
        return self.parameter(buffer, "*" + elements.names(buffer.dtype, self.gpu)[1])

    def load_lengths(self, lengths: DeviceLengths, used: Collection[Atom]) -> None:
        """Take these symbols from memory. They may be loaded before the previous kernel ends."""
        for number, symbol in enumerate(lengths.symbols):
            if symbol in used and symbol not in self.fixed:
                code = f"tl.load({self.pointer(lengths.buffer)} + {number})"
                self._lengths[symbol] = self.let(code if self.wide else f"{code}.to(tl.int32)")

    # Axes

    @property
    def program_id(self) -> str:
        return "tl.program_id(0).to(tl.int64)" if self.wide else "tl.program_id(0)"

    @property
    def program(self) -> str:
        """The piece of work that this block does."""
        return self.part or self.in_turn(self.program_id, "tl.num_programs(0)")

    def in_turn(self, number: str, count: str) -> str:
        """Which of `count` pieces of work comes at that turn."""
        if not self.backwards:
            return number
        return f"({number} + {self.backwards} * ({count} - 1 - {number} - {number}))"

    def size(self, dim: Dim) -> Dim:
        return dims.substitute(dim, self.fixed)

    def bind(self, name: str, extent: Dim, code: str | None = None) -> Dim:
        """An axis whose indices are all in range. With no code, the variable exists already."""
        if code is not None:
            self.line(f"{name} = {code}")
        axis = Axis(name, extent)
        self._live.pop(axis, None)
        self._live[axis] = None
        self._known[axis] = f"tl.cast({name}, tl.int64)" if self.wide else name
        self.magnitudes[self.size(extent)] = None
        return axis.dim

    def bind_step(self, extent: Dim, code: str | None = None) -> Dim:
        """The axis `step`, of a loop in which loads move along their tensors."""
        self._step = Axis("step", extent)
        return self.bind("step", extent, code)

    def tile(
        self,
        name: str,
        extent: Dim,
        start: str,
        length: int,
        side: str = "",
        *,
        ragged: bool | None = None,
        steps: str = "",
    ) -> Dim:
        """An axis over `length` indices from `start`, which is a multiple of `length`.

        `side` is "rows" or "columns" in a two-dimensional block. Indices past the end are masked
        if the tile is `ragged`, which by default it is unless `length` divides the extent.
        `steps` is the code for the numbers below `length`, where they need a layout of their own.
        """
        steps = steps or f"tl.arange(0, {length})"
        spread = {"": "", "rows": "[:, None]", "columns": "[None, :]"}[side]
        axis = self.bind(name, extent, f"{start} + {steps}{spread}")
        if ragged is None:
            ragged = extent == 0 or dims.multiple(self.size(extent)) % length != 0
        if ragged:
            self._live[Axis(name, extent)] = self.let(f"{name} < {self.dim(extent)}")
        return axis

    def split(self, flat: Dim, shape: Shape) -> list[Dim]:
        """One axis for each digit of a flat one, masked as that is."""
        digits, masks = [], self.live(flat)
        for number, (extent, digit) in enumerate(zip(shape, unflatten(flat, shape), strict=True)):
            digits.append(0 if digit == 0 else self.bind(f"d{number}", extent, self.dim(digit)))
            self._live[Axis(f"d{number}", extent)] = masks[0] if masks else None
        return digits

    def live(self, *indices: Dim) -> list[str]:
        """The masks of the ragged axes that some indices depend on."""
        used = frozenset().union(*map(dims.variables, indices))
        return list({mask: None for axis, mask in self._live.items() if mask and axis in used})

    # Formulas

    def placeholder(self, dtype: DType) -> Scalar:
        """A new stand-in for a value that the template will `define`."""
        return scalar.Argument(dtype, -1 - next(self._names))

    def define(self, value: Scalar, code: str) -> None:
        """Say where a value is that the template has computed itself."""
        self._known[self.specialized(value)] = code

    def specialized(self, value: Scalar) -> Scalar:
        return scalar.substitute(value, self.fixed, self._specialized)

    def value(self, value: Scalar) -> str:
        return self._scalar(self.specialized(value))

    def approximately(self, value: Scalar) -> str:
        """With divisions and square roots that may miss by two units in the last place."""
        self._is_exact = False
        code = self.value(value)
        self._is_exact = True
        return code

    def result(
        self,
        store: Store,
        position: Sequence[Dim],
        value: Scalar,
        shape: tuple[int, ...],
        *,
        may_be_rough: bool = True,
    ) -> str:
        """What a tile of that shape stores, with the store's check for overflow.

        Activations are rough if the result is narrow and nothing sensitive follows them.
        """
        parts = (
            part for part in scalar.walk(value) if isinstance(part, Apply) and is_float(part.dtype)
        )
        is_tame = all(part.function in _SAFE_AFTER_ROUGH for part in parts)
        is_rounded = value.dtype.itemsize <= 2 and is_float(value.dtype)
        is_quantized = isinstance(value, Apply) and value.function == "saturate"
        is_narrow = is_rounded or (is_quantized and value.dtype.itemsize == 1)
        self._rough = may_be_rough and is_narrow and is_tame
        # Beyond the tensor's edge loads give zero, of which only a division makes a large number.
        code = self.rounded(value, store.overflow, shape, [] if is_tame else self.live(*position))
        self._rough = False
        return code

    def rounded(
        self,
        value: Scalar,
        check: OverflowCheck | None,
        shape: tuple[int, ...],
        masks: Sequence[str] = (),
    ) -> str:
        """A value that ends in a cast to float16, which reports any overflow inside the masks."""
        if check is None or not isinstance(value, Apply) or value.function != "cast":
            return self.value(value)
        code = self.value(value.arguments[0].to(F32))
        if masks:
            code = f"tl.where({' & '.join(masks)}, {code}, 0)"
        pack = min(max(math.prod(shape) // (32 * self.warps), 1), overflow.MOST_PACKED)
        assembly = overflow.checked_rounding(pack, not check.allows_minus_infinity, self.gpu)
        number = self._number_of(check.fault)
        return self.let(
            f"intrinsics.to_half(tl.broadcast_to({code}, {shape}), {self.pointer(STATUS)}, "
            f"{number}, {assembly[0]!r}, {assembly[1]!r}, {pack})"
        )

    def preload(self, value: Scalar, *, weights_only: bool) -> None:
        """Issue a formula's loads now, to hide their latency behind what comes next."""
        for part in scalar.walk(self.specialized(value)):
            is_ready = isinstance(part, Load) and scalar.free_axes(part) <= self._live.keys()
            if is_ready and all(
                isinstance(x, (Index, Const, Apply))
                or (isinstance(x, Load) and (x.buffer.is_constant or not weights_only))
                for x in scalar.walk(part)
            ):
                self._scalar(part)

    def store(
        self, result: Store, position: Sequence[Dim], code: str, where: Scalar = scalar.TRUE
    ) -> None:
        """Store a value that has been computed for a position of the result."""
        offset, _ = result.at(position)
        masks = self.live(*position)
        if (where := self.specialized(where)) is not scalar.TRUE:
            masks.append(self._scalar(where))
        address = f"{self.pointer(result.buffer)} + {self.dim(offset)}"
        # Where the offset ignores an axis of size 1, it must still have the block's shape.
        for index in position:
            if not dims.variables(index) <= dims.variables(offset):
                address += f" + {self.dim(index)} * 0"
        self.line(f"tl.store({address}, {code}{self._mask(masks)})")

    def dim(self, dim: Dim, *, wide: bool = False) -> str:
        """Terms are added in the order that their axes were bound, so that loops can hoist them."""
        dim = self.size(dim)
        if isinstance(dim, int):
            return str(dim)
        if (dim, wide) not in self._known:
            places = {axis: place for place, axis in enumerate(self._live)}

            def lateness(term: tuple[dims.Monomial, int]) -> int:
                return max((places.get(v, -1) for a in term[0] for v in a.variables), default=-1)  # type: ignore[call-overload]

            products = [
                " * ".join(
                    [self._atom(atom, wide) for atom in monomial]
                    + [str(factor)] * (factor != 1 or not monomial)
                )
                for monomial, factor in sorted(dim.terms, key=lateness)
            ]
            code = " + ".join(products)
            self._known[dim, wide] = code if code.isidentifier() else self.let(code)
        return self._known[dim, wide]

    def _atom(self, atom: Atom, wide: bool) -> str:
        if _is_from_raw_data(atom):  # the host works it out, as it may lie anywhere in int64
            if wide and not self.wide:
                return self.parameter(atom.dim * _OWN_KEY, "i64")
            self.magnitudes[dims.maximum(atom.dim, -atom.dim)] = None
            return self.parameter(atom.dim, "i64" if self.wide else "i32")
        if isinstance(atom, Call):
            if (atom, wide) not in self._known:
                self._known[atom, wide] = self.let(self._call(atom, wide))
            return self._known[atom, wide]
        if isinstance(atom, Symbol):
            self.magnitudes[atom.dim] = None
            code = self._lengths.get(atom) or self.parameter(
                atom.dim, "i64" if self.wide else "i32"
            )
        elif isinstance(atom, Indirect):
            code = self._scalar(atom.scalar) + ("" if self.wide else ".to(tl.int32)")
        else:
            code = self._known[atom]
        return f"tl.cast({code}, tl.int64)" if wide and not self.wide else code

    def _call(self, call: Call, wide: bool) -> str:
        if not wide and not self.wide and self._outgrows_offsets(call):
            return f"{self._atom(call, wide=True)}.to(tl.int32)"
        a, b = self.dim(call.left, wide=wide), self.dim(call.right, wide=wide)
        if call.function in ("min", "max"):
            return f"tl.{call.function}imum({a}, {b})"
        if dims.at_most(0, call.left):
            return f"{a} {call.function} {b}"
        rest = f"({a} % {b} + {b}) % {b}"  # Triton rounds towards zero, and dimensions round down.
        return rest if call.function == "%" else f"({a} - {rest}) // {b}"

    def _outgrows_offsets(self, atom: Atom) -> bool:
        """Whether an operand may overflow though all offsets fit, as in 441 * n // 160."""
        if not isinstance(atom, Call) or atom in self._narrow_calls or _is_from_raw_data(atom):
            return False
        if any(map(self._may_overflow, (atom.left, atom.right))):
            return True
        self._narrow_calls.add(atom)
        return False

    def _may_overflow(self, operand: Dim) -> bool:
        if (atom := dims.as_atom(operand)) and not self._outgrows_offsets(atom):
            return False  # It has no arithmetic of its own.
        reach = self.size(reach_of(operand))
        if dims.bounds(reach)[1] < NARROW_LIMIT:
            return False
        if dims.typical(reach) > 4 * max(map(dims.typical, self.magnitudes), default=0):
            return True
        self.magnitudes[reach] = None  # Its guard refuses only huge sizes.
        return False

    def _scalar(self, value: Scalar) -> str:
        if value not in self._known:
            self._known[value] = self.let(self._code(value))
        return self._known[value]

    def _code(self, value: Scalar) -> str:
        match value:
            case Const(dtype=dtype) if is_added(dtype):
                bits = self._scalar(scalar.bitcast(value, bits_type(dtype)))
                return f"{bits}.to({elements.names(dtype, self.gpu)[0]}, bitcast=True)"
            case Const() if _is_particular(value):
                bits = self.parameter(int.from_bytes(value.bits, "little", signed=True), "i32")
                return f"{bits}.to(tl.float32, bitcast=True)"
            case Const():
                return spelling.constant(value)
            case Index(dim=int(number)):
                return f"tl.full((), {number}, tl.int64)"
            case Index():
                return self.dim(value.dim, wide=True)
            case Load():
                return self._load(value)
            case Check():
                return self._check(value)
            case Apply(function=function, arguments=(x,)) if text := elements.instruction(
                function, x.dtype, value.dtype, self.gpu
            ):
                return text.format(self._scalar(x))
            case Apply() if plainer := spelled_out(value):
                return self._scalar(plainer)
            case Apply(function="cast", arguments=(x,)):
                if value.dtype == BOOL:
                    return f"{self._scalar(x)} != 0"
                return f"{self._scalar(x)}.to({spelling.type_name(value.dtype)})"
            case Apply(function="lt" | "le" | "eq", arguments=(Index() as a, Index() as b)) if (
                self._fit(a.dim, b.dim)
            ):
                return spelling.function(value.function, a.dtype).format(
                    self.dim(a.dim), self.dim(b.dim)
                )
            case Apply():
                exact = spelling.function(value.function, value.arguments[-1].dtype, self._is_exact)
                text = spelling.ROUGH.get(value.function, exact) if self._rough else exact
                return text.format(*map(self._scalar, value.arguments))
        raise AssertionError(f"the template should have defined {value}")

    def _fit(self, *indices: Dim) -> bool:
        """Whether indices can be compared in 32 bits, if need be under a guard."""
        terms = [term for index in indices for term in dims.terms(index)]
        if any(
            abs(factor) > 2**16 or any(a.bounds[0] < 0 for a in monomial)
            for monomial, factor in terms
        ):
            return False
        reach = dims.total(
            dims.product([abs(c), *(a.ceiling for a in monomial)]) for monomial, c in terms
        )
        if (
            all(isinstance(v, Symbol) for v in dims.variables(reach))
            and dims.typical(self.size(reach)) < 2**24
        ):
            self.magnitudes[self.size(reach)] = None
            return True
        return False

    def _load(self, load: Load) -> str:
        address = " + ".join([self.pointer(load.buffer), *map(self.dim, self._apart(load.offset))])
        masks = self.live(load.offset)
        if load.mask is not scalar.TRUE:
            masks.append(mask := self._scalar(load.mask))
            if (
                isinstance(self.size(load.offset), int)
                or not load.mask.variables <= load.position.variables
            ):
                address += f" + {mask}.to(tl.int32) * 0"  # Triton does not broadcast a lone pointer
        zero = ", 0.0" if is_float(load.dtype) else ", 0"
        policy = ', eviction_policy="evict_first"' * (load.buffer in self.streamed)
        code = f"tl.load({address}{self._mask(masks)}{zero if masks else ''}{policy})"
        return f"{code} != 0" if load.dtype == BOOL else code

    def _apart(self, offset: Dim) -> list[Dim]:
        """The terms without the step, and the others. A loop then widens the first only once."""
        moving = dims.total(
            dims.product([factor, *(atom.dim for atom in monomial)])
            for monomial, factor in dims.terms(offset)
            if any(self._step in atom.variables for atom in monomial)
        )
        return [offset - moving, moving] if moving != 0 else [offset]

    def _check(self, check: Check) -> str:
        number, status = self._number_of(check.fault), self.pointer(STATUS)
        value = self._scalar(check.value)
        masks = [mask for axis, mask in self._live.items() if mask and axis in check.variables]
        failed = self.let(" & ".join([self._scalar(check.failed), *masks]))
        here = self.let(f"{status} + {failed}.to(tl.int32) * 0")
        self.line(
            f"tl.store({here} + {number}, {value}, {failed})\ntl.store({here}, {number}, {failed})"
        )
        return value

    def _number_of(self, fault: Fault) -> str:
        """As a parameter, the fault's number lets layers share code."""
        if fault not in self.faults:
            self.faults.append(fault)
        return self.parameter((self.faults.index(fault) + 1) * _OWN_KEY, "i32")

    @staticmethod
    def _mask(masks: Sequence[str]) -> str:
        return ", " + " & ".join(masks) if masks else ""


def _is_particular(number: Const) -> bool:
    """Whether it may be a layer's own, as a scale is. As an argument, it lets layers share code."""
    return number.dtype == F32 and math.isfinite(number.value) and number.bits[:2] != bytes(2)


def _is_from_raw_data(atom: Atom) -> bool:
    """Whether it is a formula of symbols alone, of which some were read with no bounds."""
    return all(isinstance(v, Symbol) for v in atom.variables) and any(
        v.bounds[0] < 0 for v in atom.variables
    )
