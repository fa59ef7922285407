"""How far from zero an index can get, which decides whether 32 bits hold it."""

from __future__ import annotations

from functools import lru_cache

from tempra.symbolic import dims
from tempra.symbolic.dims import Atom, Axis, Call, Dim
from tempra.symbolic.scalar import Indirect


def reach_of(index: Dim) -> Dim:
    """A size that the index's absolute value never exceeds."""
    above: list[Dim] = []
    below: list[Dim] = []
    for monomial, factor in dims.terms(index):
        size = dims.product([abs(factor), *map(_reach_of_atom, monomial)])
        has_any_sign = any(atom.bounds[0] < 0 for atom in monomial)
        above += [size] * (factor > 0 or has_any_sign)
        below += [size] * (factor < 0 or has_any_sign)
    return dims.maximum(dims.total(above), dims.total(below)) if below else dims.total(above)


@lru_cache(maxsize=2**12)
def _reach_of_atom(atom: Atom) -> Dim:
    may_be_negative = atom.bounds[0] < 0
    if atom.dim.is_size:
        return dims.maximum(atom.dim, -atom.dim) if may_be_negative else atom.dim
    if isinstance(atom, Axis | Indirect):
        return reach_of(atom.extent) - 1
    assert isinstance(atom, Call), atom
    if atom.function == "%":
        return reach_of(atom.right) - 1
    left, right = reach_of(atom.left), reach_of(atom.right)
    if atom.function == "//":
        return (left // right if right == atom.right else left) + may_be_negative
    is_below_both = atom.function == "min" and not may_be_negative
    return dims.minimum(left, right) if is_below_both else dims.maximum(left, right)
