"""A network: its layers, its inputs and outputs, and the types of its tensors."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tempra.compat.tensorrt.foundation.enums import Flagged, LayerType
from tempra.compat.tensorrt.foundation.reporting import Reporter, failing_with
from tempra.compat.tensorrt.foundation.values import Weights
from tempra.compat.tensorrt.network.factory import LayerFactory
from tempra.compat.tensorrt.network.layers.base import ILayer
from tempra.compat.tensorrt.network.onnx_writer import OPSET, OnnxWriter
from tempra.compat.tensorrt.network.tensors import ITensor
from tempra.errors import Error, InputError
from tempra.tools.facades.inference import TensorType

_IN_ANY_OPSET = (LayerType.CONSTANT, LayerType.PLUGIN_V2, LayerType.PLUGIN_V3)


class INetworkDefinition(LayerFactory, Reporter, Flagged):
    builder: Any = None
    flags = 0
    has_implicit_batch_dimension = False
    name = "Unnamed Network 0"

    def __init__(self, builder: Reporter, flags: int) -> None:
        super().__init__(builder)
        self.builder, self.flags = builder, flags
        self._layers: list[ILayer] = []
        self._inputs: list[ITensor] = []
        self._outputs: list[ITensor] = []
        self._debug: list[ITensor] = []
        self._debugs_unfused = False
        self._parsed_opsets: dict[str, int] = {}
        self._has_own_layers = False
        self._weight_names: list[tuple[Weights, str]] = []
        self._refittable: set[str] = set()
        self._writer: OnnxWriter | None = None  # Kept, so a new layer's shape is quick to find.

    # Layers

    def __len__(self) -> int:
        return len(self._layers)

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: int) -> ILayer:
        return self._layers[index]._as_base()

    @property
    def num_layers(self) -> int:
        return len(self._layers)

    def get_layer(self, index: int) -> ILayer | None:
        return self[index] if index in range(len(self)) else None

    @failing_with(None)
    def _add(self, kind: type[ILayer], inputs: Sequence[ITensor], /, **settings: Any) -> Any:
        if strangers := [x for x in inputs if not isinstance(x, ITensor)]:
            raise TypeError(f"a layer's input must be an ITensor, not {strangers[0]!r}")
        self._layers.append(layer := kind(self, inputs, **settings))
        if kind.KIND not in _IN_ANY_OPSET and not self._has_own_layers:
            self._has_own_layers = True
            self._changed()
        return layer

    def _tensors(self) -> list[ITensor]:
        return [*self._inputs, *(x for layer in self._layers for x in layer._outputs)]

    # Inputs and outputs

    @property
    def num_inputs(self) -> int:
        return len(self._inputs)

    @property
    def num_outputs(self) -> int:
        return len(self._outputs)

    def get_input(self, index: int) -> ITensor | None:
        return self._inputs[index] if index in range(self.num_inputs) else None

    def get_output(self, index: int) -> ITensor | None:
        return self._outputs[index] if index in range(self.num_outputs) else None

    @failing_with(None)
    def add_input(self, name: str, dtype: int, shape: Iterable[int]) -> ITensor:
        if not name or any(x.name == name for x in self._inputs):
            raise InputError(f"each input needs a name of its own, and {name!r} is not one")
        self._inputs.append(tensor := ITensor(self, name, None))
        tensor.dtype, tensor.shape = dtype, shape
        return tensor

    @failing_with(None)
    def remove_tensor(self, tensor: ITensor) -> None:
        if tensor not in self._inputs or any(tensor in x._sources() for x in self._layers):
            raise InputError(f"{tensor.name!r} is not an input that no layer uses")
        self._inputs.remove(tensor)
        self._changed()

    def mark_output(self, tensor: ITensor) -> None:
        self._mark(self._outputs, tensor)

    def unmark_output(self, tensor: ITensor) -> None:
        self._outputs = [x for x in self._outputs if x is not tensor]

    def mark_output_for_shapes(self, tensor: ITensor) -> bool:
        return bool(self._mark(self._outputs, tensor))

    def unmark_output_for_shapes(self, tensor: ITensor) -> bool:
        self.unmark_output(tensor)
        return True

    def mark_debug(self, tensor: ITensor) -> bool:
        return bool(self._mark(self._debug, tensor))

    def unmark_debug(self, tensor: ITensor) -> bool:
        self._debug = [x for x in self._debug if x is not tensor]
        return True

    def is_debug_tensor(self, tensor: ITensor) -> bool:
        return tensor in self._debug

    def mark_unfused_tensors_as_debug_tensors(self) -> bool:
        self._debugs_unfused = True
        return True

    def unmark_unfused_tensors_as_debug_tensors(self) -> bool:
        self._debugs_unfused = False
        return True

    @failing_with(False)
    def _mark(self, marked: list[ITensor], tensor: ITensor) -> bool:
        if tensor._network is not self or tensor.is_network_input:
            raise InputError(
                f"{tensor.name!r} is not the output of one of this network's layers",
                hint="pass an input through add_identity first",
            )
        if tensor not in marked:
            marked.append(tensor)
        return True

    # Weights. All can be refitted, whether or not they are marked.

    def set_weights_name(self, weights: Any, name: str) -> bool:
        self._weight_names.append((Weights.of(weights), name))
        return True

    def mark_weights_refittable(self, name: str) -> bool:
        self._refittable.add(name)
        return True

    def unmark_weights_refittable(self, name: str) -> bool:
        self._refittable.discard(name)
        return True

    def are_weights_marked_refittable(self, name: str) -> bool:
        return name in self._refittable

    def _name_of(self, weights: Weights) -> str | None:
        """The name from `set_weights_name`. As in TensorRT, weights are known by their memory."""
        names = (
            name
            for known, name in reversed(self._weight_names)
            if known.size == weights.size and np.may_share_memory(known.numpy(), weights.numpy())
        )
        return next(names, None)

    # Types

    def _opsets(self) -> dict[str, int]:
        parsed = self._parsed_opsets.get("", OPSET)
        return {**self._parsed_opsets, "": max(parsed, OPSET) if self._has_own_layers else parsed}

    def _changed(self, layer: ILayer | None = None) -> None:
        """Forget the types found so far, unless the change is to a layer not yet written."""
        if self._writer and (layer is None or layer in self._writer.nodes):
            self._writer = None

    def _current(self) -> OnnxWriter:
        self._writer = self._writer or OnnxWriter(self)
        return self._writer

    def _type_of(self, tensor: ITensor) -> TensorType | None:
        try:
            return self._current().inference.type_of(self._current().value_of(tensor))
        except Error as error:
            self._writer = None  # The client may yet mend that layer, or never use it.
            self._report(error)
            return None

    @failing_with(False)
    def _decides_shapes(self, tensor: ITensor) -> bool:
        writer = self._current()
        writer.add(self._outputs)
        return writer.inference.decides_shapes(writer.inputs[tensor])
