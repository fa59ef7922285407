"""What follows from as many of an engine's free dimensions as are known so far."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

from tempra.api import Engine
from tempra.api.view import EngineView
from tempra.graph.reading import element_name
from tempra.runtime.execution.footprint import arena_bytes, context_bytes
from tempra.symbolic import dims
from tempra.symbolic.dims import Dim, Symbol

__all__ = [
    "Dim",
    "context_bytes_at",
    "element_name",
    "evaluated",
    "most_elements",
    "output_shape",
    "workspace_bytes",
]

# The sizes of free dimensions, and under `element_name` the values of shape inputs.
Known = Mapping[str, int]


def evaluated(shape: Iterable[Dim], known: Known) -> list[Dim]:
    """A size that needs more than is known stays a formula."""
    sizes = list(shape)
    atoms = (atom for size in sizes for atom in dims.variables(size))
    values = {x: known[x.name] for x in atoms if isinstance(x, Symbol) and x.name in known}
    return [dims.substitute(size, values) for size in sizes]  # type: ignore[arg-type]


def output_shape(engine: Engine, name: str, known: Known) -> list[Dim]:
    port = EngineView(engine).program.outputs[engine.outputs.index(name)]
    return evaluated(port.shape, known)


def most_elements(shape: Iterable[Dim]) -> int | None:
    most = dims.bounds(dims.product(shape))[1]
    return None if most == math.inf else int(most)


def context_bytes_at(engine: Engine, known: Known) -> int | None:
    """None if there is no bound."""
    point = {name: (size, size, size) for name, size in known.items()}
    view = EngineView(engine)
    return context_bytes(view.program, point, view.threads)


def workspace_bytes(engine: Engine) -> int:
    """The kernels' scratch memory: what a context needs beyond its activations, where bounded."""
    view = EngineView(engine)
    totals = ((x, context_bytes(view.program, x, view.threads)) for x in view.program.profiles)
    return max(
        (total - (arena_bytes(view.program, x) or 0) for x, total in totals if total), default=0
    )
