"""Parting a model's graph from its weights."""

import numpy as np
import onnx
import onnx.parser
import pytest

import tempra
from support.cases import Case, f32, i64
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
