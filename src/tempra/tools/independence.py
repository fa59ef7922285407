"""Whether an engine's samples are independent, which the server needs to know to join requests."""

from __future__ import annotations

from tempra.api import Engine
from tempra.api.view import EngineView
from tempra.builder.pipeline import optimized_model
from tempra.lowering.independence import mixing_node


def mixing_nodes(engine: Engine) -> dict[str, str | None]:
    """For each free dimension, what may mix the samples along it, or None if nothing does."""
    view, names = EngineView(engine), engine.profiles[0]
    if view.program.script:
        return dict.fromkeys(names, "its control flow, or a size that comes from data,")
    model = optimized_model(view.durable)
    return {name: mixing_node(model.stages[0], model.whole.symbols[name]) for name in names}
