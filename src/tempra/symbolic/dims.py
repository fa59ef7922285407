"""Symbolic integers, for the sizes of tensors and for the indices into them.

A `Dim` is an int or a polynomial over atoms: free dimensions, loop variables, and the
quotients, remainders, minima and maxima that did not simplify. Polynomials are kept in one
canonical form and interned, so `==` means "provably equal". Division rounds down, as in Python,
and divisors are positive.

Formulas share their parts, so one that is written out may be exponentially longer than it is in
memory. Nothing here writes one out: proofs have a budget, a long polynomial is sealed into one
atom, and a long atom prints as a name of its own.
"""

from __future__ import annotations

import math
import operator
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeAlias

from tempra.symbolic.interning import Interned, cached_property

Dim: TypeAlias = "int | Expr"
Shape: TypeAlias = "tuple[Dim, ...]"
Bounds: TypeAlias = tuple[float, float]
Monomial: TypeAlias = "tuple[Atom, ...]"
Substitution: TypeAlias = "Mapping[Atom, Dim]"

MOST_PROOF_STEPS = 32  # What is not proved by then is left to a guard, or to a mask in a kernel.
MOST_FACTORS = 64  # In all the terms of a size, before it is sealed.
_MOST_PRODUCT_TERMS = 1024
_LONGEST_TEXT = 160
_ONES = (1, 1, 1, 1)  # One for each point at which sizes are sampled.
_HUGE = 2**128  # Repeated squaring must not make integers of unlimited length.
_SHALLOW = 128  # A formula of at most this weight is safe to recurse into.

# Kernels ask the same questions of the same interned expressions again and again.
_remembered = lru_cache(maxsize=2**15)


class Atom(metaclass=Interned):
    """A factor that polynomial arithmetic does not look into."""

    weight = 1

    @cached_property
    def dim(self) -> Expr:
        return Expr((((self,), 1),))

    @cached_property
    def key(self) -> str:
        """Orders atoms in the same way in every process."""
        return f"{type(self).__name__}:{self}"

    @cached_property
    def variables(self) -> frozenset[Atom]:
        return frozenset({self})

    @property
    def bounds(self) -> Bounds:
        raise NotImplementedError

    @property
    def samples(self) -> tuple[int, ...]:
        raise NotImplementedError

    @property
    def ceiling(self) -> Dim:
        """An upper bound in terms of free dimensions."""
        return self.dim

    def substituted(self, values: Substitution) -> Dim:
        return values.get(self, self.dim)


@dataclass(frozen=True, eq=False)
class Symbol(Atom):
    """A free dimension. Choices that affect only speed assume its `typical` size."""

    name: str
    low: float
    high: float
    typical: int

    def __str__(self) -> str:
        return self.name

    @property
    def bounds(self) -> Bounds:
        return self.low, self.high

    @cached_property
    def samples(self) -> tuple[int, ...]:
        """Sizes from tiny to large. They differ between symbols, and repeat in every process."""
        noise = zlib.crc32(self.name.encode())
        sizes = (1, 2 + noise % 5, 100 + noise % 251, 5000 + noise % 4093)
        return tuple(int(min(max(size, self.low), self.high)) for size in sizes)


@dataclass(frozen=True, eq=False)
class Axis(Atom):
    """A loop variable, which takes each value from 0 up to but excluding `extent`."""

    name: str
    extent: Dim

    def __str__(self) -> str:
        return self.name

    @cached_property
    def key(self) -> str:
        return f"Axis:{self.name}<{self.extent}"

    @cached_property
    def bounds(self) -> Bounds:
        return 0, max(bounds(self.extent)[1] - 1, 0)

    @property
    def ceiling(self) -> Dim:
        return self.extent - 1


@dataclass(frozen=True, eq=False, repr=False)
class Call(Atom):
    """One of "//", "%", "min" and "max", applied to two dimensions."""

    function: str
    left: Dim
    right: Dim

    def __post_init__(self) -> None:
        # These are filled in from the leaves up, so that they never recurse deeply.
        object.__setattr__(self, "weight", min(1 + weight(self.left) + weight(self.right), 2**30))
        self.text, self.variables, self.bounds  # noqa: B018
        if all(isinstance(side, int) or side.is_size for side in (self.left, self.right)):
            self.samples  # noqa: B018

    def __str__(self) -> str:
        return self.text

    __repr__ = __str__

    @cached_property
    def text(self) -> str:
        if self.function in ("min", "max"):
            text = f"{self.function}({self.left}, {self.right})"
        else:
            text = f"({_bracketed(self.left)} {self.function} {_bracketed(self.right)})"
        return text if len(text) <= _LONGEST_TEXT else f"size#{zlib.crc32(text.encode()):08x}"

    @cached_property
    def variables(self) -> frozenset[Atom]:
        return variables(self.left) | variables(self.right)

    @cached_property
    def bounds(self) -> Bounds:
        (low, high), (least, most) = bounds(self.left), bounds(self.right)
        match self.function:
            case "min":
                return min(low, least), min(high, most)
            case "max":
                return max(low, least), max(high, most)
            case "%":
                return 0, max(min(most - 1, high) if low >= 0 else most - 1, 0)
        quotients = [_floor(a, max(b, 1)) for a in (low, high) for b in (least, most)]
        return min(quotients), max(quotients)

    @cached_property
    def samples(self) -> tuple[int, ...]:
        sides = (
            [x] * len(_ONES) if isinstance(x, int) else x.samples for x in (self.left, self.right)
        )
        return tuple(max(-_HUGE, min(x, _HUGE)) for x in map(self.on_integers, *sides))

    def on_integers(self, left: int, right: int) -> int:
        by_zero = right == 0 and self.function in ("//", "%")
        return 0 if by_zero else _ON_INTEGERS[self.function](left, right)

    @cached_property
    def ceiling(self) -> Dim:
        if self.function == "%":
            return self.right - 1
        return FUNCTIONS[self.function](ceiling(self.left), ceiling(self.right))

    def substituted(self, values: Substitution) -> Dim:
        return substitute(self.dim, values)


@dataclass(frozen=True, eq=False)
class Expr(metaclass=Interned):
    """A sum of (monomial, coefficient) terms, highest degree first. It is never a constant."""

    terms: tuple[tuple[Monomial, int], ...]

    def __add__(self, other: Dim) -> Dim:
        return self if other == 0 else _add(self, other)

    def __mul__(self, other: Dim) -> Dim:
        return self if other == 1 else _multiply(self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return floordiv(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return floordiv(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return mod(self, other)

    def __rmod__(self, other: Dim) -> Dim:
        return mod(other, self)

    def __bool__(self) -> bool:
        raise TypeError(f"the truth of {self} is not known until run time")

    def __repr__(self) -> str:
        return self.text

    @cached_property
    def text(self) -> str:
        def term(monomial: Monomial, factor: int) -> str:
            parts = [str(abs(factor))] if abs(factor) != 1 or not monomial else []
            return ("- " if factor < 0 else "+ ") + "*".join(parts + [str(a) for a in monomial])

        return " ".join(term(*item) for item in self.terms).removeprefix("+ ")

    @cached_property
    def atoms(self) -> tuple[Atom, ...]:
        return tuple({atom: None for monomial, _ in self.terms for atom in monomial})

    @cached_property
    def variables(self) -> frozenset[Atom]:
        return frozenset().union(*[atom.variables for atom in self.atoms])

    @cached_property
    def weight(self) -> int:
        return sum(atom.weight for monomial, _ in self.terms for atom in monomial)

    @cached_property
    def is_size(self) -> bool:
        """Whether it depends on symbols alone, and so is the same throughout a kernel."""
        return all(isinstance(variable, Symbol) for variable in self.variables)

    @cached_property
    def samples(self) -> tuple[int, ...]:
        """The values of a size at a few points. See `Symbol.samples`."""
        rows = (
            [
                factor * math.prod(point)
                for point in zip(_ONES, *(a.samples for a in monomial), strict=True)
            ]
            for monomial, factor in self.terms
        )
        return tuple(map(sum, zip(*rows, strict=True)))

    @cached_property
    def bounds(self) -> Bounds:
        low: float = 0
        high: float = 0
        for monomial, factor in self.terms:
            least, most = _bounds_of_product(monomial)
            low += factor * (least if factor > 0 else most)
            high += factor * (most if factor > 0 else least)
        return (
            -math.inf if low < -_HUGE else min(low, _HUGE),
            math.inf if high > _HUGE else max(high, -_HUGE),
        )


# Taking dimensions apart


def terms(dim: Dim) -> tuple[tuple[Monomial, int], ...]:
    return dim.terms if isinstance(dim, Expr) else (((), dim),)


def atoms(dim: Dim) -> tuple[Atom, ...]:
    return dim.atoms if isinstance(dim, Expr) else ()


def variables(dim: Dim) -> frozenset[Atom]:
    """The symbols, axes and run-time indices that `dim` depends on."""
    return dim.variables if isinstance(dim, Expr) else frozenset()


def weight(dim: Dim) -> int:
    """About how many variables and calls it would have if it were written out in full."""
    return dim.weight if isinstance(dim, Expr) else 0


def walk(
    *roots: Atom | Dim, skip: Callable[[Atom | Expr], bool] | None = None
) -> Iterator[Atom | Expr]:
    """Each distinct polynomial and atom after its operands, without recursion."""
    seen: set[Atom | Expr] = set()
    stack: list[tuple[Atom | Dim, bool]] = [(root, False) for root in reversed(roots)]
    while stack:
        part, is_expanded = stack.pop()
        if isinstance(part, int):
            continue
        if is_expanded:
            yield part
        elif part not in seen and not (skip and skip(part)):
            seen.add(part)
            stack.append((part, True))
            if isinstance(part, Expr):
                stack += [(atom, False) for atom in reversed(part.atoms)]
            elif isinstance(part, Call):
                stack += [(part.right, False), (part.left, False)]


def as_atom(dim: Dim) -> Atom | None:
    found = atoms(dim)
    return found[0] if found and found[0].dim is dim else None


def stride(dim: Dim, axis: Atom) -> Dim | None:
    """The `s` for which dim == s * axis + rest, where neither depends on the axis, if any."""
    if any(atom is not axis and axis in atom.variables for atom in atoms(dim)):
        return None
    step = _coefficient(dim, axis)
    return None if axis in variables(step) else step


def multiple(dim: Dim) -> int:
    """The largest number known to divide `dim`, or 0 if `dim` is 0."""
    return math.gcd(*(factor for _, factor in terms(dim)))


# Giving variables values


def substitute(dim: Dim, values: Substitution) -> Dim:
    if isinstance(dim, int) or dim.variables.isdisjoint(values):
        return dim
    return _substituted(dim, *[(x, values[x]) for x in dim.variables if x in values])


@_remembered
def _substituted(dim: Expr, *pairs: tuple[Atom, Dim]) -> Dim:
    values = dict(pairs)
    done: dict[Atom | Dim, Dim] = {}

    def visit(part: Atom | Dim) -> Dim:
        if isinstance(part, int) or part.variables.isdisjoint(values):
            return part.dim if isinstance(part, Atom) else part
        if part not in done:
            if isinstance(part, Expr):
                done[part] = total(product([n, *map(visit, atoms)]) for atoms, n in part.terms)
            elif isinstance(part, Call):
                done[part] = FUNCTIONS[part.function](visit(part.left), visit(part.right))
            else:
                done[part] = part.substituted(values)
        return done[part]

    if dim.weight > _SHALLOW:
        for part in walk(dim, skip=lambda part: part.variables.isdisjoint(values)):
            visit(part)
    return visit(dim)


def evaluate(
    dim: Dim, size_of: Callable[[Symbol], int], known: dict[Atom | Expr, int] | None = None
) -> int:
    """The value of a dimension of symbols alone. Division by zero gives 0: the tensor is empty.

    `known` keeps the values of atoms and polynomials, for other dimensions at the same sizes.
    """
    if isinstance(dim, int):
        return dim
    known = {} if known is None else known
    if (result := known.get(dim)) is not None:
        return result
    if dim.weight > _SHALLOW:
        for part in walk(dim, skip=known.__contains__):
            if isinstance(part, Atom):
                known[part] = _value_of(part, size_of, known)
    result = 0
    for monomial, factor in dim.terms:
        for atom in monomial:
            if (value := known.get(atom)) is None:
                value = known[atom] = _value_of(atom, size_of, known)
            factor *= value
        result += factor
    known[dim] = result
    return result


def _value_of(atom: Atom, size_of: Callable[[Symbol], int], known: dict[Atom | Expr, int]) -> int:
    if isinstance(atom, Symbol):
        return size_of(atom)
    assert isinstance(atom, Call), atom
    return atom.on_integers(*(evaluate(side, size_of, known) for side in (atom.left, atom.right)))


def typical(dim: Dim) -> int:
    """The value at the profile's optimum."""
    return evaluate(dim, operator.attrgetter("typical"))


# Proofs


def bounds(dim: Dim) -> Bounds:
    return dim.bounds if isinstance(dim, Expr) else (dim, dim)


@_remembered
def _bounds_of_product(monomial: Monomial) -> Bounds:
    span: Bounds = (1, 1)
    for atom in monomial:
        corners = [a * b if a and b else 0 for a in span for b in atom.bounds]
        span = min(corners), max(corners)
    return span


@_remembered
def ceiling(dim: Dim) -> Dim:
    """An upper bound of `dim`, with loop variables at their ends wherever that is safe."""
    if isinstance(dim, int) or dim.is_size:
        return dim

    def highest(monomial: Monomial, factor: int) -> Dim:
        if any(atom.bounds[0] < 0 for atom in monomial):
            return _sum([(monomial, factor)])
        if factor > 0:
            return product([factor, *(atom.ceiling for atom in monomial)])
        return product([factor, *(0 if isinstance(a, Axis) else a.dim for a in monomial)])

    return total(highest(*term) for term in dim.terms)


@_remembered
def at_most(a: Dim, b: Dim) -> bool:
    """Whether a <= b is provable within the budget."""
    return _is_never_positive(a - b, iter(range(MOST_PROOF_STEPS)))


def _is_never_positive(dim: Dim, steps: Iterator[int]) -> bool:
    """Each step puts the two sides of the outermost minimum or maximum in its place."""
    if bounds(dim)[1] <= 0 or bounds(highest := ceiling(dim))[1] <= 0:
        return True
    cases = [
        (atom, factor)
        for monomial, factor in terms(highest)
        if len(monomial) == 1 and isinstance(atom := monomial[0], Call)
        if atom.function in ("min", "max")
    ]
    if not cases or _has_counterexample(highest) or next(steps, None) is None:
        return False
    atom, factor = max(cases, key=lambda case: case[0].weight)
    rest = highest - factor * atom.dim
    sides = (_is_never_positive(rest + factor * side, steps) for side in (atom.left, atom.right))
    # A minimum that is added, or a maximum that is taken away, is bounded by either of its sides.
    return any(sides) if (factor > 0) == (atom.function == "min") else all(sides)


def _has_counterexample(dim: Dim) -> bool:
    """Most claims are false, and a few values show that sooner than a failed proof does."""
    return isinstance(dim, Expr) and dim.is_size and max(dim.samples) > 0


def within(index: Dim, extent: Dim) -> bool:
    """Whether 0 <= index < extent is provable."""
    return at_most(0, index) and at_most(index + 1, extent)


# Arithmetic


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        are_sums = isinstance(result, Expr) and isinstance(dim, Expr)
        if are_sums and len(terms(result)) * len(terms(dim)) > _MOST_PRODUCT_TERMS:
            result, dim = _as_atoms(result), _as_atoms(dim)
        result = result * dim
    return result


def total(dims: Iterable[Dim]) -> Dim:
    """The sum, in which the pieces of an index that was split are joined again."""
    result = _sum([term for dim in dims for term in terms(dim)])
    while (joined := _rejoined(result)) is not None:
        result = joined
    return result


def ceildiv(a: Dim, b: Dim) -> Dim:
    return (a + b - 1) // b


def minimum(a: Dim, b: Dim) -> Dim:
    return a if at_most(a, b) else b if at_most(b, a) else _commuting("min", a, b)


def maximum(a: Dim, b: Dim) -> Dim:
    return b if at_most(a, b) else a if at_most(b, a) else _commuting("max", a, b)


def sealed(dim: Dim) -> Dim:
    """Wrap a size in one atom, so that products of it are not multiplied out."""
    return dim if len(terms(dim)) == 1 else Call("max", dim, 0).dim


def short_size(size: Dim) -> Dim:
    """A size that has grown long without simplifying becomes one atom, times its known multiple."""
    if not _is_long(size):
        return size
    return Call("max", size // multiple(size), 0).dim * multiple(size)


def short_integer(dim: Dim) -> Dim:
    """As `short_size`, for a number that may be negative."""
    return _as_atoms(dim) if _is_long(dim) else dim


def _is_long(dim: Dim) -> bool:
    return isinstance(dim, Expr) and sum(len(monomial) for monomial, _ in dim.terms) > MOST_FACTORS


def _as_atoms(dim: Dim) -> Dim:
    if isinstance(dim, int) or not dim.is_size:
        return dim
    positive = Call("max", dim, 0).dim
    return positive if at_most(0, dim) else positive - Call("max", -dim, 0).dim


@_remembered
def floordiv(x: Dim, divisor: Dim) -> Dim:
    quotient, rest = _divide(x, divisor)
    if rest == 0 or within(rest, divisor):
        return quotient
    if within(rest + divisor, divisor):
        return quotient - 1
    if len(terms(divisor)) > 1:
        quotient, rest = 0, x
    if digits := _split_digits(rest, divisor):
        high, _, _, radix = digits
        return quotient + high // radix
    offset = _constant_term(rest)
    match as_atom(rest - offset):
        case Call("//", numerator, inner):
            return quotient + (numerator + offset * inner) // (inner * divisor)
        case Call("%", numerator, modulus) if offset == 0:
            count, left_over = _divide(modulus, divisor)
            if left_over == 0:
                return quotient + numerator // divisor % count
    return quotient + Call("//", rest, divisor).dim


@_remembered
def mod(x: Dim, divisor: Dim) -> Dim:
    _, rest = _divide(x, divisor)
    if rest == 0 or within(rest, divisor):
        return rest
    if len(terms(divisor)) > 1:
        rest = x
    if digits := _split_digits(rest, divisor):
        high, low, base, radix = digits
        return high % radix * base + low
    match as_atom(rest):
        case Call("%", numerator, modulus) if _divide(modulus, divisor)[1] == 0:
            return numerator % divisor
    return Call("%", rest, divisor).dim


# Conditions are dimensions too: 1 where they hold, and 0 where they do not.


def is_at_most(a: Dim, b: Dim) -> Dim:
    return 1 if at_most(a, b) else 0 if at_most(b + 1, a) else minimum(maximum(b - a + 1, 0), 1)


def is_equal(a: Dim, b: Dim) -> Dim:
    return is_at_most(a, b) * is_at_most(b, a)


def choose(condition: Dim, if_true: Dim, if_false: Dim) -> Dim:
    return condition * if_true + (1 - condition) * if_false


FUNCTIONS: dict[str, Callable[[Dim, Dim], Dim]] = {
    "//": floordiv,
    "%": mod,
    "min": minimum,
    "max": maximum,
}
_ON_INTEGERS: dict[str, Callable[[int, int], int]] = {
    "//": operator.floordiv,
    "%": operator.mod,
    "min": min,
    "max": max,
}


def _ordered(factors: Monomial) -> Monomial:
    return tuple(sorted(factors, key=operator.attrgetter("key")))


def _sum(items: Iterable[tuple[Monomial, int]]) -> Dim:
    factors: dict[Monomial, int] = {}
    for monomial, factor in items:
        factors[monomial] = factors.get(monomial, 0) + factor
    monomials = sorted(factors, key=_place_of) if len(factors) > 1 else factors
    kept = [(monomial, factor) for monomial in monomials if (factor := factors[monomial])]
    return Expr(tuple(kept)) if kept and kept[0][0] else factors.get((), 0)


@_remembered
def _place_of(monomial: Monomial) -> tuple[int, list[str]]:
    return -len(monomial), [atom.key for atom in monomial]


@_remembered
def _add(a: Expr, b: Dim) -> Dim:
    if isinstance(b, int):  # Only the last term changes, so nothing needs sorting.
        rest = a.terms if a.terms[-1][0] else a.terms[:-1]
        constant = _constant_term(a) + b
        return Expr((*rest, ((), constant)) if constant else rest)
    return _sum((*a.terms, *terms(b)))


@_remembered
def _multiply(a: Expr, b: Dim) -> Dim:
    if isinstance(b, int):
        return b and Expr(tuple([(monomial, factor * b) for monomial, factor in a.terms]))
    return _sum([(_ordered(m + n), c * d) for m, c in a.terms for n, d in b.terms])


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    left = list(monomial)
    for atom in factors:
        if atom not in left:
            return None
        left.remove(atom)
    return tuple(left)


def _coefficient(dim: Dim, atom: Atom) -> Dim:
    reduced = ((_without(monomial, (atom,)), factor) for monomial, factor in terms(dim))
    return _sum((monomial, factor) for monomial, factor in reduced if monomial is not None)


def _constant_term(dim: Dim) -> int:
    monomial, factor = terms(dim)[-1]
    return 0 if monomial else factor


@_remembered
def _divide(x: Dim, divisor: Dim) -> tuple[Dim, Dim]:
    """Long division: a quotient and a rest for which x == quotient * divisor + rest."""
    if divisor == 0:
        return 0, 0
    leading, scale = terms(divisor)[0]
    quotient: Dim = 0
    while True:
        part = _sum(
            (reduced, factor // scale)
            for monomial, factor in terms(x)
            if (factor % scale == 0 or not monomial)
            and (reduced := _without(monomial, leading)) is not None
        )
        if part == 0:
            return quotient, x
        quotient, x = quotient + part, x - part * divisor


def _split_digits(x: Dim, divisor: Dim) -> tuple[Dim, Dim, Dim, Dim] | None:
    """(high, low, base, radix): x == high * base + low, divisor == radix * base, low < base."""
    (sizes, _), *others = terms(divisor)
    sizes, scale = () if others else sizes, multiple(divisor)
    bases = (
        _sum([(tuple(a for a in dict.fromkeys(monomial) if a in sizes), math.gcd(factor, scale))])
        for monomial, factor in terms(x)
    )
    for base in dict.fromkeys(bases):
        if base not in (1, divisor):
            high, low = _divide(x, base)
            if within(low, base):
                return high, low, base, _divide(divisor, base)[0]
    return None


@_remembered
def _rejoined(dim: Dim) -> Dim | None:
    """Shorten a sum by x // d * d + x % d == x, or by x // d % n * d + x % d == x % (n * d)."""
    calls = [atom for atom in atoms(dim) if isinstance(atom, Call)]
    for low in (call for call in calls if call.function == "%"):
        x, base, factor = low.left, low.right, _coefficient(dim, low)
        above = x // base
        pairs = [(above, x)]
        pairs += [
            (c.dim, x % (c.right * base)) for c in calls if (c.function, c.left) == ("%", above)
        ]
        for high, whole in pairs:
            joined = dim + factor * (whole - high * base - low.dim)
            is_shorter = sum(isinstance(atom, Call) for atom in atoms(joined)) < len(calls)
            if is_shorter and not _cancels(joined, high, factor):
                return joined
    return None


def _cancels(joined: Dim, high: Dim, factor: Dim) -> bool:
    """Whether what is left of `high` may be taken away from the joined term.

    A transposed index, x % r * c + x // r, would become x * c - x // r * (r * c - 1). Those terms
    are far larger than their sum, and the next division parts them, so a kernel would overflow.
    """
    quotients = (x for x in atoms(high) if isinstance(x, Call) and not x.dim.is_size)
    return not all(at_most(0, factor * _coefficient(joined, x)) for x in quotients)


def _commuting(function: str, a: Dim, b: Dim) -> Dim:
    return Call(function, *sorted((a, b), key=lambda dim: (isinstance(dim, int), str(dim)))).dim


def _floor(a: float, b: float) -> float:
    if math.isinf(a):
        return a
    return (0 if a >= 0 else -1) if math.isinf(b) else a // b


def _bracketed(dim: Dim) -> str:
    return str(dim) if isinstance(dim, int) or as_atom(dim) else f"({dim})"
