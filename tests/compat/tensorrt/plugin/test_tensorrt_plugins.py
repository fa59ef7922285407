"""Plugins that are written against TensorRT's names."""

import importlib
import sys

import numpy as np
import pytest

import tempra
from compat.tensorrt.client import Client, infer, noise
from support.commands import read_npz, succeed
from tempra.compat import tensorrt as trt


@pytest.fixture
def written(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt", trt)
    monkeypatch.setitem(sys.modules, "tensorrt.plugin", trt.plugin)
    return importlib.import_module("compat.tensorrt.plugin.sample_plugins")


def test_plugins_survive_build_save_and_load_in_another_process(written, tmp_path):
    client = Client(
        "g (float[n,3] x) => (float[n,6] parsed3, float[n,9] parsed2) "
        "{ parsed3 = RepeatV3 <times = 2> (x) parsed2 = RepeatV2 <times = 3> (x) }"
    )
    network, x, limits = client.network, noise(2, 3), np.float32([0, -1, 0.5])
    client.profile(x=[(1, 3), (2, 3), (4, 3)])
    given, fields = network.get_input(0), [trt.PluginField("times", np.int32([4]))]
    creator = trt.get_plugin_registry().get_plugin_creator("RepeatV2", "1", "")
    client.mark("added2", network.add_plugin_v2([given], creator.create_plugin("r", fields)))
    client.mark("added3", network.add_plugin_v3([given], [], written.RepeatV3(5)))
    client.mark(
        "above", network.add_plugin(trt.plugin.op.sample.above(given, limits, label="text"))
    )
    shapes = [network.get_output(n).shape for n in range(5)]
    assert shapes == [(-1, 6), (-1, 9), (-1, 12), (-1, 15), (-1,)], client.log.errors
    (tmp_path / "plan").write_bytes(client.engine().serialize())
    np.save(tmp_path / "x.npy", x)
    succeed("compat", sys.executable, written.__file__, tmp_path)
    results = read_npz(tmp_path / "outputs.npz")
    for times, name in enumerate(("parsed3", "parsed2", "added2", "added3"), 2):
        np.testing.assert_array_equal(results[name], np.tile(x, times))
    np.testing.assert_array_equal(results["above"], x[x > limits])


def test_the_base_classes_answer_as_tensorrts_do(written, caplog):
    old, new = written.RepeatV2(12), written.RepeatV3(2)
    assert old.serialization_size == len("12")
    assert old.get_output_data_type(0, [trt.float16]) == trt.float16
    with pytest.raises(AttributeError, match="implicit batches, so use enqueue"):
        old.execute_async(1, [], [], 0, 0)
    build = new.get_capability_interface(trt.PluginCapabilityType.BUILD)
    assert isinstance(build, trt.IPluginCapability)
    assert trt.IPluginV3OneBuildV2().interface_info == trt.InterfaceInfo("PLUGIN_V3ONE_BUILD", 2, 0)
    build.metadata_string = "repeats"
    assert "metadata_string is ignored" in caplog.text


def test_a_misspelt_field_does_not_leave_the_default():
    creator = trt.get_plugin_registry().get_plugin_creator("EfficientNMS_TRT", "1")
    with pytest.raises(tempra.Error, match="Use 'iou_threshold'"):
        creator.create_plugin("nms", [trt.PluginField("iou_treshold", np.float32([0.1]))])


def test_a_standard_plugin_is_added_by_its_creator():
    client, registry = Client(), trt.get_plugin_registry()
    assert "EfficientNMS_TRT" in [x.name for x in registry.plugin_creator_list]
    settings = {"score_threshold": [0.1], "iou_threshold": [0.5], "max_output_boxes": [3]}
    fields = [trt.PluginField(name, np.array(x)) for name, x in settings.items()]
    plugin = registry.get_plugin_creator("EfficientNMS_TRT", "1").create_plugin("nms", fields)
    boxes = np.float32([[[0, 0, 2, 2], [0, 0, 2, 2.1], [5, 5, 6, 6]]])
    scores = np.float32([[[0.75], [0.875], [0.5]]])
    inputs = [client.constant(boxes), client.network.add_input("s", trt.float32, scores.shape)]
    layer = client.network.add_plugin_v2(inputs, plugin)
    client.mark("count", layer, 0)
    client.mark("scores", layer, 2)
    results = infer(client.engine(), s=scores)
    assert (results["count"].item(), results["scores"][0, :2].tolist()) == (2, [0.875, 0.5])


def test_a_resource_is_shared_until_its_last_user_releases_it():
    class Handle(trt.IPluginResource):
        def clone(self):
            events.append("made")
            return Handle()

        def release(self):
            events.append("released")

    registry, events = trt.get_plugin_registry(), []
    first, second = (registry.acquire_plugin_resource("key", Handle()) for _ in range(2))
    assert (first is second, registry.release_plugin_resource("key"), events[:]) == (
        True,
        0,
        ["made"],
    )
    assert [registry.release_plugin_resource("key") for _ in range(2)] == [0, -1]
    assert events == ["made", "released"]
