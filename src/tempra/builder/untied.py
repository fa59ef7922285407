"""A built model again, with a dimension of its own for each free axis of its inputs."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

import onnx_ir as ir

from tempra.builder.profiles import dimensions
from tempra.errors import ModelError
from tempra.importer.model import declared_inputs, import_graph, plugins_in
from tempra.importer.source import ModelSource, flat_model, serialized
from tempra.program.engine_file import Durable
from tempra.symbolic import dims


class UntiedModel:
    """Each axis keeps the ranges that the profiles gave its name."""

    def __init__(self, durable: Durable) -> None:
        model = flat_model(ModelSource(durable.model, {}))
        if plugins_in(model):
            raise ModelError("a plugin may rely on the names, and does not say what it needs")
        tied = declared_inputs(model)
        for value in model.graph.inputs:
            if declared := tied.get(value.name or ""):
                value.shape = ir.Shape(x if isinstance(x, int) else None for x in declared.shape)
        self._inputs = declared_inputs(model)
        old_names = {
            new: old
            for name, declared in self._inputs.items()
            for new, old in zip(declared.shape, tied[name].shape, strict=True)
            if isinstance(new, str) and isinstance(old, str)
        }
        profiles = tuple(
            {new: profile[old] for new, old in old_names.items()}
            | {x: span for x, span in profile.items() if x not in old_names.values()}
            for profile in durable.settings.profiles
        )
        settings = replace(durable.settings, profiles=profiles)
        self.durable = replace(durable, model=serialized(model), settings=settings)
        self._guards = import_graph(model, durable.weights, dimensions(profiles)).guards

    def takes(self, shapes: Mapping[str, tuple[int, ...]]) -> bool:
        """Whether the profiles and the operators allow these inputs, as far as shapes can tell."""
        sizes: dict[str, int] = {}
        for name, declared in self._inputs.items():
            if len(shapes[name]) != len(declared.shape):
                return False
            for dim, size in zip(declared.shape, shapes[name], strict=True):
                if size != (sizes.setdefault(dim, size) if isinstance(dim, str) else dim):
                    return False

        def is_within(size: int, low: int, _: int, high: int | None) -> bool:
            return low <= size <= (math.inf if high is None else high)

        conditions = (guard.holds for guard in self._guards)
        return any(
            all(is_within(size, *profile[name]) for name, size in sizes.items())
            for profile in self.durable.settings.profiles
        ) and all(
            dims.evaluate(holds, lambda symbol: sizes[symbol.name])
            for holds in conditions
            if all(str(x) in sizes for x in dims.variables(holds))
        )
