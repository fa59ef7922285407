"""Einsum, as matrix products, and Det."""

from __future__ import annotations

import re
from dataclasses import dataclass

from tempra.errors import ModelError, ShapeError
from tempra.graph.value import Value
from tempra.importer.registry import importer
from tempra.importer.standard.math.reductions import arg_extreme
from tempra.importer.standard.tensor.indexing import positions
from tempra.symbolic import dims
from tempra.symbolic.dtypes import computed_as
from tempra.symbolic.types import broadcast

MOST_DET_SIZE = 64  # The elimination is unrolled, and each step takes a few kernels.

_TERM = r"[a-zA-Z]*(?:\.\.\.)?[a-zA-Z]*"
_EQUATION = re.compile(rf"({_TERM}(?:,{_TERM})*)(?:->({_TERM}))?")
_UNNAMED = [chr(0x100 + n) for n in range(64)]  # These label an ellipsis' axes.


@dataclass(frozen=True)
class _Term:
    value: Value
    labels: str  # There is one letter for each axis.

    def size(self, label: str) -> dims.Dim:
        return self.value.shape[self.labels.index(label)]

    def diagonal(self) -> _Term:
        """Only the elements whose axes with one label have one index."""
        labels = "".join(dict.fromkeys(self.labels))
        if labels == self.labels:
            return self
        x = self.value
        for label, size in zip(self.labels, x.shape, strict=True):
            message = "the axes of {} that share a label differ in size"
            x.graph.require(dims.is_equal(size, self.size(label)), message, x.shape)
        picks = (
            x.graph.iota(self.size(c)).along(labels.index(c), len(labels)) for c in self.labels
        )
        return _Term(x.gather(0, *picks), labels)

    def summed(self, needed: str) -> _Term:
        axes = [axis for axis, label in enumerate(self.labels) if label not in needed]
        return _Term(self.value.reduce("add", axes).without(axes), _among(self.labels, needed))

    def grouped(self, *groups: str) -> Value:
        """A tensor with one axis for each group of labels."""
        ordered = self.value.transpose(*map(self.labels.index, "".join(groups)))
        return ordered.reshape(*(dims.product(map(self.size, group)) for group in groups))


@importer("Einsum", since=12)
def einsum(first: Value, *others: Value, equation: str) -> Value:
    terms, result = _parsed(equation, [first, *others])
    total = terms[0].diagonal()
    for n, term in enumerate(terms[1:], 2):
        needed = result + "".join(later.labels for later in terms[n:])
        total = _product(total, term.diagonal(), needed)
    return total.summed(result).grouped(*result)


def _parsed(equation: str, values: list[Value]) -> tuple[list[_Term], str]:
    match = _EQUATION.fullmatch("".join(equation.split()))
    if not match or len(texts := match[1].split(",")) != len(values):
        raise ModelError(f"{equation!r} is not an equation with {len(values)} operand(s)")
    terms = []
    for text, x in zip(texts, values, strict=True):
        labels = text.replace("...", "".join(_UNNAMED[: max(x.rank + 3 - len(text), 0)][::-1]))
        if len(labels) != x.rank:
            raise ShapeError(f"{text!r} does not name the axes of {x.type}")
        terms.append(_Term(x, labels))
    used = "".join(term.labels for term in terms)
    once = "".join(sorted(c for c in used if used.count(c) == 1 and c not in _UNNAMED))
    result = ("..." + once if match[2] is None else match[2]).replace(
        "...", _among("".join(_UNNAMED[::-1]), used)
    )
    if len(set(result) & set(used)) < len(result):
        raise ModelError(f"the result of {equation!r} repeats a label, or has one of its own")
    return terms, result


def _product(a: _Term, b: _Term, needed: str) -> _Term:
    """The product of two terms, summed over each label that nothing later needs."""
    a, b = a.summed(needed + b.labels), b.summed(needed + a.labels)
    shared = _among(a.labels, b.labels)
    batch, inner = _among(shared, needed), _apart(shared, needed)
    rows, columns = _apart(a.labels, shared), _apart(b.labels, shared)
    sizes = broadcast([tuple(map(t.size, inner)) for t in (a, b)], a.value.graph.require)
    depth = dict(zip(inner, sizes, strict=True))
    a, b = (
        _Term(t.value.stretched(*(depth.get(c, t.size(c)) for c in t.labels)), t.labels)
        for t in (a, b)
    )
    left, right = a.grouped(*batch, rows, inner), b.grouped(*batch, inner, columns)
    product = (left @ right).cast(left.dtype) if inner else left * right
    shape = (*product.shape[:-2], *map(a.size, rows), *map(b.size, columns))
    return _Term(product.reshape(*shape), batch + rows + columns)


def _among(labels: str, others: str) -> str:
    return "".join(label for label in labels if label in others)


def _apart(labels: str, others: str) -> str:
    return "".join(label for label in labels if label not in others)


@importer("Det", since=11)
def determinant(x: Value) -> Value:
    """Gaussian elimination, in which the largest element of each column is the pivot."""
    size, batch = x.shape[x.axis(-2)], x.shape[:-2]
    if not isinstance(size, int) or size > MOST_DET_SIZE or size != x.shape[-1]:
        raise ShapeError(f"{x.type} is not square matrices of a fixed size up to {MOST_DET_SIZE}")
    rest = x.cast(computed_as(x.dtype)).reshape(dims.product(batch), size, size)
    result, matrices = rest.like(1).stretched(rest.shape[0], 1, 1), positions(rest, 0).without([2])
    for left in reversed(range(size)):
        best = arg_extreme("max", rest.slice(2, 0, 1).map("abs"), axis=1, keepdims=0)
        others = x.graph.iota(left) + 1
        top, below = (
            rest.gather(0, matrices, at) for at in (best, others.map("eq", best).select(0, others))
        )
        pivot = top.slice(2, 0, 1)
        result *= (best > 0).reshape(*pivot.shape).select(-pivot, pivot)
        factors = below.slice(2, 0, 1) / pivot.map("eq", 0).select(1, pivot)
        rest = below.slice(2, 1, left) - factors * top.slice(2, 1, left)
    return result.reshape(*batch).cast(x.dtype)
