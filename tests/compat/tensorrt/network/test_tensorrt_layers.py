"""Networks built layer by layer, against NumPy's account of what TensorRT documents."""

import math

import ml_dtypes
import numpy as np
import pytest

from compat.tensorrt.client import Client, infer, noise
from compat.tensorrt.network.checked_network import Network, X
from tempra.compat import tensorrt as trt

ERF = np.vectorize(math.erf)
KERNEL, BIAS, SMALL = noise(6, 2, 3, 2, seed=1), noise(6, seed=2), noise(1, 4, 1, 1, seed=3)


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
    layer = net.add("activation", net.x, trt.ActivationType.SOFTPLUS)
    net.expect("default softplus", layer, np.log1p(np.exp(X)))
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
    net.expect("prelu", net.add("parametric_relu", net.x, small), np.where(X > 0, X, X * SMALL))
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
        [*trt.ReduceOperation][:5], (np.sum, np.prod, np.max, np.min, np.mean), strict=True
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


def test_sums_along_axes(net):
    matrix, one = noise(6, 3), net.constant(1, np.int32)
    layer = net.add("einsum", [net.x, net.constant(matrix)], "nchw,wk->nkc")
    net.expect("einsum", layer, np.einsum("nchw,wk->nkc", X, matrix))
    layer = net.add("cumulative", net.x, one, trt.CumulativeOperation.SUM, True, True)
    net.expect("cumulative", layer, X[:, ::-1].cumsum(1)[:, ::-1] - X)
    energy = sum(np.pad(X**2, [(0, 0), (1, 1), (0, 0), (0, 0)])[:, n : n + 4] for n in range(3))
    net.expect("lrn", net.add("lrn", net.x, 3, 0.6, 0.75, 2), X / (2 + 0.2 * energy) ** 0.75)
    bounds = np.int32([6, 0, 1, 3, 5]).reshape(1, 1, 5, 1)
    powers = np.exp(X) * (np.arange(6) < bounds)
    expected = powers / powers.sum(3, keepdims=True).clip(1e-30)
    net.expect("ragged", net.add("ragged_softmax", net.x, net.constant(bounds)), expected)
    net.check()


def test_padding_and_axes(net):
    layer = net.add("padding_nd", net.x, (1, -2), (0, 3))
    net.expect("padded", layer, np.pad(X[..., 2:], [(0, 0), (0, 0), (1, 0), (0, 3)]))
    net.expect(
        "wider", wider := net.add("unsqueeze", net.x, net.constant([0, -1])), X[None, ..., None]
    )
    net.expect("squeezed", net.add("squeeze", wider.get_output(0), net.constant([0])), X[..., None])
    (layer := net.add("slice", net.x, (1,), (2,), (2,))).set_input(5, net.constant([-1]))
    net.expect("some axes", layer, X[..., 1:5:2])
    grid = np.float32([[-1, -1], [1, 1], [0, -1], [3, 3]]).reshape(1, 1, 4, 2)
    layer = net.add("grid_sample", net.x, net.constant(grid.repeat(2, 0)), align_corners=True)
    points = [X[..., 0, 0], X[..., -1, -1], X[..., 0, 2:4].mean(-1), 0 * X[..., 0, 0]]
    net.expect("sampled", layer, np.stack(points, -1)[:, :, None])
    net.check()


def test_fills(net):
    evenly, uniform, normal = trt.FillOperation
    net.expect("line", net.add("fill", (4,), evenly, trt.int32, alpha=3, beta=-2), [3, 1, -1, -3])
    layer, steps = net.add("fill", (), evenly), np.float32([1000, 100, 10, 1])
    for index, tensor in enumerate(
        [net.out("shape", net.x), *map(net.constant, (np.float32(0.5), steps))]
    ):
        layer.set_input(index, tensor)
    net.expect("grid", layer, 0.5 + np.tensordot(steps, np.indices(X.shape), 1))
    assert net.check()["line"].dtype == np.int32
    other = Network()
    for kind in (uniform, normal):
        other.mark(kind.name, other.add("fill", (4000,), kind, alpha=2, beta=5))
    flat, bell = infer(other.engine(), x=X).values()
    assert (flat.min(), flat.max()) == pytest.approx((2, 5), abs=0.05)
    assert (bell.mean(), bell.std()) == pytest.approx((2, 5), abs=0.5)


def test_indexing(net):
    rows, scattered = noise(1, 5, 6, seed=4), X.copy()
    scattered[1, 2] = rows
    places, new = net.constant([[1, 2]], np.int32), net.constant(rows)
    net.expect("nd", net.add("scatter", net.x, places, new, trt.ScatterMode.ND), scattered)
    table, new = net.constant(np.zeros((2, 3), "f4")), net.constant([[7], [8]], "f4")
    layer = net.add(
        "scatter", table, net.constant([[2], [0]]), new, trt.ScatterMode.ELEMENT, axis=1
    )
    net.expect("element", layer, [[0, 0, 7], [8, 0, 0]])
    operands = (
        net.constant([2, 0], np.int32),
        net.constant([-1, 5], "f4"),
        net.constant(3, np.int32),
    )
    net.expect("one hot", net.add("one_hot", *operands, -1), [[-1, -1, 5], [5, -1, -1]])
    lengths, expected = [6, 1, 3, 0], X.copy()
    for channel, length in enumerate(lengths):
        expected[:, channel, :, :length] = X[:, channel, :, :length][..., ::-1]
    layer = net.add("reverse_sequence", net.x, net.constant(lengths), batch_axis=1, sequence_axis=3)
    net.expect("reversed", layer, expected)
    positive = net.out("activation", net.x, trt.ActivationType.RELU)
    net.expect("non zero", net.add("non_zero", positive), np.nonzero(X > 0))
    assert net.check()["non zero"].dtype == np.int32


def suppressed(boxes, scores, most, limit):
    """Boxes are [image, box, class, corner], and all are squares of side 1."""
    rows = []
    for image, own in enumerate(scores):
        kept = []
        for box, kind in zip(
            *np.unravel_index(np.argsort(-own, None)[:limit], own.shape), strict=True
        ):
            rivals = [boxes[image, b, k] for _, k, b in kept if k == kind]
            shared = [(1 - abs(x - boxes[image, box, kind])[:2]).clip(0).prod() for x in rivals]
            if (
                own[box, kind] > 0.2
                and len(rivals) < most
                and all(x / (2 - x) <= 0.3 for x in shared)
            ):
                kept.append((image, kind, box))
        rows += kept
    return rows


@pytest.mark.parametrize(("classes_share_boxes", "limit"), [(True, 5000), (False, 9)])
def test_suppression(net, classes_share_boxes, limit):
    low, scores = noise(2, 12, 1 if classes_share_boxes else 3, 2) / 2, noise(2, 12, 3, seed=5)
    boxes = np.concatenate([low, low + 1], -1)
    given = net.network.add_input("scores", trt.float32, scores.shape)
    corners = net.constant(boxes[:, :, 0] if classes_share_boxes else boxes)
    layer = net.add("nms", corners, given, net.constant(3, np.int32), topk_box_limit=limit)
    layer.set_input(3, net.constant(0.3, "f4"))
    layer.set_input(4, net.constant(0.2, "f4"))
    rows = suppressed(np.broadcast_to(boxes, (2, 12, 3, 4)), scores, 3, limit)
    net.expect("rows", layer, rows)
    net.expect("count", layer, len(rows), 1)
    net.check(scores=scores)


def test_attention(net):
    def attended(mask=0.0, normalized=lambda x: np.exp(x) / np.exp(x).sum(3, keepdims=True)):
        return normalized(X @ key.repeat(2, 1).swapaxes(2, 3) + mask) @ value.repeat(2, 1)

    key, value, bias = (noise(2, 2, 5, 6, seed=1) / 3, noise(2, 2, 5, 6, seed=2), noise(1, 1, 5, 1))
    operands, (plain, softmax) = (
        (net.x, *map(net.constant, (key, value))),
        trt.AttentionNormalizationOp,
    )
    lower = np.tri(5, dtype=bool)
    net.expect(
        "causal", net.add("attention", *operands, softmax, True), attended(np.where(lower, 0, -99))
    )
    layer = net.add("attention", *operands, softmax, False, mask=net.constant(lower.T[None, None]))
    net.expect("masked", layer, attended(np.where(lower.T, 0, -99)))
    layer = net.add("attention", *operands, plain, False, mask=net.constant(bias))
    net.expect("linear", layer, attended(bias, lambda x: x))
    layer = net.add("attention", *operands, softmax, False, normalization_quantize_to_type=trt.int8)
    layer.normalization_quantize_scale = net.constant(0.125, "f4")
    rounded = attended(0, lambda x: np.rint(8 * np.exp(x) / np.exp(x).sum(3, keepdims=True)) / 8)
    net.expect("quantized", layer, rounded)

    angles, positions = noise(9, 3), np.arange(10).reshape(2, 5) % 9
    layer = net.add(
        "rotary_embedding",
        net.x,
        net.constant(np.cos(angles)),
        net.constant(np.sin(angles)),
        True,
        0,
    )
    layer.set_input(3, net.constant(positions))
    turned = X.view(np.complex64) * np.exp(1j * angles[positions])[:, None]
    net.expect("rotated", layer, turned.astype(np.complex64).view(np.float32))
    net.check()


def test_quantization_by_blocks(net):
    scales = abs(noise(1, 2, 1, 3, seed=6)) / 4 + 0.1
    fixed, spread = net.constant(X[:1]), scales.repeat(2, 1).repeat(2, 3)
    codes = net.out("quantize", fixed, net.constant(scales), trt.int4, block_shape=(1, 2, -1, 2))
    expected = np.rint(X[:1] / spread).clip(-8, 7) * spread
    net.expect("blocks", net.add("dequantize", codes, net.constant(scales)), expected)

    packed = np.uint8([0x21, 0xF8])
    weights = net.out("constant", (4,), trt.Weights(trt.int4, packed.ctypes.data, 4))
    net.expect("packed", net.add("dequantize", weights, net.constant(2, "f4")), [2, 4, -16, -2])

    blocks = X.reshape(2, 4, 5, 2, 3)
    peaks = abs(blocks).max(4, keepdims=True)
    half = np.float32(0.5)
    for name, codes, scale_type, narrow, scale in (
        ("INT8", trt.int8, trt.float32, np.rint, peaks / 127),
        ("MXFP8", trt.fp8, trt.e8m0, ml_dtypes.float8_e4m3fn, 2 ** np.ceil(np.log2(peaks / 448))),
        (
            "NVFP4",
            trt.fp4,
            trt.fp8,
            ml_dtypes.float4_e2m1fn,
            ml_dtypes.float8_e4m3fn(peaks / 3).astype("f4") * half,
        ),
    ):
        layer = net.add("dynamic_quantize", net.x, 3, 3, codes, scale_type)
        found = layer.get_output(1)
        if name == "NVFP4":
            layer.set_input(1, net.constant(half))
            found = net.out("dequantize", found, net.constant(half))
        expected = narrow(blocks / scale).astype("f4") * scale
        net.expect(
            name, net.add("dequantize", layer.get_output(0), found), expected.reshape(X.shape)
        )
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
    "one for each axis": lambda n: n.add("fill", (2, 3), trt.FillOperation.LINSPACE),
    "cannot reshape": lambda n: n.add("dynamic_quantize", n.x, 3, 4, trt.int8, trt.float32),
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
    with pytest.raises(
        AttributeError, match="add_dist_collective is not supported: an engine runs"
    ):
        net.add("dist_collective", net.x)
    with pytest.raises(AttributeError, match=r"tensorrt\.IMoELayer is not supported: write the"):
        trt.IMoELayer()
    with pytest.raises(AttributeError, match="no setting 'beta'"):
        net.add("softmax", net.x, beta=2)
