"""Compile many dimensions into one Python function, which computes each common part once."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

from tempra.symbolic.dims import Atom, Call, Dim, Expr, Symbol, typical

Operand: TypeAlias = int | str  # a constant, or the name of a variable in the generated function

_LONGEST_CHAIN = 64  # Python's compiler recurses once for each `+`, so longer sums call `sum`.
_CALLS = {  # As in `dims.evaluate`, division by zero gives 0.
    "//": "{0} // {1} if {1} else 0",
    "%": "{0} % {1} if {1} else 0",
    "min": "{0} if {0} < {1} else {1}",
    "max": "{0} if {0} > {1} else {1}",
}


class FormulaCompiler:
    """Writes straight-line code. It holds only numbers: a symbol's name is looked up by index."""

    def __init__(self) -> None:
        self._names: list[str] = []
        self._variables: dict[str, str] = {}  # by the expression that each holds
        self._known: dict[Atom | Expr, Operand] = {}

    def value(self, dim: Dim) -> Operand:
        if not isinstance(dim, Expr):
            return int(dim)
        waiting: list[Atom | Expr] = [dim]  # Formulas can be too deep for recursion.
        while waiting:
            if waiting[-1] in self._known:
                waiting.pop()
            elif unknown := [x for x in _parts(waiting[-1]) if x not in self._known]:
                waiting += unknown
            else:
                self._known[waiting[-1]] = self._operand(waiting[-1])
        return self._known[dim]

    def let(self, expression: str) -> str:
        """The variable that holds an expression of operands."""
        if expression.isidentifier():
            return expression
        return self._variables.setdefault(expression, f"v{len(self._variables)}")

    def apply(self, template: str, *operands: Operand) -> Operand:
        """A variable for the template's result, or the result itself if it is constant."""
        if all(isinstance(operand, int) for operand in operands):
            return int(_function_of(template, len(operands))(*operands))
        return self.let(template.format(*operands))

    def largest(self, operands: Iterable[Operand]) -> Operand:
        """Of operands that are not negative. With none, it is 0."""
        distinct = set(operands)
        constant = max((x for x in distinct if isinstance(x, int)), default=0)
        rivals: list[Operand] = [*sorted(x for x in distinct if isinstance(x, str))]
        if constant or not rivals:
            rivals.append(constant)
        if len(rivals) > 2:
            return self.let(f"max{tuple_of(rivals)}")
        return self.apply(_CALLS["max"], *rivals) if rivals[1:] else rivals[0]

    def function(self, result: str) -> Callable[[Mapping[str, int]], Any]:
        """One that takes the symbols' values by name, and gives that expression."""
        body = "".join(f"    {name} = {text}\n" for text, name in self._variables.items())
        scope: dict[str, Any] = {"names": self._names}
        exec(f"def sizes(symbols):\n{body}    return {result}", scope)
        return scope.pop("sizes")

    def _operand(self, item: Atom | Expr) -> Operand:
        """Its parts have theirs already."""
        if isinstance(item, Symbol):
            self._names.append(item.name)
            return self.let(f"symbols[names[{len(self._names) - 1}]]")
        if isinstance(item, Call):
            return self.apply(_CALLS[item.function], self.value(item.left), self.value(item.right))
        assert isinstance(item, Expr), item
        if not item.variables:
            return typical(item)  # It has that value at any sizes.
        terms = [
            "*".join([*(f"{self._known[x]}" for x in atoms), *[f"{factor:d}"] * (factor != 1)])
            or "1"
            for atoms, factor in item.terms
        ]
        return self.let(
            f"sum({tuple_of(terms)})" if len(terms) > _LONGEST_CHAIN else "+".join(terms)
        )


def _parts(item: Atom | Expr) -> Iterable[Atom | Expr]:
    if isinstance(item, Call):
        return (side for side in (item.left, item.right) if isinstance(side, Expr))
    return item.atoms if isinstance(item, Expr) else ()


def tuple_of(operands: Iterable[Operand]) -> str:
    return "(" + "".join(f"{operand}," for operand in operands) + ")"


@functools.cache
def _function_of(template: str, count: int) -> Callable[..., int]:
    parameters = [f"x{number}" for number in range(count)]
    return eval(f"lambda {','.join(parameters)}: {template.format(*parameters)}")
