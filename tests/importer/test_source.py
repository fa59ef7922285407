"""Parting a model's graph from its weights."""

import numpy as np
import onnx
import onnx.parser
import pytest

import tempra
from support.cases import Case, build, f32, i64
from tempra.importer.source import flat_model, read_source

BRANCHES = """<ir_version: 10, opset_import: ["": 21]>
g (bool c, float[2] x) => (float[2] y, float[2] z) {
    y = If(c) <then_branch = t () => (float[2] a) <float[2] w = {1, 2}> { a = Add(x, w) },
               else_branch = e () => (float[2] w) <float[2] w = {3, 4}> { }>
    z = If(c) <then_branch = t () => (float[2] w) { w = Neg(x) },
               else_branch = e () => (float[2] b) <float[2] only = {5, 6}> { b = Mul(x, only) }>
}"""


@pytest.mark.parametrize("external", [False, True])
def test_the_weights_of_subgraphs_are_parted_under_names_of_their_own(external, tmp_path):
    model = onnx.parser.parse_model(BRANCHES)
    for tensor in (t for n in model.graph.node for a in n.attribute for t in a.g.initializer):
        tensor.CopyFrom(onnx.numpy_helper.from_array(np.float32(tensor.float_data), tensor.name))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=external, size_threshold=0)
    source = read_source(tmp_path / "m.onnx")
    branches = list(flat_model(source).graph.subgraphs())
    assert not any(branch.initializers for branch in branches)
    read = [x.name for branch in branches for x in branch[0].inputs if x.name != "x"]
    assert [source.weights[name].tolist() for name in read] == [[1, 2], [3, 4], [5, 6]]
    assert "only" in read
    assert "w" not in read


def with_external_table(rows, location, offset=0):
    model = Case("Gather(table, at)", at=i64[1], table=f32[1, 4].weight).model()
    (table,) = model.graph.initializer
    onnx.external_data_helper.set_external_data(table, location, offset, 16 * rows)
    table.ClearField("raw_data")
    table.dims[0] = rows
    return model.SerializeToString()


def test_weights_may_lie_beyond_four_gigabytes(tmp_path):
    (tmp_path / "m.onnx").write_bytes(with_external_table(1, "data", offset=2**32 + 64))
    with (tmp_path / "data").open("wb") as sparse:
        sparse.seek(2**32 + 64)
        sparse.write(np.float32([1, 2, 3, 4]).tobytes())
    assert read_source(tmp_path / "m.onnx").weights["table"].tolist() == [[1, 2, 3, 4]]


def test_links_into_a_download_cache_are_followed_but_no_others(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    blobs.mkdir(), snapshot.mkdir()
    (blobs / "1").write_bytes(with_external_table(1, "data"))
    for path in (blobs / "2", tmp_path / "private"):
        path.write_bytes(np.float32([1, 2, 3, 4]).tobytes())
    (snapshot / "m.onnx").symlink_to("../blobs/1")
    (snapshot / "data").symlink_to("../blobs/2")
    assert read_source(snapshot / "m.onnx").weights["table"].tolist() == [[1, 2, 3, 4]]
    (snapshot / "data").unlink()
    (snapshot / "data").symlink_to("../private")
    with pytest.raises(tempra.Error, match="initializer 'table': cannot read its data from 'data'"):
        read_source(snapshot / "m.onnx")


@pytest.mark.parametrize("as_coordinates", [False, True])
@pytest.mark.parametrize("as_constant", [False, True])
def test_sparse_weights_are_made_dense(as_coordinates, as_constant):
    dense = np.float32([[0, 2, 0], [3, 0, 4]])
    places = np.argwhere(dense) if as_coordinates else np.flatnonzero(dense)
    values, indices = map(onnx.numpy_helper.from_array, (dense[dense != 0], places), ("w", "at"))
    sparse = onnx.helper.make_sparse_tensor(values, indices, dense.shape)
    model = Case("Add(x, w)", x=f32[3]).model()
    if as_constant:
        model.graph.node.insert(
            0, onnx.helper.make_node("Constant", [], ["w"], sparse_value=sparse)
        )
    else:
        model.graph.sparse_initializer.append(sparse)
    assert (build(model, "cpu").run({"x": np.ones(3, np.float32)})["y"] == dense + 1).all()
    stored = model.graph.node[0].attribute[0].sparse_tensor if as_constant else None
    (stored or model.graph.sparse_initializer[0]).dims[0] = 1
    with pytest.raises(tempra.Error, match=r"sparse indices do not fit \[1, 3\]"):
        build(model, "cpu")


def test_a_model_without_standard_operators_needs_no_default_opset():
    model = Case("com.microsoft.QuickGelu<alpha=0.0>(x)", x=f32[2]).model()
    model.opset_import[0].domain, model.opset_import[0].version = "com.microsoft", 1
    assert build(model, "cpu").run({"x": [2, 4]})["y"].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("graph", "named"),
    [
        (
            "(float[1,2] x) => (seq(map(int64, float)) y) { y = ai.onnx.ml.ZipMap(x) }",
            r"maps \('y'\) and operators of ai.onnx.ml \('ZipMap'\)",
        ),
        ("(string[1] x) => (string[1] y) { y = Identity(x) }", r"strings \('x', 'y'\)"),
        ("(float[1,2] x) => (float[1,2] y) { y = ai.onnx.ml.Scaler(x) }", "ai.onnx.ml.Scaler"),
    ],
)
def test_what_is_left_out_on_purpose_is_refused_plainly(graph, named):
    header = '<ir_version: 10, opset_import: ["": 21, "ai.onnx.ml": 1]> g '
    with pytest.raises(tempra.Error, match=named) as refusal:
        build(onnx.parser.parse_model(header + graph), "cpu")
    assert "leaves out strings, maps and ai.onnx.ml" in refusal.value.hint


def test_a_missing_operator_is_named_once():
    lines = ";".join(f"x{n + 1} = Unheard(x{n})" for n in range(36))
    with pytest.raises(tempra.Error, match="Unheard 'node0' and 35 more") as refusal:
        build(Case(f"{lines}; Unknown(x36)", x0=f32[2]).model(), "cpu")
    assert len(refusal.value.message.splitlines()) == 3
