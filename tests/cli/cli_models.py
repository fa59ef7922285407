"""Small models for the commands' tests."""

import numpy as np
import onnx

from support.commands import model_of

# Three kernels, of which the first holds `product` only in registers.
NETWORK = """
network (float[batch, 3] x) => (float[batch, 2] y, float[batch, 3] magnitude)
<float[3, 2] first = {1, 2, 3, 4, 5, 6}, float[2] bias = {-1, 1}, float[2, 2] second = {1, 0, 2, 1}>
{
    [widen] product = MatMul(x, first)
    [shift] hidden = Add(product, bias)
    [mix] y = MatMul(hidden, second)
    [size] magnitude = Abs(x)
}"""
X = np.linspace(-1, 1, 15, dtype=np.float32).reshape(5, 3)

ODD_NAMES = [
    *("file", "allow_pickle", "/layers.0/out:0", "[bold]x[/red]", ":smile:", "long" * 40, "a=b,c"),
    *("</script><script>window.broken=1</script>", '"><img/src=x/onerror="window.broken=1">'),
    *("<!--", "{{facts}}", "&amp;'\\"),
]


def hidden(x):
    return x @ np.arange(1, 7, dtype=np.float32).reshape(3, 2) + np.float32([-1, 1])


def network(x):
    return {"y": hidden(x) @ np.float32([[1, 0], [2, 1]]), "magnitude": np.abs(x)}


def write_named(path, inputs, outputs):
    """Each output is the negated sum of the inputs, from a node of the same name."""

    def tensor(name):
        return onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [f"n:{name}", 2])

    nodes = [onnx.helper.make_node("Sum", inputs, ["sum"])]
    nodes += [onnx.helper.make_node("Neg", ["sum"], [name], name) for name in outputs]
    model = model_of(NETWORK)
    model.graph.CopyFrom(
        onnx.helper.make_graph(nodes, outputs[-1], [*map(tensor, inputs)], [*map(tensor, outputs)])
    )
    onnx.save(model, path)
    return path
