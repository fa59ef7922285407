"""A generated function, in which dimensions become checked arithmetic."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from string import Formatter
from typing import Generic, TypeVar

from tempra.export.codegen.syntax import INT64_MAX, array, integer, string
from tempra.symbolic import dims
from tempra.symbolic.dims import Atom, Call, Dim, Expr, Shape, Symbol
from tempra.symbolic.types import Guard

T = TypeVar("T")

_CALLS = {"//": "divide", "%": "modulo", "min": "min", "max": "max"}


class Numbering(Generic[T], dict[T, int]):
    """Gives each new key the next number."""

    def __missing__(self, key: T) -> int:
        self[key] = len(self)
        return self[key]


class CFunction:
    """A C function that takes the context, and returns whether it succeeded."""

    def __init__(self, name: str, symbols: Numbering[str], *parameters: str) -> None:
        self.name, self.symbols = name, symbols
        listed = ", ".join(["TempraContext *context", *parameters])
        self._lines = [f"static bool {name}({listed}) {{"]
        self._scopes: list[dict[Atom | Expr, str]] = [{}]  # the variables that hold dimensions
        self._numbers = itertools.count()

    def __str__(self) -> str:
        return "\n".join([*self._lines, "    return true;", "}"])

    def line(self, code: str) -> None:
        self._lines.append("    " * len(self._scopes) + code)

    def call(self, function: str, *arguments: object) -> None:
        """Call a function of the runtime's that can fail."""
        self.line(f"TRY({applied(function, *arguments)});")

    @contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.line(f"{head} {{")
        self._scopes.append({})
        yield
        self._scopes.pop()
        self.line("}")

    def fresh(self, stem: str) -> str:
        return f"{stem}{next(self._numbers)}"

    def variable(self, code: str) -> str:
        self.line(f"const TempraSize {(name := self.fresh('size'))} = {code};")
        return name

    def forget_sizes(self) -> None:
        """Symbols may have new values from here on."""
        for scope in self._scopes:
            scope.clear()

    def size(self, dim: Dim) -> str:
        """The code for a dimension in 128 bits."""
        if isinstance(dim, int):
            return integer(dim)
        for part in dims.walk(dim, skip=lambda part: bool(self._known(part))):
            self._scopes[-1][part] = self._computed(part)
        return self._known(dim)

    def word(self, dim: Dim) -> str:
        """The code for a dimension that must fit 64 bits."""
        if isinstance(dim, int) and abs(dim) <= INT64_MAX:
            return str(dim)
        return applied("narrow", self.size(dim))

    def words(self, shape: Iterable[Dim]) -> str:
        return array("int64_t", map(self.word, shape))

    def _known(self, part: Atom | Expr) -> str:
        return next((scope[part] for scope in self._scopes if part in scope), "")

    def _computed(self, part: Atom | Expr) -> str:
        """The variable for a part whose operands have theirs."""
        if isinstance(part, Symbol):
            return self.variable(applied("symbol", self.symbols[part.name]))
        if isinstance(part, Call):
            operands = self.size(part.left), self.size(part.right)
            return self.variable(applied(_CALLS[part.function], *operands))
        assert isinstance(part, Expr), part
        if atom := dims.as_atom(part):
            return self._known(atom)
        return self.variable(_folded("add", itertools.starmap(self._term, part.terms)))

    def _term(self, monomial: Sequence[Atom], factor: int) -> str:
        scale = [] if factor == 1 and monomial else [integer(factor)]
        return _folded("multiply", [*scale, *map(self._known, monomial)])

    def message(self, node: str, text: str, values: Mapping[str, str | Shape]) -> tuple[str, str]:
        """The text and the numbers for `tempra_report`, from a message with fields in braces.

        A field's value is the code for a number, or a shape. Unnamed fields are "0", "1" and so on.
        """
        pieces, numbers, unnamed = [f"{node}: ".replace("%", "%%")], [], map(str, itertools.count())
        for literal, field, _, _ in Formatter().parse(text):
            pieces.append(literal.replace("%", "%%"))
            if field is None:
                continue
            if isinstance(value := values[field or next(unnamed)], str):
                pieces.append("%d")
                numbers.append(value)
            else:
                pieces.append(f"[{', '.join(['%d'] * len(value))}]")
                numbers += map(self.size, value)
        return string("".join(pieces)), array("TempraSize", numbers)

    def check(self, guards: Iterable[Guard]) -> None:
        for guard in guards:
            with self.block(f"if (!{self.size(guard.holds)})"):
                shapes = {str(number): shape for number, shape in enumerate(guard.shapes)}
                message = self.message(guard.node, guard.message, shapes)
                self.line(f"return {applied('report_guard', *message)};")


def applied(function: str, *arguments: object) -> str:
    """The code that calls one of the runtime's functions with the context."""
    return f"tempra_{function}({', '.join(['context', *map(str, arguments)])})"


def _folded(function: str, operands: Iterable[str]) -> str:
    return functools.reduce(functools.partial(applied, function), operands)
