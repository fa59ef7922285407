"""The base class of layers. Each subclass writes its ONNX nodes in `_emit`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from tempra.compat.tensorrt.foundation.enums import DataType
from tempra.compat.tensorrt.network.tensors import ITensor
from tempra.errors import InputError

if TYPE_CHECKING:
    import onnx_ir as ir

    from tempra.compat.tensorrt.network.definition import INetworkDefinition


class Setting:
    """An attribute of one kind of layer. The default may be a function of the layer."""

    def __init__(self, default: Any = None, convert: Callable[[Any], Any] = lambda x: x) -> None:
        self._default, self._convert = default, convert

    def __set_name__(self, owner: type, name: str) -> None:
        # One setting may be bound to several names, such as `stride_nd` and its older `stride`.
        self._name = vars(self).get("_name", name)

    def __get__(self, layer: ILayer | None, owner: type) -> Any:
        if layer is None:
            return self
        if self._name in layer._settings:
            return layer._settings[self._name]
        if layer._node is not None:
            raise AttributeError(f"a parsed layer has `onnx_attributes`, and no `{self._name}`")
        return self._default(layer) if callable(self._default) else self._default

    def __set__(self, layer: ILayer, value: Any) -> None:
        if layer._node is not None:
            raise AttributeError(f"`{self._name}` of a parsed layer is fixed: edit the ONNX model")
        layer._settings[self._name] = self._convert(value)
        layer._network._changed(layer)


class ILayer:
    KIND: Any = None
    MOST_INPUTS = 0  # Set where `set_input` can give it more inputs than it is made with.
    OUTPUTS = 1
    TYPED_BY_OUTPUT = False  # Whether `set_output_type` decides the type of its result.

    name = metadata = ""
    num_ranks = property(lambda self: 1)  # An engine runs on one device.
    _node: ir.Node | None = None  # Only a parsed layer has one.
    _precision: Any = None

    def __init__(
        self, network: INetworkDefinition, inputs: Sequence[ITensor | None], **settings: Any
    ) -> None:
        self._network, self._inputs, self._type = network, list(inputs), self.KIND
        self._settings: dict[str, Any] = {}
        self._output_types: dict[int, Any] = {}
        self._number = network.num_layers
        kind = type(self).__name__.removeprefix("I").removesuffix("Layer")
        self.name = f"(Unnamed Layer* {self._number}) [{kind}]"
        for name, value in settings.items():
            setattr(self, name, value)
        suffixes = [f"_{n + 1}" for n in range(self.OUTPUTS)] if self.OUTPUTS != 1 else [""]
        self._outputs = [ITensor(network, f"{self.name}_output{x}", self) for x in suffixes]

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}>"

    def __setattr__(self, name: str, value: Any) -> None:
        """Refuse an unknown setting, which would otherwise seem to have taken effect."""
        if not name.startswith("_") and not hasattr(type(self), name):
            raise AttributeError(f"{type(self).__name__} has no setting {name!r} in Tempra")
        super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        """Only the settings that can be read, since Polygraphy prints every name listed here."""
        shown = dir(type(self)) if self._node is None else dir(ILayer)
        own = () if self._node is None else ("onnx_operator", "onnx_attributes", *self._settings)
        return [name for name in {*shown, *own} if name[0].islower()]

    def __getattr__(self, name: str) -> Any:
        if self._node is not None and name == "onnx_operator":
            return self._node.op_type
        if self._node is not None and name == "onnx_attributes":
            return {name: x.value for name, x in self._node.attributes.items()}
        return object.__getattribute__(self, name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ILayer) and vars(self) is vars(other)

    def __hash__(self) -> int:
        return id(vars(self))

    def _as_base(self) -> ILayer:
        """A plain `ILayer` that shares this one's state, as TensorRT's `get_layer` gives.

        Its `type` is the layer type, which some subclasses hide behind a setting of that name.
        Clients then assign its `__class__` to reach the settings.
        """
        view = ILayer.__new__(ILayer)
        view.__dict__ = vars(self)
        return view

    @property
    def type(self) -> Any:
        return self._type

    @property
    def num_inputs(self) -> int:
        return len(self._inputs)

    @property
    def num_outputs(self) -> int:
        return len(self._outputs)

    def get_input(self, index: int) -> ITensor | None:
        return self._inputs[index] if 0 <= index < len(self._inputs) else None

    def get_output(self, index: int) -> ITensor | None:
        return self._outputs[index] if 0 <= index < len(self._outputs) else None

    def set_input(self, index: int, tensor: ITensor) -> None:
        most = max(len(self._inputs), self._network._layers[self._number].MOST_INPUTS)
        if index not in range(most):
            self._network._report(InputError(f"layer {self.name!r} has no input {index}"))
            return
        self._inputs += [None] * (index + 1 - len(self._inputs))
        self._inputs[index] = tensor
        self._network._changed(self)

    @property
    def precision(self) -> Any:
        return self._precision or DataType.FLOAT

    @precision.setter
    def precision(self, precision: int) -> None:
        self._precision = DataType(precision)

    @property
    def precision_is_set(self) -> bool:
        return self._precision is not None

    def reset_precision(self) -> None:
        self._precision = None

    def get_output_type(self, index: int) -> Any:
        return self._output_types.get(index) or self._outputs[index].dtype

    def set_output_type(self, index: int, dtype: int) -> None:
        self._output_types[index] = DataType(dtype)
        self._network._changed(self)

    def output_type_is_set(self, index: int) -> bool:
        return index in self._output_types

    def reset_output_type(self, index: int) -> None:
        self._output_types.pop(index, None)
        self._network._changed(self)

    def _sources(self) -> list[ITensor]:
        """The tensors that must be written before this layer can be."""
        return [x for x in self._inputs if x is not None]

    # It takes the writer and a value for each input, and gives a value for each output.
    _emit: Callable[..., Any]


def axes_in(mask: int) -> list[int]:
    return [axis for axis in range(int(mask).bit_length()) if mask >> axis & 1]


def only_axis_in(mask: int) -> int:
    if len(axes := axes_in(mask)) != 1:
        raise InputError(f"`axes` is {mask}, and must have one bit set", hint="write 1 << axis")
    return axes[0]


def channel_axis(layer: ILayer) -> int:
    """TensorRT's default axis: the third from the end."""
    return max(len(layer._sources()[0].shape) - 3, 0)
