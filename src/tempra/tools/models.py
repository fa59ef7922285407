"""An ONNX model as the tools see it: its tensors by name, and parts cut out of it."""

from __future__ import annotations

import fnmatch
import os
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from tempra.api import Binding, Engine
from tempra.api.loading import read_file
from tempra.api.view import EngineView
from tempra.builder.inputs import InputShapes, with_inputs_settled
from tempra.builder.profiles import complete_profiles
from tempra.errors import InputError, choose_from
from tempra.importer.model import declared_inputs, opsets_of
from tempra.importer.source import ModelSource, flat_model, read_source, source_from
from tempra.precision.weights import unpacked_codes
from tempra.program.records import Profile
from tempra.symbolic.dtypes import Array
from tempra.symbolic.types import declared_name
from tempra.tools.facades.nodes import is_readable, label

_NOT_DATA = {"Shape", "Size", "SequenceLength"}
_NOT_TENSORS = {"SplitToSequence", "Optional"} | {
    f"Sequence{verb}" for verb in ("Construct", "Empty", "Erase", "Insert", "Map")
}


def stored_model(engine: Engine) -> onnx.ModelProto:
    """An engine's model without its weights, which is much quicker to get than `Model.inside`."""
    return onnx.load_from_string(EngineView(engine).durable.model)


class Model:
    def __init__(self, source: ModelSource) -> None:
        self._source, self.weights, self.onnx = source, source.weights, flat_model(source)
        self.outputs = [value.name or "" for value in self.onnx.graph.outputs]

    @staticmethod
    def read(path: str | os.PathLike[str], *, plugin_override: bool = False) -> Model:
        return Model(read_source(path, plugin_override))

    @staticmethod
    def parse(
        data: bytes, path: str | os.PathLike[str] | None, *, plugin_override: bool = False
    ) -> Model:
        """From the contents of the file at `path`, beside which its external weights lie."""
        return Model(source_from(data, Path(path).absolute() if path else None, plugin_override))

    @staticmethod
    def inside(engine: Engine | str | os.PathLike[str]) -> Model:
        """The model in an engine, whose weights are as stored, and so may have been narrowed."""
        durable = (EngineView(engine) if isinstance(engine, Engine) else read_file(engine)).durable
        packings = durable.settings.packings.items()
        codes = {name: unpacked_codes(durable.weights[name], x) for name, x in packings}
        exact = {
            name: durable.weights[name].astype("f4") for name in durable.settings.exact_weights
        }
        return Model(ModelSource(durable.model, {**durable.weights, **codes, **exact}))

    def settled(self, input_shapes: InputShapes | None = None) -> Model:
        """With the inputs' ranks and dimensions as a build sees them."""
        source = ModelSource(self._source.model, self.weights)
        return Model(with_inputs_settled(source, None, input_shapes))

    @cached_property
    def opsets(self) -> dict[str, int]:
        return opsets_of(self.onnx)

    def unreadable(self) -> dict[int, ir.Node]:
        """The nodes that are neither supported nor a plugin's, by their numbers."""
        nodes = enumerate(self.onnx.graph.all_nodes())
        return {number: node for number, node in nodes if not is_readable(node, self.opsets)}

    @cached_property
    def inputs(self) -> dict[str, Binding]:
        declared = declared_inputs(self.onnx)
        return {name: Binding(name, x.dtype, x.shape) for name, x in declared.items()}

    @property
    def dimensions(self) -> list[str]:
        sizes = (size for binding in self.inputs.values() for size in binding.shape)
        return list(dict.fromkeys(size for size in sizes if isinstance(size, str)))

    def namesakes(self, dimension: str) -> list[str]:
        """The unrelated axes that the exporter gave this name too: `n@2`, `n@3` and so on."""
        return [x for x in self.dimensions if x != dimension == declared_name(x)]

    def profiles(self, given: Sequence[Mapping] | None) -> tuple[Profile, ...]:
        """The profiles as a build would complete them."""
        return complete_profiles(given, declared_inputs(self.onnx))

    @cached_property
    def producers(self) -> dict[str, ir.Node]:
        return {x.name: node for node in self.onnx.graph for x in node.outputs if x.name}

    @cached_property
    def tensors(self) -> list[str]:
        """The outputs, and whatever else is computed from the inputs' contents, in order."""
        from_data, found = set(self.inputs), []
        for node in self.onnx.graph:
            has_body = any(x.type == ir.AttributeType.GRAPH for x in node.attributes.values())
            reads_data = has_body or any(x and x.name in from_data for x in node.inputs)
            names = [x.name for x in node.outputs if x.name and (x.uses() or x.is_graph_output())]
            if reads_data and node.op_type not in _NOT_DATA:
                from_data.update(names)
                found += names if node.op_type not in _NOT_TENSORS else []
        return list(dict.fromkeys([*found, *self.outputs]))

    @property
    def is_quantized(self) -> bool:
        return any(node.op_type == "DequantizeLinear" for node in self.onnx.graph)

    def node_of(self, tensor: str) -> str:
        return label(self.producers[tensor]) if tensor in self.producers else f"input {tensor!r}"

    def operands_of(self, tensor: str) -> list[str]:
        """What its node reads, with all that the node's bodies read from around them."""
        if (node := self.producers.get(tensor)) is None:
            return []
        inner = (x for each in _nodes_inside(node) for x in each.inputs)
        read = (*node.inputs, *(x for x in inner if x and x.graph is self.onnx.graph))
        return [x.name for x in read if x and x.name]

    def choose(self, wanted: Sequence[str], excluded: Sequence[str]) -> list[str]:
        """Tensors by name or by glob pattern. With none wanted, the model's own outputs."""
        names = [x for pattern in wanted for x in self._matching(pattern)] or self.outputs
        left_out = {x for pattern in excluded for x in self._matching(pattern)}
        if not (chosen := [name for name in dict.fromkeys(names) if name not in left_out]):
            raise InputError("every output is excluded", hint="leave at least one")
        return chosen

    def _matching(self, pattern: str) -> list[str]:
        if pattern in self.producers or pattern in self.outputs:
            return [pattern]
        if not (names := [name for name in self.tensors if fnmatch.fnmatchcase(name, pattern)]):
            hint = choose_from(pattern, self.tensors)
            raise InputError(
                f"the model has no tensor {pattern!r}",
                hint=hint if len(hint) < 200 else "`tempra inspect --tensors` lists them",
            )
        return names

    def part(self, outputs: Iterable[str], known: Mapping[str, Array] = {}) -> ir.Model:
        """What computes these outputs, with its weights.

        It starts from the `known` tensors, which become inputs of their own fixed shapes. Without
        any, it keeps all the model's inputs.
        """
        model = flat_model(self._source)
        graph = model.graph
        values = ir.convenience.create_value_mapping(graph, include_subgraphs=False)
        graph.outputs[:] = [values[name] for name in outputs]
        for name, array in known.items():
            old, shape = values[name], ir.Shape(array.shape)
            if old.is_graph_input():
                old.shape = shape
            elif not old.is_graph_output():
                kind = ir.TensorType(ir.DataType.from_numpy(array.dtype))
                graph.inputs.append(new := ir.Value(name=name, type=kind, shape=shape))
                old.replace_all_uses_with(new)
                old.name = f"{name} (replaced)"
        _remove_unused_nodes(graph)
        RemoveUnusedNodesPass()(model)  # This also removes the unused weights.
        for name, value in graph.initializers.items():
            assert value.const_value is not None
            declared = value.const_value.dtype
            weight = self.weights[name].astype(declared.numpy(), copy=False)
            value.const_value = ir.Tensor(weight, declared, name=name)
        if known:
            graph.inputs[:] = [x for x in graph.inputs if x.uses() or x.is_graph_output()]
        return model


def _nodes_inside(node: ir.Node) -> list[ir.Node]:
    bodies = (x.value for x in node.attributes.values() if x.type == ir.AttributeType.GRAPH)
    return [each for body in bodies for each in body.all_nodes()]


def _remove_unused_nodes(graph: ir.Graph) -> None:
    """onnx-ir's own pass keeps whatever the body of a removed If or Loop has read."""
    for node in reversed(graph):
        if not any(x.uses() or x.is_graph_output() for x in node.outputs):
            for inner in _nodes_inside(node):
                for place in range(len(inner.inputs)):
                    inner.replace_input_with(place, None)
            graph.remove(node, safe=True)
