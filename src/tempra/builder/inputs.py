"""Settle the shapes of a model's inputs: their ranks, and which axes are one dimension.

The answers are written into the model that an engine keeps, so a rebuild need not find them again.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from numbers import Integral
from typing import Any, TypeAlias

import onnx_ir as ir

from tempra.builder.profiles import complete_profiles, dimensions
from tempra.builder.shared_axes import separate_unrelated_axes
from tempra.errors import Error, InputError, choose_from
from tempra.importer.model import declared_inputs, import_graph, plugins_in
from tempra.importer.source import ModelSource, flat_model, serialized
from tempra.symbolic.dtypes import Array

InputShapes: TypeAlias = Mapping[str, Sequence[int | str | None]]

_NOT_NAMES = {"none", "null", "-1", "*", "_", "dynamic", "unk", "unknown"}
_RANKS_TRIED = range(6)


def with_inputs_settled(
    source: ModelSource,
    profiles: Sequence[Mapping[str, Any]] | None = None,
    input_shapes: InputShapes | None = None,
) -> ModelSource:
    """This takes over `source.parsed`, and changes it."""
    model, weights = source.parsed or flat_model(source), dict(source.weights)
    before = _signature(model)
    _declare(model, weights, {} if input_shapes is None else input_shapes)
    inputs = [x for x in model.graph.inputs if x.const_value is None]
    for value in inputs:
        if value.shape is None:
            value.shape = _shape_in(profiles, value.name)
        else:
            value.shape = ir.Shape(None if _is_no_name(dim) else dim for dim in value.shape)
    if not plugins_in(model):  # A plugin may rely on the names, and does not say what it needs.
        if len(unranked := [x for x in inputs if x.shape is None]) == 1:
            _find_rank(model, weights, *unranked)
        separate_unrelated_axes(model, weights, profiles)
    data = source.model if _signature(model) == before else serialized(model)
    return ModelSource(data, weights, model)


def _signature(model: ir.Model) -> list[tuple[str, bool]]:
    return [(repr(x.shape), x.const_value is None) for x in model.graph.inputs]


def _is_no_name(dim: int | ir.SymbolicDim) -> bool:
    """Some exporters write one such word for every free size."""
    return not isinstance(dim, int) and (dim.value or "").strip().lower() in _NOT_NAMES


def _declare(model: ir.Model, weights: dict[str, Array], shapes: InputShapes) -> None:
    example = 'such as {"image": ["batch", 3, None, None]}'
    if not isinstance(shapes, Mapping):
        raise InputError("input_shapes must map the names of inputs to shapes", hint=example)
    inputs = {value.name or "": value for value in model.graph.inputs}
    for name, shape in shapes.items():
        if name not in inputs:
            raise InputError(
                f"input_shapes has {name!r}, which the model does not list as an input",
                hint=choose_from(name, inputs),
            )
        is_list = isinstance(shape, Sequence) and not isinstance(shape, str)
        if not is_list or not all(x is None or isinstance(x, (Integral, str)) for x in shape):
            raise InputError(
                f"input_shapes gives {shape!r} for {name!r}", hint=f"give a list, {example}"
            )
        inputs[name].shape = ir.Shape(int(x) if isinstance(x, Integral) else x for x in shape)
        if name in weights:
            del weights[name], model.graph.initializers[name]
            inputs[name].const_value = None


def _shape_in(profiles: Sequence[Mapping[str, Any]] | None, name: str | None) -> ir.Shape | None:
    """Free sizes, as many as a profile's shapes for the input have."""
    with suppress(TypeError, IndexError):  # Malformed profiles are refused later.
        for profile in profiles or ():
            if name is not None and name in profile:
                return ir.Shape([None] * len(profile[name][0]))
    return None


def _find_rank(model: ir.Model, weights: Mapping[str, Array], value: ir.Value) -> None:
    """Give an input its rank, if the operators that use it allow only one."""
    possible = []
    for rank in _RANKS_TRIED:
        value.shape = ir.Shape([None] * rank)
        with suppress(Error):
            sizes = dimensions(complete_profiles(None, declared_inputs(model)))
            import_graph(model, weights, sizes)
            possible.append(value.shape)
        if len(possible) > 1:
            break
    value.shape = possible[0] if len(possible) == 1 else None
