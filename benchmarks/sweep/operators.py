"""The operators of the sweep, each as ONNX text and as the PyTorch call that does the same."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx.parser

from benchmarks.models.model import Tensors

Draw = Callable[[np.random.Generator], np.ndarray]


@dataclass(frozen=True)
class Operator:
    """`text` computes y from the tensors. Names in capitals are weights, and the others inputs.

    `torch` takes the module `torch` and then the drawn tensors, in order.
    """

    text: str
    torch: Callable[..., Any]
    drawn: dict[str, Draw]
    constants: dict[str, Any]
    opset: int

    def tensors(self) -> Tensors:
        rng = np.random.default_rng(0)
        return {name: draw(rng) for name, draw in self.drawn.items()}

    def model_and_feeds(self) -> tuple[onnx.ModelProto, Tensors]:
        lines = self.text.replace(";", " ")
        header = f'<ir_version: 10, opset_import: ["": {self.opset}]>'
        model, tensors = (
            onnx.parser.parse_model(f"{header} g () => (y) {{{lines}}}"),
            self.tensors(),
        )
        feeds = {name: x for name, x in tensors.items() if name.islower()}
        for name, x in (self.constants | tensors).items():
            if name in feeds:
                code = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
                model.graph.input.append(onnx.helper.make_tensor_value_info(name, code, x.shape))
            else:
                x = np.asarray(x)
                x = x.astype(np.float32) if x.dtype == np.float64 else x
                model.graph.initializer.append(onnx.numpy_helper.from_array(x, name))
        return model, feeds


def op(text: str, torch: Callable[..., Any], opset: int = 21, **tensors: Any) -> Operator:
    drawn = {name: x for name, x in tensors.items() if callable(x)}
    constants = {name: x for name, x in tensors.items() if name not in drawn}
    return Operator(text if " = " in text else f"y = {text}", torch, drawn, constants, opset)


def normal(*shape: int, scale: float = 1) -> Draw:
    return lambda rng: rng.standard_normal(shape, np.float32) * np.float32(scale)


def weights(*shape: int) -> Draw:
    return normal(*shape, scale=0.03)


def indices(limit: int, *shape: int) -> Draw:
    return lambda rng: rng.integers(0, limit, shape)


def boxes(count: int, side: float) -> Draw:
    def draw(rng: np.random.Generator) -> np.ndarray:
        corner = rng.uniform(0, 0.8 * side, (count, 2))
        return np.hstack([corner, corner + rng.uniform(0.02, 0.2, (count, 2)) * side]).astype("f4")

    return draw


def functional(name: str, *extra: Any, **options: Any) -> Callable[..., Any]:
    return lambda t, *tensors: getattr(t.nn.functional, name)(*tensors, *extra, **options)


def vision() -> Any:
    import torchvision

    return torchvision.ops


IMAGES, TOKENS, LOGITS = normal(8, 128, 128, 128), normal(16, 512, 1024), normal(1, 128256)
HEADS = {"opset": 23, **dict.fromkeys("qkv", normal(4, 16, 1024, 64))}
PADDED = "pads=[1,1,1,1]"

OPERATORS = {
    # Pointwise work and movement
    "add": op("Add(a, b)", lambda t, a, b: a + b, a=TOKENS, b=TOKENS),
    "gelu": op("Gelu(x)", functional("gelu"), x=TOKENS),
    "asin": op("t = Tanh(x); y = Asin(t)", lambda t, x: x.tanh().asin(), x=TOKENS),
    "tile": op("Tile(x, r)", lambda t, x: x.repeat(16, 10), x=normal(512, 100), r=[16, 10]),
    "transpose-matrix": op("Transpose(x)", lambda t, x: x.T.contiguous(), x=normal(4096, 4096)),
    "transpose-channels": op(
        "Transpose<perm=[0,2,3,1]>(x)", lambda t, x: x.permute(0, 2, 3, 1).contiguous(), x=IMAGES
    ),
    "concat": op("Concat<axis=1>(a, b)", lambda t, *xs: t.cat(xs, 1), a=IMAGES, b=IMAGES),
    "pad-reflect": op(
        'Pad<mode="reflect">(x, p)',
        functional("pad", (3, 3, 3, 3), "reflect"),
        x=IMAGES,
        p=[0, 0, 3, 3] * 2,
    ),
    "pad-waveform": op(
        'Pad<mode="reflect">(x, p)',
        functional("pad", (200, 200), "reflect"),
        x=normal(1, 1, 480000),
        p=[0, 0, 200] * 2,
    ),
    "depth-to-space": op(
        'DepthToSpace<blocksize=2, mode="CRD">(x)', functional("pixel_shuffle", 2), x=IMAGES
    ),
    "embedding": op(
        "Gather(T, i)", lambda t, table, i: table[i], T=normal(32000, 768), i=indices(32000, 8192)
    ),
    "gather-elements": op(
        "GatherElements<axis=1>(x, i)",
        lambda t, x, i: x.gather(1, i),
        x=normal(2048, 2048),
        i=indices(2048, 2048, 2048),
    ),
    # Reductions and normalizations
    "sum-all": op("ReduceSum(x)", lambda t, x: x.sum(), x=normal(2**26)),
    "sum-columns": op("ReduceSum(x, a)", lambda t, x: x.sum(0), x=normal(65536, 256), a=[0]),
    "sum-short-rows": op("ReduceSum(x, a)", lambda t, x: x.sum(1), x=normal(2**21, 6), a=[1]),
    "mean-of-images": op("GlobalAveragePool(x)", lambda t, x: x.mean((2, 3)), x=IMAGES),
    "argmax": op("ArgMax<axis=1>(x)", lambda t, x: x.argmax(1), x=LOGITS),
    "argmax-channels": op("ArgMax<axis=1>(x)", lambda t, x: x.argmax(1), x=normal(4, 21, 512, 512)),
    "softmax-vocabulary": op("Softmax(x)", lambda t, x: x.softmax(-1), x=LOGITS),
    "softmax-rows": op("Softmax(x)", lambda t, x: x.softmax(-1), x=TOKENS),
    "log-softmax": op("LogSoftmax(x)", lambda t, x: x.log_softmax(-1), x=TOKENS),
    "softmax-channels": op("Softmax<axis=1>(x)", lambda t, x: x.softmax(1), x=IMAGES),
    "layer-norm": op(
        "LayerNormalization(x, G)",
        lambda t, x, g: t.nn.functional.layer_norm(x, (1024,), g),
        x=TOKENS,
        G=normal(1024),
    ),
    "group-norm": op(
        "GroupNormalization<num_groups=32>(x, G, B)",
        lambda t, x, g, b: t.nn.functional.group_norm(x, 32, g, b),
        x=normal(1, 128, 512, 512),
        G=normal(128),
        B=normal(128),
    ),
    "max-pool": op(
        f"MaxPool<kernel_shape=[3,3], strides=[2,2], {PADDED}>(x)",
        functional("max_pool2d", 3, 2, 1),
        x=IMAGES,
    ),
    "max-pool-5": op(
        "MaxPool<kernel_shape=[5,5], pads=[2,2,2,2]>(x)",
        functional("max_pool2d", 5, 1, 2),
        x=normal(1, 64, 128, 128),
    ),
    "average-pool-wide": op(
        "AveragePool<kernel_shape=[31,31]>(x)",
        functional("avg_pool2d", 31, 1),
        x=normal(1, 32, 256, 256),
    ),
    # Sorts, scans and scatters
    "top-50": op("y, i = TopK(x, k)", lambda t, x: x.topk(50), x=LOGITS, k=[50]),
    "top-300": op("y, i = TopK(x, k)", lambda t, x: x.topk(300), x=normal(1, 672000), k=[300]),
    "top-of-rows": op("y, i = TopK(x, k)", lambda t, x: x.topk(5), x=normal(4096, 1000), k=[5]),
    "sort": op("y, i = TopK(x, k)", lambda t, x: x.sort(-1, True), x=normal(2**20), k=[2**20]),
    "cumsum": op("CumSum(x, a)", lambda t, x: x.cumsum(0), x=indices(9, 2**22), a=0),
    "cumsum-columns": op("CumSum(x, a)", lambda t, x: x.cumsum(0), x=normal(1024, 4096), a=0),
    "nonzero": op("NonZero(x)", lambda t, x: x.nonzero(), x=indices(2, 2**22)),
    "scatter-add": op(
        'ScatterND<reduction="add">(x, i, u)',
        lambda t, x, i, u: x.index_add(0, i[:, 0], u),
        x=normal(10000, 64),
        i=indices(10000, 100000, 1),
        u=normal(100000, 64),
    ),
    "nms": op(
        "c = Unsqueeze(b, first); y = NonMaxSuppression(c, s, most, overlap)",
        lambda t, b, s: vision().nms(b, s[0, 0], 0.5),
        b=boxes(8400, 640),
        s=normal(1, 1, 8400),
        first=[0],
        most=[8400],
        overlap=[0.5],
    ),
    # Resampling
    "resize-linear": op(
        'Resize<mode="linear">(x, , s)',
        functional("interpolate", scale_factor=2, mode="bilinear"),
        x=normal(4, 64, 128, 128),
        s=[1.0, 1.0, 2.0, 2.0],
    ),
    "grid-sample": op(
        "GridSample(x, g)",
        functional("grid_sample", align_corners=False),
        x=normal(4, 64, 256, 256),
        g=normal(4, 256, 256, 2, scale=0.5),
    ),
    "roi-align": op(
        "RoiAlign<output_height=7, output_width=7, sampling_ratio=2>(x, r, n)",
        lambda t, x, r: vision().roi_align(x, [r], 7, 1, 2, aligned=True),
        x=normal(1, 256, 200, 200),
        r=boxes(1000, 200),
        n=[0] * 1000,
    ),
    "dft": op("DFT<onesided=1>(x)", lambda t, x: t.fft.rfft(x[..., 0]), x=normal(1024, 1024, 1)),
    # Products
    "matmul": op(
        "MatMul(x, W)", lambda t, x, w: x @ w, x=normal(4096, 4096), W=weights(4096, 4096)
    ),
    "matmul-vector": op(
        "MatMul(x, W)", lambda t, x, w: x @ w, x=normal(1, 4096), W=weights(4096, 8192)
    ),
    "matmul-batched": op(
        "MatMul(a, b)", lambda t, a, b: a @ b, a=normal(64, 512, 64), b=normal(64, 64, 512)
    ),
    "matmul-corpus": op(
        "Gemm<transB=1>(q, c)", lambda t, q, c: q @ c.T, q=normal(8, 384), c=normal(20000, 384)
    ),
    "conv": op(
        f"Conv<{PADDED}>(x, W)",
        functional("conv2d", padding=1),
        x=IMAGES,
        W=weights(128, 128, 3, 3),
    ),
    "conv-dilated": op(
        "Conv<pads=[24,24,24,24], dilations=[24,24]>(x, W)",
        functional("conv2d", padding=24, dilation=24),
        x=normal(1, 960, 33, 33),
        W=weights(256, 960, 3, 3),
    ),
    "conv-depthwise": op(
        f"Conv<group=128, {PADDED}>(x, W)",
        functional("conv2d", padding=1, groups=128),
        x=IMAGES,
        W=weights(128, 1, 3, 3),
    ),
    "conv-grouped": op(
        f"Conv<group=32, {PADDED}>(x, W)",
        functional("conv2d", padding=1, groups=32),
        x=normal(8, 128, 56, 56),
        W=weights(128, 4, 3, 3),
    ),
    "conv-to-colours": op(
        f"Conv<{PADDED}>(x, W)", functional("conv2d", padding=1), x=IMAGES, W=weights(3, 128, 3, 3)
    ),
    "conv-transpose-to-mask": op(
        f"ConvTranspose<strides=[2,2], {PADDED}>(x, W)",
        functional("conv_transpose2d", stride=2, padding=1),
        x=normal(1, 64, 128, 128),
        W=weights(64, 1, 4, 4),
    ),
    "conv-3d": op(
        "Conv<pads=[1,1,1,1,1,1]>(x, W)",
        functional("conv3d", padding=1),
        x=normal(1, 32, 96, 96, 96),
        W=weights(32, 32, 3, 3, 3),
    ),
    "conv-transpose-1d": op(
        "ConvTranspose<strides=[8], pads=[4,4]>(x, W)",
        functional("conv_transpose1d", stride=8, padding=4),
        x=normal(1, 512, 1024),
        W=weights(512, 256, 16),
    ),
    "attention": op("Attention(q, k, v)", functional("scaled_dot_product_attention"), **HEADS),
    "attention-causal": op(
        "Attention<is_causal=1>(q, k, v)",
        functional("scaled_dot_product_attention", is_causal=True),
        **HEADS,
    ),
}
