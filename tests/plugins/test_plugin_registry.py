"""Fields, the registry, and the ways to fill it."""

import ml_dtypes
import numpy as np
import pytest
from plugin_models import python

import tempra
from tempra import plugins
from tempra.plugins import PluginField, PluginFieldCollection, PluginFieldType

# In the order of TensorRT's values.
ELEMENTS = {
    "FLOAT16": np.float16, "FLOAT32": np.float32, "FLOAT64": np.float64, "INT8": np.int8,
    "INT16": np.int16, "INT32": np.int32, "CHAR": np.int8, "DIMS": np.int64, "UNKNOWN": np.uint8,
    "BF16": ml_dtypes.bfloat16, "INT64": np.int64, "FP8": ml_dtypes.float8_e4m3fn,
    "INT4": ml_dtypes.int4, "FP4": ml_dtypes.float4_e2m1fn,
}  # fmt: skip


# Names may be added, and never changed.
PUBLIC = """CreatorV2 CreatorV3 DataType DimensionExpr DimensionOperation DimsExprs
    DynamicPluginTensorDesc Phase PluginCapabilityType PluginError PluginField PluginFieldCollection
    PluginFieldType PluginTensorDesc PluginV2 PluginV3 PluginV3Build PluginV3Core PluginV3Runtime
    Spec TensorFormat cdiv function fused get_plugin_registry include_folder kernel launch load
    ops"""


def test_the_public_names_are_what_was_released():
    assert plugins.__all__ == PUBLIC.split()


def test_field_types_have_tensorrts_values():
    assert [(x.name, x.value) for x in PluginFieldType] == [(x, n) for n, x in enumerate(ELEMENTS)]


@pytest.mark.parametrize("kind", PluginFieldType, ids=lambda kind: kind.name)
def test_data_of_every_type_reads_back_and_survives_storing(kind):
    given = np.array([[1, 2, 3], [4, 0, 6]]).astype(ELEMENTS[kind.name])
    field = PluginField("f", given, kind)
    expected, given[0, 0] = given.copy() if kind.name == "DIMS" else given.flatten(), 0
    for x in (field, PluginField.restored(*field.stored())):
        assert (x.name, x.type, x.size, x.data.dtype) == ("f", kind, len(expected), given.dtype)
        assert x.data.tolist() == expected.tolist()


@pytest.mark.parametrize(
    ("arguments", "kind", "size", "data"),
    [
        ((), "UNKNOWN", 0, b""),
        (("f", None, PluginFieldType.FLOAT32), "FLOAT32", 0, b""),
        (("f", "héllo"), "CHAR", 6, "héllo".encode()),
        (("f", b"\0\1\2"), "UNKNOWN", 3, b"\0\1\2"),
        (("f", np.float16([1, 2])), "FLOAT16", 2, b"\0\x3c\0\x40"),
        (("f", np.array([1], ml_dtypes.bfloat16)), "BF16", 1, b"\x80\x3f"),
        (("f", 3, PluginFieldType.INT16), "INT16", 1, b"\3\0"),
        (("f", [2, 3], PluginFieldType.DIMS), "DIMS", 1, np.int64([2, 3]).tobytes()),
    ],
)
def test_a_field_takes_plain_values(arguments, kind, size, data):
    field = PluginField(*arguments)
    assert (field.type.name, field.size, field.data.tobytes()) == (kind, size, data)


@pytest.mark.parametrize(
    ("data", "kind"),
    [([8], "INT4"), ([1.5], "INT32"), ("1", "FLOAT32"), (b"123", "INT16"), ([1] * 9, "DIMS")],
)
def test_a_field_refuses_what_it_would_change(data, kind):
    with pytest.raises(tempra.Error, match=f"field 'f' cannot hold that as {kind}"):
        PluginField("f", data, PluginFieldType[kind])


def test_a_collection_is_a_mutable_sequence_of_fields():
    a, b, c, d = map(PluginField, "abcd")
    fields = PluginFieldCollection(iter([a]))
    copy = PluginFieldCollection(fields)
    fields.append(b)
    fields.extend([c])
    fields.insert(0, d)
    assert (list(fields), list(fields[1:3]), list(copy)) == ([d, a, b, c], [a, b], [a])
    assert (fields.pop(), fields.pop(0), len(fields)) == (c, d, 2)
    with pytest.raises(tempra.Error, match="only PluginField"):
        fields[0] = "a"
    fields.clear()
    assert list(fields) == list(PluginFieldCollection()) == []


def test_creators_are_found_by_name_version_and_namespace():
    class Creator(plugins.CreatorV3):
        name, plugin_version = "Thing", "3"

    registry, first, second = plugins.get_plugin_registry(), Creator(), Creator()
    assert registry.register_creator(first)
    assert not registry.register_creator(second)
    assert registry.register_creator(second, "other")
    assert registry.get_creator("Thing", "3") is first
    assert registry.get_plugin_creator("Thing", "3", "other") is second
    assert registry.get_creator("Thing") is registry.get_creator("thing", "3") is None
    assert registry.deregister_creator(first)
    assert not registry.deregister_creator(first)
    assert [x for x in registry.plugin_creator_list if x.name == "Thing"] == [second]
    with pytest.raises(tempra.Error, match="not an instance"):
        registry.register_creator(Creator)


def test_a_function_that_is_defined_again_replaces_itself():
    for step in (1, 2):

        @plugins.fused("Step")
        def add(x, *, by: "tuple[int, ...] | None" = (step,)):
            return x + by[0]

    assert plugins.get_plugin_registry().get_creator("Step").function is add


MODULE = """
from tempra import plugins
print("ran")
plugins.fused("Mine")(lambda x: x)
"""


@pytest.mark.parametrize("as_module", [False, True])
def test_a_file_or_a_module_is_run_once(as_module, tmp_path, monkeypatch, capsys):
    (path := tmp_path / "my_own_plugins.py").write_text(MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    for _ in range(2):
        plugins.load(path.stem if as_module else path)
    assert capsys.readouterr().out == "ran\n"
    assert plugins.get_plugin_registry().get_creator("Mine")


def test_what_cannot_be_loaded_is_named(tmp_path):
    (broken := tmp_path / "broken.py").write_text("def (")
    for source, message in [
        (broken, "broken.py: it raised SyntaxError"),
        (tmp_path / "absent.py", "absent.py: there is no such file"),
        (tmp_path, "no such file"),
        ("no_such_module", "No module named 'no_such_module'"),
        (tmp_path / "absent.so", "absent.so: cannot load the library"),
    ]:
        with pytest.raises(tempra.Error, match=message):
            plugins.load(source)


def test_a_package_registers_through_its_entry_point(tmp_path):
    (tmp_path / "packaged.py").write_text(MODULE)
    (info := tmp_path / "packaged-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: packaged\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[tempra.plugins]\nbroken = absent\nmine = packaged\n")
    script = (
        "from tempra import plugins; print(plugins.get_plugin_registry().get_creator('Mine').name)"
    )
    assert python(script, path=[tmp_path]) == "ran\nMine\n"
