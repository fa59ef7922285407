"""Parting a model's graph from its weights."""

import numpy as np
import onnx
import onnx.parser
import pytest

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
