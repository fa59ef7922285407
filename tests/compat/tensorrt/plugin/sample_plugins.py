"""Plugins as they are written for TensorRT. Run as a script, it loads an engine and runs it."""

import json
import sys
from pathlib import Path

import numpy as np
import numpy.typing as npt
import tensorrt as trt
import tensorrt.plugin as trtp

import tempra
from compat.tensorrt.client import Log, infer, read
from tempra.compat.devices import current_device


def write(address, array):
    tempra.copy(tempra.Tensor(array.shape, array.dtype, current_device(), address=address), array)


class Repeating:
    """Repeats the last axis, in either interface."""

    def clone(self):
        twin = type(self)(0)
        twin.__dict__.update(self.__dict__)
        return twin

    def widened(self, shape, builder):
        result, times = trt.DimsExprs(shape), builder.constant(self.times)
        result[1] = builder.operation(trt.DimensionOperation.PROD, shape[1], times)
        return result

    def enqueue(self, input_desc, output_desc, inputs, outputs, workspace, stream):
        x = read(inputs[0], tuple(input_desc[0].dims), trt.nptype(input_desc[0].type))
        write(outputs[0], np.tile(x, self.times))


class RepeatV3(
    Repeating, trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuild, trt.IPluginV3OneRuntime
):
    def __init__(self, times):
        trt.IPluginV3.__init__(self)
        trt.IPluginV3OneBuild.__init__(self)
        self.plugin_name, self.plugin_version, self.plugin_namespace = "RepeatV3", "1", ""
        self.num_outputs, self.times = 1, times

    def get_output_shapes(self, inputs, shape_inputs, expr_builder):
        assert not inputs[0][0].is_size_tensor()
        return [self.widened(inputs[0], expr_builder)]

    def supports_format_combination(self, pos, in_out, num_inputs):
        desc = in_out[pos].desc
        return desc.format == trt.TensorFormat.LINEAR and desc.type == trt.DataType.FLOAT

    def get_fields_to_serialize(self):
        times = np.int32([self.times])
        return trt.PluginFieldCollection(
            [trt.PluginField("times", times, trt.PluginFieldType.INT32)]
        )


class RepeatV2(Repeating, trt.IPluginV2DynamicExt):
    def __init__(self, times):
        trt.IPluginV2DynamicExt.__init__(self)
        self.plugin_type, self.plugin_version, self.plugin_namespace = "RepeatV2", "1", ""
        self.num_outputs, self.times = 1, times

    def get_output_dimensions(self, output_index, inputs, expr_builder):
        return self.widened(inputs[0], expr_builder)

    def supports_format_combination(self, pos, in_out, num_inputs):
        return in_out[pos].type == trt.float32

    def serialize(self):
        return json.dumps(self.times)  # Text, as the plugins of NVIDIA's samples give.


FIELDS = trt.PluginFieldCollection(
    [trt.PluginField("times", np.array([]), trt.PluginFieldType.INT32)]
)


class CreatorV3(trt.IPluginCreatorV3One):
    name, field_names = "RepeatV3", FIELDS

    def create_plugin(self, name, fc, phase):
        return RepeatV3(int(fc[0].data[0]))


class CreatorV2(trt.IPluginCreator):
    name, field_names = "RepeatV2", FIELDS

    def create_plugin(self, name, fc):
        return RepeatV2(int(fc[0].data[0]))

    def deserialize_plugin(self, name, data):
        return RepeatV2(json.loads(data.decode()))


for creator in (CreatorV3(), CreatorV2()):
    trt.get_plugin_registry().register_creator(creator, "")


@trtp.register("sample::above")
def above(
    x: trtp.TensorDesc, limits: npt.NDArray[np.float32], label: str
) -> tuple[trtp.TensorDesc, trtp.TensorDesc]:
    most = x.shape_expr[0] * x.shape_expr[1]
    count = trtp.size_tensor(most // 2, most)
    return trtp.from_shape_expr((count.expr(),), dtype=x.dtype), count


@trtp.autotune("sample::above")
def above_choices(x, outputs):
    return [trtp.AutoTuneCombination("FP16|FP32, FP16|FP32, INT32", "CHW2|LINEAR", [7])]


@trtp.impl("sample::above")
def above_impl(x, limits, label, outputs, stream, tactic):
    assert (label, tactic) == ("text", 7)
    values = read(x.data_ptr, x.shape, trt.nptype(x.dtype))
    kept = values[values > limits]
    assert trtp.Shape(kept.shape).numel() == outputs[0].aliased(kept.shape).numel()
    write(outputs[0].data_ptr, kept)
    write(outputs[1].data_ptr, np.array(kept.size, np.int32))


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    engine = trt.Runtime(log := Log()).deserialize_cuda_engine((folder / "plan").read_bytes())
    assert engine, log.errors
    np.savez(folder / "outputs", **infer(engine, x=np.load(folder / "x.npy")))
