"""What follows from as many of an engine's free dimensions as are known so far."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

from tempra.api import Engine
from tempra.graph.reading import element_name
from tempra.runtime.execution.footprint import context_bytes
from tempra.symbolic import dims
from tempra.symbolic.dims import Dim, Symbol

__all__ = ["Dim", "context_bytes_at", "element_name", "evaluated", "most_elements", "output_shape"]

Known = Mapping[str, int]  # dimensions, and under `element_name` the values that decide shapes


def evaluated(shape: Iterable[Dim], known: Known) -> list[Dim]:
    """A size that needs more than is known stays a formula."""
    sizes = list(shape)
    atoms = (atom for size in sizes for atom in dims.variables(size))
    values = {x: known[x.name] for x in atoms if isinstance(x, Symbol) and x.name in known}
    return [dims.substitute(size, values) for size in sizes]  # type: ignore[arg-type]


def output_shape(engine: Engine, name: str, known: Known) -> list[Dim]:
    return evaluated(engine._program.outputs[engine.outputs.index(name)].shape, known)


def most_elements(shape: Iterable[Dim]) -> int | None:
    most = dims.bounds(dims.product(shape))[1]
    return None if most == math.inf else int(most)


def context_bytes_at(engine: Engine, known: Known) -> int | None:
    """None if there is no bound."""
    point = {name: (size, size, size) for name, size in known.items()}
    return context_bytes(engine._program, point, engine._most_threads())
