"""The parser, which fixes a model's inputs and outputs, and the optimizer, which builds it."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

import tempra
from tempra.compat.topsinference.devices import claimed_device
from tempra.compat.topsinference.engine import PyEngine
from tempra.errors import InputError, choose_from, located
from tempra.tools.facades.machine import recorded
from tempra.tools.models import Model

log = logging.getLogger("tempra")

ONNX_MODEL = 0


class BuildFlag(Enum):
    KDEFAULT = "fp32"
    KFP16 = "fp16"
    KFP16_MIX = "fp16"  # noqa: PIE796 - Tempra always keeps in FP32 what needs it


@dataclass(frozen=True)
class PyNetwork:
    model: onnx.ModelProto


def _listed(given: str | Iterable[Any], separator: str = ",") -> list[Any]:
    if not isinstance(given, str):
        return list(given)
    return [item.strip() for item in given.split(separator) if item.strip()]


def _dtype(given: Any) -> ir.DataType:
    name = given.upper().removeprefix("DT_").lower() if isinstance(given, str) else given
    try:
        return ir.DataType.from_numpy(np.dtype({"float": "float32"}.get(name, name)))
    except TypeError:
        raise InputError(f"there is no type {given!r}", hint="write it as DT_FLOAT32") from None


class PyParser:
    """Each list may be a string, with commas between its items and colons between shapes."""

    def __init__(self, model_type: int = ONNX_MODEL) -> None:
        if model_type != ONNX_MODEL:
            raise InputError(f"model type {model_type!r} is refused: Tempra reads only ONNX_MODEL")
        self._inputs, self._outputs = list[str](), list[str]()
        self._input_types, self._output_types = list[ir.DataType](), list[ir.DataType]()
        self._shapes: list[list[int]] = []

    def set_input_names(self, names: str | Iterable[str]) -> None:
        self._inputs = _listed(names)

    def set_output_names(self, names: str | Iterable[str]) -> None:
        self._outputs = _listed(names)

    @recorded
    def set_input_dtypes(self, dtypes: str | Iterable[Any]) -> None:
        self._input_types = [*map(_dtype, _listed(dtypes))]

    @recorded
    def set_output_dtypes(self, dtypes: str | Iterable[Any]) -> None:
        self._output_types = [*map(_dtype, _listed(dtypes))]

    @recorded
    def set_input_shapes(self, shapes: str | Iterable[Iterable[int]]) -> None:
        try:
            self._shapes = [[*map(int, _listed(shape))] for shape in _listed(shapes, ":")]
        except (TypeError, ValueError):
            raise InputError(f"{shapes!r} are not shapes", hint='write "1,384:1,384"') from None

    def enable_graph_builder(self) -> None:
        log.warning("enable_graph_builder is ignored: Tempra has one compiler")

    @recorded
    def read(self, model: str | os.PathLike[str]) -> PyNetwork:
        whole = Model.read(model)
        with located(str(model)):
            part = whole.part(whole.choose(self._outputs, ()))
            self._fix_inputs(part.graph)
            for number, dtype in enumerate(
                _one_each("output types", self._output_types, part.graph.outputs)
            ):
                _convert_output(part.graph, number, dtype)
        return PyNetwork(ir.to_proto(part))

    def _fix_inputs(self, graph: ir.Graph) -> None:
        inputs = {x.name or "": x for x in graph.inputs if x.const_value is None}
        for name in (name for name in self._inputs if name not in inputs):
            raise InputError(f"the model has no input {name!r}", hint=choose_from(name, inputs))
        named = [inputs[name] for name in self._inputs or inputs]
        graph.inputs[:] = dict.fromkeys([*named, *inputs.values()])
        for value, shape in zip(named, _one_each("shapes", self._shapes, named), strict=False):
            value.shape = ir.Shape([size if size >= 0 else None for size in shape])
        types = _one_each("input types", self._input_types, named)
        for value, dtype in zip(named, types, strict=False):
            if dtype != value.dtype:
                _convert_input(graph, value, dtype)


def _one_each(what: str, given: list[Any], tensors: Sequence[ir.Value]) -> list[Any]:
    if given and len(given) != len(tensors):
        raise InputError(f"{len(given)} {what} were set for {[x.name for x in tensors]}")
    return given


def _convert_input(graph: ir.Graph, value: ir.Value, dtype: ir.DataType) -> None:
    cast = ir.node("Cast", [None], {"to": int(value.dtype or dtype)})
    cast.outputs[0].name = f"{value.name} (converted)"
    value.replace_all_uses_with(cast.outputs[0], replace_graph_outputs=True)
    cast.replace_input_with(0, value)
    value.type = ir.TensorType(dtype)
    graph.append(cast)


def _convert_output(graph: ir.Graph, number: int, dtype: ir.DataType) -> None:
    if (value := graph.outputs[number]).dtype != dtype:
        graph.append(cast := ir.node("Cast", [value], {"to": int(dtype)}))
        name, value.name = value.name, f"{value.name} (unconverted)"
        cast.outputs[0].name, graph.outputs[number] = name, cast.outputs[0]


class PyOptimizer:
    def __init__(self) -> None:
        self._flag = BuildFlag.KDEFAULT

    @recorded
    def set_build_flag(self, flag: BuildFlag) -> None:
        if not isinstance(flag, BuildFlag):
            raise InputError(
                f"{flag!r} is no build flag", hint=choose_from("", BuildFlag.__members__)
            )
        self._flag = flag

    def set_compile_options(self, options: Any) -> None:
        log.warning("the compile options %r are ignored: they are for another compiler", options)

    def build(self, network: PyNetwork) -> PyEngine:
        device, precision = claimed_device(), self._flag.value
        return PyEngine(tempra.build(network.model, device=device, precision=precision))
