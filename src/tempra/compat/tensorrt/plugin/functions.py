"""The V3 plugin and the creator that the functions of `tensorrt.plugin` amount to."""

from __future__ import annotations

import inspect
import typing
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tempra import plugins
from tempra.compat.tensorrt.plugin.bases import IPluginCreatorV3One
from tempra.compat.tensorrt.plugin.tensors import DECLARE, PluginTensor, TensorDesc
from tempra.plugins import PluginError, PluginField

Function = Callable[..., Any]


def upper_bound(opt: Any, most: Any) -> Any:
    return most


class FunctionPluginCreator(IPluginCreatorV3One):
    def __init__(self, name: str, describe: Function) -> None:
        self.name, self.describe = name, describe
        self.compute: Function | None = None
        self.tune: Function | None = None
        hints, names = typing.get_type_hints(describe), inspect.signature(describe).parameters
        if bare := [name for name in names if name not in hints]:
            raise ValueError(f"parameter {bare[0]!r} of {describe.__name__} needs an annotation")
        self.inputs = [name for name in names if hints[name] is TensorDesc]
        self.kinds = {name: hints[name] for name in names if name not in self.inputs}
        self.field_names = [*map(PluginField, self.kinds)]

    def create_plugin(
        self, name: str, fields: Sequence[PluginField], phase: Any
    ) -> _FunctionPlugin:
        if self.compute is None:
            raise PluginError(
                f"plugin {self.name!r} has no @impl", hint="an @aot_impl alone is not supported"
            )
        return _FunctionPlugin(self, fields)

    def described(
        self,
        inputs: Sequence[TensorDesc],
        attributes: dict[str, Any],
        declare: Function = upper_bound,
    ) -> list[TensorDesc]:
        with DECLARE.set_for(declare):
            outputs = self.describe(**dict(zip(self.inputs, inputs, strict=True)), **attributes)
        return [outputs] if isinstance(outputs, TensorDesc) else list(outputs)


def _read(kind: Any, field: PluginField) -> Any:
    if kind in (str, bytes):
        data = field.data.tobytes()
        is_text = field.type == plugins.PluginFieldType.CHAR
        data = data.removesuffix(b"\0") if is_text else data
        return data.decode() if kind is str else data
    if kind in (int, float, bool):
        return kind(field.data.item())
    elements = [x for dtype in typing.get_args(kind)[1:] for x in typing.get_args(dtype)]
    return (
        field.data.astype(elements[0]) if elements and elements[0] in np.ScalarType else field.data
    )


def _call(function: Function, tensors: Sequence[Any], **offered: Any) -> Any:
    """Call it with the tensors in order, and with those offered values that it has names for."""
    names = [*inspect.signature(function).parameters][len(tensors) :]
    return function(*tensors, **{name: offered[name] for name in names if name in offered})


class _FunctionPlugin(plugins.PluginV3, plugins.PluginV3Build, plugins.PluginV3Runtime):
    def __init__(self, definition: FunctionPluginCreator, fields: Sequence[PluginField]) -> None:
        self._definition, self._fields, self._tactic = definition, list(fields), 0
        self._attributes = {x.name: _read(definition.kinds[x.name], x) for x in fields}
        self._tactics: list[int] = []

    def _described(self, types: Sequence[int], declare: Function = upper_bound) -> Any:
        inputs = [*map(TensorDesc, self._shapes, types)]
        return inputs, self._definition.described(inputs, self._attributes, declare)

    def get_output_shapes(self, inputs: Any, shape_inputs: Any, expr_builder: Any) -> Any:
        """The function is called twice: declaring a size tensor needs its place in the outputs."""
        self._shapes, self._types = inputs, expr_builder.input_types
        sources, outputs = self._described(self._types)
        self.num_outputs = len(outputs)
        self._aliases = [sources.index(x._aliased_to) if x._aliased_to else -1 for x in outputs]
        tune, offered = self._definition.tune, {**self._attributes, "outputs": tuple(outputs)}
        self._combinations = _call(tune, sources, **offered) if tune else None
        sizes = sorted((x for x in outputs if x.is_size_tensor), key=lambda x: x._serial)
        numbers = map(outputs.index, sizes)

        def declare(opt: Any, most: Any) -> Any:
            if (number := next(numbers, None)) is None:
                raise PluginError("each size tensor must be one of the plugin's outputs")
            return expr_builder.declare_size_tensor(number, opt, most)

        return [x.shape_expr for x in self._described(self._types, declare)[1]]

    def get_output_data_types(self, input_types: Any) -> Any:
        return [x.dtype for x in self._described(input_types)[1]]

    def get_aliased_input(self, output_index: int) -> int:
        return self._aliases[output_index]

    def _matching(self, descs: Sequence[Any]) -> list[Any]:
        types = [x.desc.type for x in descs]
        return [
            combination
            for combination in self._combinations or ()
            for choice in combination._linear()
            if all(choice.get(place, kind) == kind for place, kind in enumerate(types))
        ]

    def supports_format_combination(self, pos: int, in_out: Any, num_inputs: int) -> bool:
        return self._combinations is None or bool(self._matching(in_out[: pos + 1]))

    def configure_plugin(self, inp: Any, out: Any) -> None:
        self._tactics = [*dict.fromkeys(n for x in self._matching(inp + out) for n in x._tactics)]

    def get_valid_tactics(self) -> list[int]:
        return self._tactics

    def set_tactic(self, tactic: int) -> None:
        self._tactic = tactic

    def get_fields_to_serialize(self) -> list[PluginField]:
        return self._fields

    def enqueue(
        self, input_desc: Any, output_desc: Any, inputs: Any, outputs: Any, _: int, stream: int
    ) -> None:
        takes, gives = (
            tuple(PluginTensor(desc, address, stream) for desc, address in zip(*side, strict=True))
            for side in ((input_desc, inputs), (output_desc, outputs))
        )
        assert self._definition.compute
        offered = {"outputs": gives, "stream": stream, "tactic": self._tactic}
        _call(self._definition.compute, takes, **self._attributes, **offered)
