"""The ONNX parser, and the networks that it makes."""

import onnx
import pytest

from compat.tensorrt.client import (
    SHAPES,
    Client,
    W,
    assert_dense,
    dense,
)
from support.commands import model_of


def test_a_parsed_network_keeps_its_names(client):
    assert [(x.type.name, x.get_output(0).name, x.get_output(0).shape) for x in client.network] == [
        ("CONSTANT", "w", (256, 256)),
        ("MATRIX_MULTIPLY", "h", (-1, 256)),
        ("ACTIVATION", "y", (-1, 256)),
    ]


@pytest.mark.parametrize(
    ("model", "code", "text"),
    [
        ("g (float[2] x) => (float[2] y) { a = Relu(x) y = Wave(a) }", "UNSUPPORTED_NODE", "Wave"),
        (
            "g (float[2] x, float[3] z) => (float[2] y) { a = Relu(x) y = Add(a, z) }",
            "INVALID_NODE",
            "Add",
        ),
        (None, "MODEL_DESERIALIZE_FAILED", "cannot parse"),
    ],
)
def test_the_parser_lists_its_errors(model, code, text):
    parser = Client().parser
    assert not parser.parse(model_of(model).SerializeToString() if model else b"\xff\xff")
    error = parser.get_error(0)
    assert (parser.num_errors, error.code().name, error.node()) == (1, code, 1 if model else -1)
    assert text in str(error)


def test_bytes_find_their_external_weights_beside_a_path(tmp_path):
    onnx.save(dense(), path := tmp_path / "dense.onnx", save_as_external_data=True)
    (client := Client()).profile(x=SHAPES)
    assert client.parser.parse(path.read_bytes(), str(path)), client.log.errors
    assert_dense(client.engine())


def test_a_model_is_cut_at_the_nodes_that_fail():
    def support(middle):
        text = (
            f"g (float[2] x) => (float[2] y) {{ a = Neg(x) b = Abs(a) c = {middle}(b) y = Exp(c) }}"
        )
        return Client().parser.supports_model(model_of(text).SerializeToString())

    assert support("Wave") == (False, [([0, 1], False), ([3], False)])
    assert support("Relu") == (True, [([0, 1, 2, 3], True)])


def test_an_initializer_is_loaded_from_memory():
    (client := Client()).profile(x=SHAPES)
    assert client.parser.load_model_proto(dense(0 * W).SerializeToString())
    assert not client.parser.load_initializer("v", W.ctypes.data, W.nbytes)
    assert client.parser.load_initializer("w", W.ctypes.data, W.nbytes)
    assert client.parser.parse_model_proto()
    assert_dense(client.engine())
