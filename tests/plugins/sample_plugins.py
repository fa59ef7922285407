"""Plugins of every kind that needs its code at load. Tests load this file as `--plugins` would."""

import struct

import numpy as np

import tempra
from tempra import plugins
from tempra.plugins import DataType, DimsExprs, PluginField, PluginFieldType, Spec


@plugins.function("Sorted", outputs=lambda x, *, keep: Spec((x.shape[0], keep), x.dtype))
def sorted_rows(x, *, keep: int, order: str = "up", offsets: np.ndarray | None = None):
    rows = np.sort(x, 1)[:, :: 1 if order == "up" else -1][:, :keep]
    return rows if offsets is None else rows + offsets


@plugins.function("Positive", outputs=lambda x: [Spec([None], x.dtype), Spec([], "int64")])
def positive(x):
    return x[x > 0], (x > 0).sum()


@plugins.function("Copied", devices=["cpu", "cuda"])
def copied(x):
    result = tempra.Tensor(x.shape, x.dtype, str(x.device))
    tempra.copy(result, x)
    return result


def tensor_at(address, desc):
    return tempra.Tensor(desc.dims, desc.type.dtype, desc.device, address=address)


def read(address, desc, stream):
    """These plugins compute with NumPy on either device, in the order of the stream."""
    array = np.empty(desc.dims, desc.type.dtype)
    _copy(array, tensor_at(address, desc), desc.device, stream)
    return array


def write(address, desc, stream, array):
    array = np.asarray(array, desc.type.dtype, order="C")
    target = tempra.Tensor(array.shape, array.dtype, desc.device, address=address)
    _copy(target, array, desc.device, stream)


def _copy(target, source, device, stream):
    tempra.copy(target, source, stream=stream if device == "cuda" else None)
    if device == "cuda":
        from cuda.bindings import driver

        driver.cuStreamSynchronize(stream)


class V3(plugins.PluginV3, plugins.PluginV3Core, plugins.PluginV3Build, plugins.PluginV3Runtime):
    def __init__(self, fields):
        self.fields = fields
        vars(self).update({field.name: field.data for field in fields})

    def supports_format_combination(self, pos, in_out, num_inputs):
        return True

    def get_fields_to_serialize(self):
        return self.fields


def register(plugin, *field_names, devices=("cpu", "cuda")):
    class Creator(plugins.CreatorV3):
        def create_plugin(self, name, fields, phase):
            return plugin(fields)

    creator = Creator()
    creator.name, creator.devices = plugin.__name__, devices
    creator.field_names = plugins.PluginFieldCollection(map(PluginField, field_names))
    plugins.get_plugin_registry().register_creator(creator)


class WrapPad(V3):
    """Pads the first axis round the circle, by way of its workspace. It takes only FLOAT."""

    def get_output_shapes(self, inputs, shape_inputs, expr_builder):
        shape, extra = DimsExprs(inputs[0]), expr_builder.constant(self.pads.sum())
        shape[0] = expr_builder.operation(plugins.DimensionOperation.SUM, shape[0], extra)
        return [shape]

    def supports_format_combination(self, pos, in_out, num_inputs):
        return in_out[pos].desc.type == DataType.FLOAT

    def get_workspace_size(self, inp, out):
        return 4 * np.prod(out[0].max)

    def enqueue(self, input_desc, output_desc, inputs, outputs, workspace, stream):
        padded = np.pad(read(inputs[0], input_desc[0], stream), [self.pads, (0, 0)], "wrap")
        write(workspace, output_desc[0], stream, padded)
        write(outputs[0], output_desc[0], stream, read(workspace, output_desc[0], stream))


class HostWrapPad(WrapPad):
    pass


class Above(V3):
    """The coordinates of the elements above a limit, and their number."""

    num_outputs = 2

    def get_output_data_types(self, input_types):
        return [DataType.INT32, DataType.INT32]

    def get_output_shapes(self, inputs, shape_inputs, expr_builder):
        rows, columns = inputs[0]
        count = expr_builder.declare_size_tensor(1, rows * columns // 2, rows * columns)
        return [DimsExprs([2, count]), DimsExprs(0)]

    def enqueue(self, input_desc, output_desc, inputs, outputs, workspace, stream):
        found = np.nonzero(read(inputs[0], input_desc[0], stream) > self.limit)
        write(outputs[0], output_desc[0], stream, found)
        write(outputs[1], output_desc[1], stream, len(found[0]))


class Resized(V3):
    """Its second input is a shape input."""

    def get_output_shapes(self, inputs, shape_inputs, expr_builder):
        return shape_inputs

    def enqueue(self, input_desc, output_desc, inputs, outputs, workspace, stream):
        (x,) = (read(*pair, stream) for pair in zip(inputs, input_desc, strict=True))
        write(outputs[0], output_desc[0], stream, np.resize(x, output_desc[0].dims))


class Doubled(V3):
    def get_aliased_input(self, output_index):
        return 0

    def enqueue(self, input_desc, output_desc, inputs, outputs, workspace, stream):
        write(inputs[0], input_desc[0], stream, 2 * read(inputs[0], input_desc[0], stream))


register(WrapPad, "pads")
register(HostWrapPad, "pads", devices=["cpu"])
register(Above, "limit")
register(Resized)
register(Doubled)


class Twice(plugins.PluginV2):
    """The input, and then the input times a gain, along the first axis."""

    plugin_type = "Twice"

    def __init__(self, gain):
        self.gain = gain

    def get_output_dimensions(self, output_index, inputs, expr_builder):
        return DimsExprs([2 * inputs[0][0], *inputs[0][1:]])

    def supports_format_combination(self, pos, in_out, num_inputs):
        return in_out[pos].format == plugins.TensorFormat.LINEAR

    def serialize(self):
        return struct.pack("f", self.gain)

    def enqueue(self, input_desc, output_desc, inputs, outputs, workspace, stream):
        x = read(inputs[0], input_desc[0], stream)
        write(outputs[0], output_desc[0], stream, np.concatenate([x, x * self.gain]))


class TwiceCreator(plugins.CreatorV2):
    name, devices, plugin = "Twice", ("cpu", "cuda"), Twice
    field_names = (PluginField("gain", None, PluginFieldType.FLOAT32),)

    def create_plugin(self, name, fields):
        return self.plugin(fields[0].data.item())

    def deserialize_plugin(self, name, data):
        return self.plugin(*struct.unpack("f", data))


plugins.get_plugin_registry().register_creator(TwiceCreator())
