"""Scalar expressions: what one element of a tensor is, in terms of loads from buffers.

LLVM and Triton code are both generated from these. They are interned, so common subexpressions
are shared, and the functions that build them fold what is known at build time.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeAlias

import numpy as np

from tempra.symbolic import dims
from tempra.symbolic.buffer import Buffer
from tempra.symbolic.dims import Atom, Axis, Bounds, Dim, Substitution
from tempra.symbolic.dtypes import (
    BOOL,
    I64,
    Array,
    DType,
    computed_as,
    extremes,
    is_float,
    saturated,
)
from tempra.symbolic.functions import compute, convert, result_type
from tempra.symbolic.interning import Interned, cached_property

Operand: TypeAlias = "Scalar | float"
_serial = itertools.count()


@dataclass(frozen=True, eq=False)
class Scalar(metaclass=Interned):
    dtype: DType

    def __post_init__(self) -> None:
        self.variables  # noqa: B018 - filled in from the leaves up, so that it never recurses deeply

    @property
    def operands(self) -> tuple[Scalar, ...]:
        return ()

    @cached_property
    def variables(self) -> frozenset[Atom]:
        """The symbols, free axes and run-time indices that the value depends on."""
        return frozenset().union(*[operand.variables for operand in self.operands])

    def rebuilt(self, *operands: Scalar) -> Scalar:
        return self

    def to(self, dtype: DType) -> Scalar:
        return cast(self, dtype)

    def __add__(self, other: Operand) -> Scalar:
        return apply("add", self, other)

    def __sub__(self, other: Operand) -> Scalar:
        return apply("sub", self, other)

    def __mul__(self, other: Operand) -> Scalar:
        return apply("mul", self, other)

    def __truediv__(self, other: Operand) -> Scalar:
        return apply("div", self, other)

    def __and__(self, other: Scalar) -> Scalar:
        return apply("and", self, other)

    def __invert__(self) -> Scalar:
        return apply("not", self)


@dataclass(frozen=True, eq=False)
class Const(Scalar):
    bits: bytes  # Interning by value would confuse -0.0 with 0.0, and never match NaN.

    @property
    def array(self) -> Array:
        return np.frombuffer(self.bits, self.dtype).reshape(())

    @property
    def value(self) -> Any:
        return self.array.item()


@dataclass(frozen=True, eq=False)
class Index(Scalar):
    """A dimension or an index, as an int64 value."""

    dim: Dim

    @property
    def operands(self) -> tuple[Scalar, ...]:
        return tuple([atom.scalar for atom in self.indirections]) if self.indirections else ()

    @cached_property
    def indirections(self) -> tuple[Indirect, ...]:
        return tuple(_indirections(self.dim)) if Indirect in map(type, self.variables) else ()

    @cached_property
    def variables(self) -> frozenset[Atom]:
        return dims.variables(self.dim)

    def rebuilt(self, *operands: Scalar) -> Scalar:
        pairs = zip(self.indirections, operands, strict=True)
        return index(dims.substitute(self.dim, {a: indirect(s, a.extent) for a, s in pairs}))


@dataclass(frozen=True, eq=False)
class Load(Scalar):
    """An element of a buffer. Where `mask` is false it is zero, and memory is not touched."""

    buffer: Buffer
    position: Index
    mask: Scalar

    @property
    def offset(self) -> Dim:
        return self.position.dim

    @property
    def operands(self) -> tuple[Scalar, ...]:
        return self.position, self.mask

    def rebuilt(self, *operands: Scalar) -> Scalar:
        position, mask = operands
        assert isinstance(position, Index)
        return load(self.buffer, position.dim, mask)


@dataclass(frozen=True, eq=False)
class Apply(Scalar):
    """One of `functions.FUNCTIONS`, or of `CONVERSIONS`."""

    function: str
    arguments: tuple[Scalar, ...]

    @property
    def operands(self) -> tuple[Scalar, ...]:
        return self.arguments

    def rebuilt(self, *operands: Scalar) -> Scalar:
        if self.function in CONVERSIONS:
            return CONVERSIONS[self.function](operands[0], self.dtype)
        return apply(self.function, *operands)


@dataclass(frozen=True, eq=False)
class Reduction(Scalar):
    """`body` combined over `axis` by "add", "mul", "max" or "min".

    `results` is how many different values the expression was made to take. Fusion uses it to
    notice when a view would have the same value computed again and again.
    """

    function: str
    axis: Axis
    body: Scalar
    results: Dim

    @property
    def operands(self) -> tuple[Scalar, ...]:
        return (self.body,)

    @cached_property
    def variables(self) -> frozenset[Atom]:
        inner = frozenset(v for v in self.body.variables if self.axis not in v.variables)
        return inner | dims.variables(self.axis.extent)

    def rebuilt(self, *operands: Scalar) -> Scalar:
        return Reduction(self.dtype, self.function, self.axis, operands[0], self.results)


@dataclass(frozen=True)
class Fault:
    """What a failed check tells the user. `message` may mention the `{value}` and the `{limit}`."""

    node: str
    message: str
    limit: Dim = 0


@dataclass(frozen=True, eq=False)
class Check(Scalar):
    """`value`. Where `failed` holds, the kernel also reports the fault and this value."""

    fault: Fault
    value: Scalar
    failed: Scalar

    @property
    def operands(self) -> tuple[Scalar, ...]:
        return self.value, self.failed

    def rebuilt(self, *operands: Scalar) -> Scalar:
        return check(self.fault, *operands)


@dataclass(frozen=True, eq=False)
class Argument(Scalar):
    """A placeholder. In a template's epilogue, argument 0 is the sum of products."""

    number: int


@dataclass(frozen=True, eq=False)
class Indirect(Atom):
    """An index that comes from data, and that is already known to be below `extent`."""

    scalar: Scalar
    extent: Dim

    def __str__(self) -> str:
        return self.key

    @cached_property
    def key(self) -> str:
        return f"index{next(_serial):012}"

    @cached_property
    def variables(self) -> frozenset[Atom]:
        return self.scalar.variables | {self}

    @property
    def bounds(self) -> Bounds:
        return 0, max(dims.bounds(self.extent)[1] - 1, 0)

    @property
    def ceiling(self) -> Dim:
        return self.extent - 1

    def substituted(self, values: Substitution) -> Dim:
        if self in values:
            return values[self]
        return indirect(substitute(self.scalar, values), self.extent)


# Building expressions


def const(value: Any, dtype: DType) -> Scalar:
    if dtype == I64:
        return index(int(value))
    return Const(dtype, convert(np.asarray(value), dtype).tobytes())


def index(dim: Dim) -> Index:
    return Index(I64, dim)


TRUE, FALSE = const(True, BOOL), const(False, BOOL)


def known(scalar: Scalar) -> Array | None:
    """The value, if it is a constant."""
    if isinstance(scalar, Index) and isinstance(scalar.dim, int):
        return np.array(scalar.dim, I64)
    return scalar.array if isinstance(scalar, Const) else None


def indirect(scalar: Scalar, extent: Dim) -> Dim:
    return scalar.dim if isinstance(scalar, Index) else Indirect(scalar, extent).dim


def load(buffer: Buffer, offset: Dim, mask: Scalar = TRUE) -> Scalar:
    if mask is FALSE:
        return const(0, buffer.dtype)
    return Load(buffer.dtype, buffer, index(offset), mask)


def check(fault: Fault, value: Scalar, failed: Scalar) -> Scalar:
    return value if failed is FALSE else Check(value.dtype, fault, value, failed)


def cast(x: Scalar, dtype: DType) -> Scalar:
    if x.dtype == dtype:
        return x
    if (value := known(x)) is not None:
        return const(convert(value, dtype), dtype)
    if isinstance(x, Apply) and x.function == "cast":
        inner = x.arguments[0]
        was_widened = is_float(dtype) and is_float(x.dtype) and dtype.itemsize < x.dtype.itemsize
        if inner.dtype == dtype and (was_widened or computed_as(dtype) == x.dtype):
            return inner
    return Apply(dtype, "cast", (x,))


def saturate(x: Scalar, dtype: DType) -> Scalar:
    """A float32 as the nearest finite number of a narrow type."""
    if (value := known(x)) is not None:
        return const(saturated(value, dtype), dtype)
    return Apply(dtype, "saturate", (x,))


def bitcast(x: Scalar, dtype: DType) -> Scalar:
    if (value := known(x)) is not None:
        return const(value.view(dtype), dtype)
    return x if x.dtype == dtype else Apply(dtype, "bitcast", (x,))


CONVERSIONS = {"cast": cast, "saturate": saturate, "bitcast": bitcast}


def apply(function: str, *operands: Operand) -> Scalar:
    typed = operands[1:] if function == "select" else operands
    dtype = next(operand.dtype for operand in typed if isinstance(operand, Scalar))
    arguments = tuple([x if isinstance(x, Scalar) else const(x, dtype) for x in operands])
    result = result_type(function, dtype)
    if not any(map(operator.attrgetter("variables"), arguments)):
        values = [value for x in arguments if (value := known(x)) is not None]
        if len(values) == len(arguments):
            return const(compute(function, *values), result)
    return _simplified(function, arguments) or Apply(result, function, arguments)


def select(condition: Scalar, if_true: Operand, if_false: Operand) -> Scalar:
    return apply("select", condition, if_true, if_false)


def less(a: Dim, b: Dim) -> Scalar:
    return apply("lt", index(a), index(b))


def inside(position: Dim, extent: Dim) -> Scalar:
    return less(-1, position) & less(position, extent)


def identity(function: str, dtype: DType) -> Scalar:
    """The result of reducing nothing."""
    lowest, highest = extremes(dtype)
    return const({"add": 0, "mul": 1, "max": lowest, "min": highest}[function], dtype)


def reduce(function: str, extent: Dim, body: Callable[[Dim], Scalar]) -> Scalar:
    """`body(0)`, `body(1)` and so on, combined by `function`."""
    if extent == 1:
        return body(0)
    draft = Axis(f"draft{next(_serial)}", extent)
    value = body(draft.dim)
    # Named by depth of nesting, so that equal reductions are one object and never capture a name.
    taken = {node.axis.name for node in walk(value) if isinstance(node, Reduction)}
    name = next(f"r{n}" for n in itertools.count() if f"r{n}" not in taken)
    axis = Axis(name, extent)
    results = dims.product(a.extent for a in free_axes(value) if a is not draft)
    return Reduction(value.dtype, function, axis, substitute(value, {draft: axis.dim}), results)


# Walking and rewriting


def free_axes(scalar: Scalar) -> frozenset[Axis]:
    return frozenset(v for v in scalar.variables if isinstance(v, Axis))


def walk(*roots: Scalar) -> Iterator[Scalar]:
    """Each distinct subexpression, operands first."""
    seen: set[Scalar] = set()
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            yield node
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            for operand in reversed(node.operands):
                if operand not in seen:
                    stack.append((operand, False))


def transform(root: Scalar, change: Callable[[Scalar], Scalar]) -> Scalar:
    """Rebuild an expression from the leaves up, passing each node through `change`."""
    done: dict[Scalar, Scalar] = {}
    for node in walk(root):
        operands = tuple(map(done.__getitem__, old := node.operands))
        done[node] = change(node if operands == old else node.rebuilt(*operands))
    return done[root]


def replace(root: Scalar, replacements: Mapping[Scalar, Scalar]) -> Scalar:
    return transform(root, lambda node: replacements.get(node, node))


def substitute(
    root: Scalar, values: Substitution, memo: dict[Scalar, Scalar] | None = None
) -> Scalar:
    """Give variables new values, all at once. Calls with the same values may share a `memo`."""
    done = {} if memo is None else memo

    def visit(node: Scalar) -> Scalar:
        if node.variables.isdisjoint(values):
            return node
        if node not in done:
            if isinstance(node, Index) and not node.indirections:
                done[node] = index(dims.substitute(node.dim, values))
            elif isinstance(node, Index):
                # Indices that come from data may nest deeply, so they share the memo too.
                inner = (atom for atom in node.indirections if atom not in values)
                moved: Substitution = {
                    atom: indirect(visit(atom.scalar), atom.extent) for atom in inner
                }
                done[node] = index(dims.substitute(node.dim, {**values, **moved}))
            elif isinstance(node, Reduction) and node.axis in values:
                outer = {atom: dim for atom, dim in values.items() if atom is not node.axis}
                done[node] = node.rebuilt(substitute(node.body, outer))
            else:
                done[node] = node.rebuilt(*map(visit, node.operands))
        return done[node]

    return visit(root)


def guarded(condition: Scalar, value: Scalar, otherwise: Operand) -> Scalar:
    """A select in which `value` is safe to compute even where it is not chosen."""
    return select(condition, masked(value, condition), otherwise)


def masked(value: Scalar, condition: Scalar) -> Scalar:
    """`value`, but touching no memory and reporting no fault where `condition` is false."""

    def mask(node: Scalar) -> Scalar:
        if isinstance(node, Load):
            return load(node.buffer, node.offset, node.mask & condition)
        if isinstance(node, Check):
            return check(node.fault, node.value, node.failed & condition)
        return node

    return transform(value, mask)


_ON_DIMS: dict[str, Callable[[Dim, Dim], Dim]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
}
_EXACT = 2**62  # below this, sums and products of indices cannot wrap around


def _simplified(function: str, arguments: tuple[Scalar, ...]) -> Scalar | None:
    match function, arguments:
        case "select", (condition, if_true, if_false):
            if if_true is if_false or (condition is TRUE and not _must_fail(if_false)):
                return if_true
            if condition is FALSE and not _must_fail(if_true):
                return if_false
            if if_false is _whole(0, if_true.dtype) and _is_zero_unless(condition, if_true):
                return if_true
        case "and" | "or", (a, b) if a.dtype == BOOL:
            neutral, final = (TRUE, FALSE) if function == "and" else (FALSE, TRUE)
            if final in (a, b):
                return final
            if b in (a, neutral):
                return a
            if a is neutral:
                return b
        case _, (Index(dim=a), Index(dim=b)):
            return _simplified_indices(function, a, b)
        case "mul" | "div", (a, b) if b is _whole(1, b.dtype):
            return a
        case "mul", (a, b) if a is _whole(1, a.dtype):
            return b
    return None


@cache
def _whole(number: int, dtype: DType) -> Scalar:
    """Every product asks for these, and `const` goes through NumPy."""
    return const(number, dtype)


def _must_fail(value: Scalar) -> bool:
    """Whether it holds a check that always fails, which a simplification must not drop."""
    return any(isinstance(node, Check) and node.failed is TRUE for node in walk(value))


def _is_zero_unless(condition: Scalar, value: Scalar) -> bool:
    if isinstance(value, Apply) and value.function == "cast":
        value = value.arguments[0]
    return isinstance(value, Load) and _conjuncts(condition) <= _conjuncts(value.mask)


def _conjuncts(condition: Scalar) -> frozenset[Scalar]:
    if isinstance(condition, Apply) and condition.function == "and":
        return frozenset().union(*map(_conjuncts, condition.arguments))
    return frozenset({condition})


def _simplified_indices(function: str, a: Dim, b: Dim) -> Scalar | None:
    if function in _ON_DIMS:
        result = _ON_DIMS[function](a, b)
        return index(result) if all(abs(c) < _EXACT for _, c in dims.terms(result)) else None
    if function in ("lt", "le"):
        a += function == "lt"
        return TRUE if dims.at_most(a, b) else FALSE if dims.at_most(b + 1, a) else None
    if function == "eq" and isinstance(equal := dims.is_equal(a, b), int):
        return TRUE if equal else FALSE
    if function in ("min", "max"):
        return index(dims.FUNCTIONS[function](a, b))
    return None


def _indirections(dim: Dim) -> Iterator[Indirect]:
    def is_plain(part: Atom | dims.Expr) -> bool:
        return not any(isinstance(variable, Indirect) for variable in part.variables)

    return (part for part in dims.walk(dim, skip=is_plain) if isinstance(part, Indirect))
