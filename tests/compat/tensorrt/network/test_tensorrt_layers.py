"""Networks built layer by layer, against NumPy's account of what TensorRT documents."""

import math

import numpy as np
import pytest

from compat.tensorrt.client import Client, infer, noise
from tempra.compat import tensorrt as trt

X, ERF = noise(2, 4, 5, 6), np.vectorize(math.erf)
KERNEL, BIAS, SMALL = noise(6, 2, 3, 2, seed=1), noise(6, seed=2), noise(1, 4, 1, 1, seed=3)


class Network(Client):
    """Each `expect` adds an output, so that one build serves many layers."""

    def __init__(self):
        super().__init__()
        self.x, self.expected = self.network.add_input("x", trt.float32, (-1, 4, 5, 6)), {}
        self.profile(x=[(1, 4, 5, 6), X.shape, X.shape])

    def add(self, kind, *arguments, **settings):
        layer = getattr(self.network, f"add_{kind}")(*arguments)
        for name, value in settings.items():
            setattr(layer, name, value)
        return layer

    def expect(self, name, layer, expected, index=0):
        self.mark(name, layer, index)
        self.expected[name], tensor = np.asarray(expected), layer.get_output(index)
        sizes = zip(tensor.shape, self.expected[name].shape, strict=True)
        assert all(said in (-1, size) for said, size in sizes), (name, self.log.errors)

    def check(self):
        results = infer(self.engine(), x=X)
        assert (list(results), self.log.errors) == (list(self.expected), [])
        for name, expected in self.expected.items():
            assert results[name].shape == expected.shape, name
            np.testing.assert_allclose(results[name], expected, 1e-4, 1e-5, err_msg=name)
        return results


@pytest.fixture
def net():
    return Network()


def windows(x, size, stride, before, after, fill=0.0):
    padded = np.pad(x, [(0, 0), (0, 0), *zip(before, after, strict=True)], constant_values=fill)
    view = np.lib.stride_tricks.sliding_window_view(padded, size, (2, 3))
    return view[:, :, :: stride[0], :: stride[1]]


def test_windows(net):
    spread = {"num_groups": 2, "stride_nd": (2, 1), "pre_padding": (1, 0), "post_padding": (0, 2)}
    patches = windows(X, (3, 2), (2, 1), (1, 0), (0, 2)).reshape(2, 2, 2, 2, 7, 3, 2)
    expected = np.einsum("ngchwij,gocij->ngohw", patches, KERNEL.reshape(2, 3, 2, 3, 2))
    layer = net.add("convolution_nd", net.x, 6, (3, 2), KERNEL.ravel(), BIAS, **spread)
    net.expect("convolution", layer, expected.reshape(2, 6, 2, 7) + BIAS[:, None, None])

    kernel = noise(4, 3, 2, 2)
    layer = net.add("deconvolution_nd", net.x, 3, (2, 2), trt.Weights(), stride_nd=(2, 2))
    layer.set_input(1, net.constant(kernel))
    net.expect("up", layer, np.einsum("nchw,coij->nohiwj", X, kernel).reshape(2, 3, 10, 12))

    patches = windows(X, (3, 3), (1, 1), (1, 1), (1, 1), np.nan)
    most, mean = np.nanmax(patches, (4, 5)), np.nanmean(patches, (4, 5))
    for name, kind, settings, expected in (
        ("max", "MAX", {}, most),
        ("mean", "AVERAGE", {}, mean),
        (
            "padded",
            "AVERAGE",
            {"average_count_excludes_padding": False},
            np.nansum(patches, (4, 5)) / 9,
        ),
        ("blend", "MAX_AVERAGE_BLEND", {"blend_factor": 0.25}, 0.75 * most + 0.25 * mean),
    ):
        layer = net.add("pooling_nd", net.x, trt.PoolingType[kind], (3, 3), **settings)
        layer.padding_nd = trt.DimsHW(1, 1)
        net.expect(name, layer, expected)
    for mode, before, after in (
        ("EXPLICIT_ROUND_UP", 0, 1),
        ("SAME_UPPER", 0, 1),
        ("SAME_LOWER", 1, 0),
    ):
        layer = net.add("pooling_nd", net.x, trt.PoolingType.MAX, (2, 2), stride_nd=(2, 2))
        layer.padding_mode = trt.PaddingMode[mode]
        net.expect(mode, layer, windows(X, (2, 2), (2, 2), (before, 0), (after, 0), -9).max((4, 5)))
    net.check()


def test_arithmetic(net):
    a, b = 0.25, 1.5
    inner = math.sqrt(2 / math.pi) * (X + 0.044715 * X**3)
    activations = [
        *(X.clip(0), 1 / (1 + np.exp(-X)), np.tanh(X), np.where(X > 0, X, a * X)),
        *(np.where(X > 0, X, a * np.expm1(X)), b * np.where(X > 0, X, a * np.expm1(X))),
        *(X / (1 + abs(X)), a * np.log1p(np.exp(b * X)), X.clip(a, b), (a * X + b).clip(0, 1)),
        *(a * np.tanh(b * X), X * (a < X)),
        *(X / 2 * (1 + ERF(X / 2**0.5)), X / 2 * (1 + np.tanh(inner))),
    ]  # fmt: skip
    for kind, expected in zip(trt.ActivationType, activations, strict=True):
        net.expect(str(kind), net.add("activation", net.x, kind, alpha=a, beta=b), expected)
    small, ops = net.constant(SMALL), trt.ElementWiseOperation
    binaries = {"SUM": np.add, "PROD": np.multiply, "MAX": np.maximum, "SUB": np.subtract}
    for name, function in (binaries | {"FLOOR_DIV": np.floor_divide, "LESS": np.less}).items():
        net.expect(name, net.add("elementwise", net.x, small, ops[name]), function(X, SMALL))
    sevens, twos = net.constant([-7, 7], np.int32), net.constant([2, -2], np.int64)
    net.expect("whole", net.add("elementwise", sevens, twos, ops.FLOOR_DIV), [-4, -4])
    for name, function in {"RECIP": np.reciprocal, "NEG": np.negative, "ISNAN": np.isnan}.items():
        net.expect(name, net.add("unary", net.x, trt.UnaryOperation[name]), function(X))
    layer = net.add("scale", net.x, trt.ScaleMode.CHANNEL, SMALL, 2 * SMALL, np.ones(4, "f4"))
    net.expect("channel", layer, X * 2 * SMALL + SMALL)
    net.expect("uniform", net.add("scale", net.x, 0, None, None, np.float32([2])), X**2)
    net.expect("each", net.add("scale", net.x, trt.ScaleMode.ELEMENTWISE, X[0]), X + X[0])
    is_less = net.add("elementwise", net.x, small, ops.LESS).get_output(0)
    net.expect("select", net.add("select", is_less, small, net.x), np.maximum(X, SMALL))
    net.expect("cast", net.add("cast", net.x, trt.int32), X.astype(np.int32))
    (layer := net.add("identity", net.x)).set_output_type(0, trt.float16)
    net.expect("identity", layer, X.astype(np.float16))
    for name, scale in {"tensor": np.float32([0.01]), "axis": abs(SMALL) / 50}.items():
        scales = net.constant(scale.ravel())
        narrow = net.add("quantize", net.x, scales, axis=1).get_output(0)
        expected = np.rint(X / scale).clip(-128, 127) * scale
        net.expect(name, net.add("dequantize", narrow, scales, axis=1), expected)
    assert net.check()["identity"].dtype == np.float16


def standardized(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


def test_reductions(net):
    plain, transposed, vector = trt.MatrixOperation
    matrix, row = noise(1, 1, 3, 6), noise(1, 1, 5)
    layer = net.add("matrix_multiply", net.x, plain, net.constant(matrix), transposed)
    net.expect("matrix", layer, X @ matrix[0, 0].T)
    layer = net.add("matrix_multiply", net.constant(row), vector, net.x, plain)
    net.expect("vector", layer, row[0, 0] @ X)
    for op, function in zip(
        trt.ReduceOperation, (np.sum, np.prod, np.max, np.min, np.mean), strict=True
    ):
        net.expect(op.name, net.add("reduce", net.x, op, 0b1010, False), function(X, (1, 3)))
    net.expect("softmax", net.add("softmax", net.x), np.exp(X) / np.exp(X).sum(1, keepdims=True))
    small, pair = net.constant(SMALL), net.constant(SMALL[:, :2])
    layer = net.add("normalization", net.x, small, small, 0b1100)
    net.expect("instance", layer, standardized(X, (2, 3)) * SMALL + SMALL)
    grouped, by_group = (
        standardized(X.reshape(2, 2, -1), 2).reshape(X.shape),
        SMALL[:, [0, 0, 1, 1]],
    )
    for name, given, factor in (("groups", pair, by_group), ("channels", small, SMALL)):
        layer = net.add("normalization", net.x, given, given, 0b1100, num_groups=2)
        net.expect(name, layer, grouped * factor + factor)
    layer = net.add("topk", net.x, trt.TopKOperation.MIN, 2, 1 << 2)
    net.expect("least", layer, np.sort(X, 2)[:, :, :2])
    net.expect("where", layer, np.argsort(X, 2)[:, :, :2], 1)
    assert net.check()["where"].dtype == np.int32


def test_movement(net):
    orders = {"first_transpose": (0, 3, 1, 2), "second_transpose": trt.Permutation([1, 0, 2])}
    layer = net.add("shuffle", net.x, reshape_dims=(0, -1, 5), **orders)
    net.expect("shuffle", layer, X.transpose(0, 3, 1, 2).reshape(2, -1, 5).transpose(1, 0, 2))
    layer = net.add("shuffle", net.x)  # its shape comes from layers that are added after it
    net.expect("shape", shape := net.add("shape", net.x), X.shape)
    backwards = net.add("gather", shape.get_output(0), net.constant([3, 2, 1, 0], np.int32), 0)
    layer.set_input(1, backwards.get_output(0))
    net.expect("reshaped", layer, X.reshape(6, 5, 4, 2))
    net.expect("joined", net.add("concatenation", [net.x, net.x]), np.hstack([X, X]))
    layer = net.add("gather_v2", net.x, net.constant([[1, 2], [0, 3]], np.int32), trt.GatherMode.ND)
    net.expect("gathered", layer, X[[1, 0], [2, 3]])
    layer = net.add("slice", net.x, (0, 3, 1, 0), (1, 4, 2, 3), (1, -1, 2, 2))
    net.expect("slice", layer, X[:1, ::-1, 1::2, ::2])
    layer = net.add("slice", net.x, (0, 1, 0, 0), (1, 3, 5, 6), (1, 0, 1, 1))
    net.expect("repeated", layer, X[:1, [1, 1, 1]])
    modes = {"WRAP": "wrap", "CLAMP": "edge", "FILL": "constant", "REFLECT": "reflect"}
    for name, mode in modes.items():
        layer = net.add("slice", net.x, (0, 0, -2, -1), (), (1, 1, 1, 1), mode=trt.SampleMode[name])
        layer.set_input(2, shape.get_output(0))
        net.expect(name, layer, np.pad(X, [(0, 0), (0, 0), (2, 0), (1, 0)], mode)[..., :5, :6])
    net.expect("nearest", net.add("resize", net.x, scales=[1, 1, 2, 1]), X.repeat(2, 2))
    layer = net.add(
        "resize", net.constant(X), shape=(2, 4, 5, 11), resize_mode=trt.ResizeMode.LINEAR
    )
    layer.coordinate_transformation = trt.ResizeCoordinateTransformation.ALIGN_CORNERS
    doubled = X.repeat(2, 3)
    net.expect("linear", layer, (doubled[..., :-1] + doubled[..., 1:]) / 2)
    net.check()


def test_shapes_follow_later_settings_through_a_deep_network(net):
    first = layer = net.add("pooling_nd", net.x, trt.PoolingType.MAX, (1, 1))
    for _ in range(1100):
        layer = net.add("identity", layer.get_output(0))
        assert layer.get_output(0).shape == (-1, 4, 5, 6)
    first.stride_nd = (2, 2)
    assert layer.get_output(0).shape == [-1, 4, 3, 3]
    assert (net.network[0].type, first.type) == (trt.LayerType.POOLING, trt.PoolingType.MAX)


def test_layers_are_added_to_a_parsed_model_of_an_old_opset():
    client = Client(
        """g (float[1,2,3] x, bool flip) => (float[2,3] y) {
            s = Softmax <axis = 1> (x)
            m = Squeeze <axes = [0]> (s)
            y = If(flip) <then_branch = a () => (float[2,3] n) { n = Neg(m) },
                          else_branch = b () => (float[2,3] p) { p = Identity(m) }>
        }""",
        opset=11,
    )
    network, x = client.network, noise(1, 2, 3)
    network.unmark_output(old := network.get_output(0))
    client.mark("sums", network.add_reduce(old, trt.ReduceOperation.SUM, 1 << 1, False))
    network.get_input(0).dtype = network.get_output(0).dtype = trt.float16
    sums = infer(client.engine(), x=x.astype(np.float16), flip=np.array(True))["sums"]
    assert sums.dtype == np.float16
    np.testing.assert_allclose(sums, -np.exp(x[0]).sum(1) / np.exp(x).sum(), 1e-2)


MISTAKES = {
    "its kernel has 5 values": lambda n: n.add("convolution_nd", n.x, 2, (3, 3), noise(5)),
    "does not lie within": lambda n: n.add("slice", n.x, (0, 3, 0, 0), (1, 2, 5, 6), (1,) * 4),
    "must have one bit set": lambda n: n.add("softmax", n.x, axes=3),
    "cannot broadcast": lambda n: n.add("elementwise", n.x, n.constant(noise(1, 3, 1, 1)), 0),
    "another network": lambda n: n.add("identity", Network().x),
    "its own output": lambda n: (x := n.add("identity", n.x), x.set_input(0, x.get_output(0)))[0],
}


@pytest.mark.parametrize("text", MISTAKES)
def test_a_mistake_names_its_layer(net, text):
    (layer := MISTAKES[text](net)).name = "culprit"
    net.mark("y", layer)
    assert text in net.refusal()
    assert "culprit" in net.log.errors[-1]


def test_what_is_missing_is_refused_by_name(net):
    with pytest.raises(AttributeError, match="no add_loop"):
        net.network.add_loop()
    with pytest.raises(AttributeError, match="no setting 'block_shape'"):
        net.add("quantize", net.x, net.x, block_shape=(1, 2))
