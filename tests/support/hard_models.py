"""Small models of the kinds that optimizing engines get wrong or refuse.

A case's feeds change shapes and values on purpose, so that anything wrongly kept from an earlier
run shows. One named `fp16_*` is a float32 model that must also survive a build in FP16.
"""

import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx.parser
from numpy.typing import DTypeLike, NDArray
from onnx import helper, numpy_helper

Array = NDArray[Any]
Feed = dict[str, Array]

INT64_MAX = np.array([2**63 - 1], np.int64)
INT64_MIN = np.array([-(2**63)], np.int64)
LOWEST = np.array(np.finfo(np.float32).min, np.float32)


@dataclass
class Case:
    """A model and the inputs to run it on."""

    model: onnx.ModelProto
    feeds: list[Feed]
    external_data: bool = False  # store the weights in a file beside the model
    reverse_nodes: bool = False  # store the nodes last to first


class Draw:
    """Seeded random tensors."""

    def __init__(self, name: str) -> None:
        self.rng = np.random.default_rng(zlib.crc32(name.encode()))

    def normal(self, *shape: int, std: float = 1.0) -> Array:
        return np.asarray(self.rng.normal(0, std, shape), np.float32)

    def weight(self, *shape: int) -> Array:
        return self.normal(*shape, std=0.2)

    def uniform(self, low: float, high: float, *shape: int) -> Array:
        return np.asarray(self.rng.uniform(low, high, shape), np.float32)

    def ints(self, low: int, high: int, *shape: int, dtype: DTypeLike = np.int64) -> Array:
        return np.asarray(self.rng.integers(low, high, shape), dtype)

    def each(self, name: str, *shapes: tuple[int, ...]) -> list[Feed]:
        """One data set per shape, for a model with a single float input."""
        return [{name: self.normal(*shape)} for shape in shapes]

    def batch_norm(self, channels: int, suffix: str = "") -> Feed:
        """The four parameters of a BatchNormalization node."""
        return {
            f"scale{suffix}": self.normal(channels),
            f"shift{suffix}": self.normal(channels),
            f"mean{suffix}": self.normal(channels),
            f"var{suffix}": self.uniform(0.5, 2, channels),
        }


CASES: dict[str, Callable[[Draw], Case]] = {}


def case(builder):
    return CASES.setdefault(builder.__name__, builder)


def parse(text: str, opset: int = 17, /, **weights: Array) -> onnx.ModelProto:
    """Parse a graph (and any functions after it) and add `weights` as initializers."""
    ir = helper.find_min_ir_version_for([helper.make_opsetid("", opset)])
    local = ', "local": 1' if "local." in text else ""
    header = f'<ir_version: {ir}, opset_import: ["": {opset}{local}]>'
    model = onnx.parser.parse_model(header + text)
    model.graph.initializer.extend(numpy_helper.from_array(v, k) for k, v in weights.items())
    if ir < 4:  # these versions require every initializer to be a graph input as well
        model.graph.input.extend(
            helper.make_tensor_value_info(t.name, t.data_type, t.dims)
            for t in model.graph.initializer
        )
    return model


def rename(model: onnx.ModelProto, names: Mapping[str, str]) -> onnx.ModelProto:
    """Rename tensors of the main graph in place."""
    graph = model.graph
    for item in (*graph.input, *graph.output, *graph.initializer):
        item.name = names.get(item.name, item.name)
    for node in graph.node:
        node.input[:] = [names.get(n, n) for n in node.input]
        node.output[:] = [names.get(n, n) for n in node.output]
    return model


# Fusions that must respect the rest of the graph


@case
def fused_intermediate_is_used(d: Draw) -> Case:
    """Tensors inside Conv+BN+Relu stay right when one is an output and one has two consumers."""
    text = """g (float[N,3,H,W] x) => (float[N,8,H,W] conv, float[N,8,H,W] y, float[N,8,1,1] avg) {
        conv = Conv<pads=[1,1,1,1]>(x, w, b)
        bn = BatchNormalization(conv, scale, shift, mean, var)
        y = Relu(bn)
        avg = GlobalAveragePool(bn)
    }"""
    model = parse(text, w=d.weight(8, 3, 3, 3), b=d.normal(8), **d.batch_norm(8))
    return Case(model, d.each("x", (2, 3, 8, 8), (1, 3, 5, 7), (3, 3, 9, 4)))


@case
def conv_bn_shared_weights(d: Draw) -> Case:
    """Folding a BatchNormalization into one Conv leaves other users of its weights alone."""
    text = """g (float[2,8,6,6] x) => (float[2,8,6,6] y) {
        c1 = Conv<pads=[1,1,1,1]>(x, w, b)
        n1 = BatchNormalization(c1, scale1, shift1, mean1, var1)
        r1 = Relu(n1)
        c2 = Conv<pads=[1,1,1,1]>(r1, w, b)
        n2 = BatchNormalization<epsilon=0.1>(c2, scale2, shift2, mean2, var2)
        r2 = Relu(n2)
        y = Conv<pads=[1,1,1,1]>(r2, w, b)
    }"""
    norms = d.batch_norm(8, "1") | d.batch_norm(8, "2")
    model = parse(text, w=d.normal(8, 8, 3, 3, std=0.1), b=d.normal(8), **norms)
    return Case(model, d.each("x", (2, 8, 6, 6)))


@case
def zero_pad_before_pool(d: Draw) -> Case:
    """Zeros from a Pad node take part in pooling, unlike the pool's own padding."""
    text = """g (float[N,4,H,W] x) => (float[N,4,?,?] max, float[N,4,?,?] avg)
    <int64[8] around = {0,0,1,1,0,0,1,1}, int64[8] after = {0,0,0,0,0,0,1,1}> {
        p1 = Pad(x, around)
        max = MaxPool<kernel_shape=[3,3], strides=[2,2]>(p1)
        p2 = Pad(x, after)
        avg = AveragePool<kernel_shape=[3,3], pads=[1,1,0,0]>(p2)
    }"""
    shapes = [(1, 4, 8, 8), (2, 4, 5, 7)]
    return Case(parse(text), [{"x": d.uniform(-3, -1, *shape)} for shape in shapes])


@case
def residual_reads_concat_slice(d: Draw) -> Case:
    """A fused residual Add reads the right elements of a tensor that is also concatenated."""
    text = """g (float[N,8,H,W] x) => (float[N,8,H,W] y) {
        stem = Conv(x, w0)
        left, right = Split<axis=1>(stem)
        c = Conv<pads=[1,1,1,1]>(right, w1)
        gate = Sigmoid(c)
        act = Mul(c, gate)
        sum = Add(right, act)
        all = Concat<axis=1>(left, right, sum)
        y = Conv(all, w2)
    }"""
    model = parse(
        text, w0=d.weight(32, 8, 1, 1), w1=d.weight(16, 16, 3, 3), w2=d.weight(8, 48, 1, 1)
    )
    return Case(model, d.each("x", (1, 8, 8, 8), (3, 8, 5, 6)))


@case
def matmul_add_is_not_a_bias(d: Draw) -> Case:
    """A constant added after a square MatMul may vary by row, or raise the result's rank."""
    text = """g (float[16,16] x) => (float[16,16] rows, float[3,16,16] wide) {
        m1 = MatMul(x, w1)
        rows = Add(m1, per_row)
        m2 = Gemm<transB=1, alpha=0.5, beta=2.0>(x, w2, bias)
        wide = Add(per_plane, m2)
    }"""
    model = parse(
        text,
        w1=d.weight(16, 16),
        w2=d.weight(16, 16),
        bias=d.normal(16),
        per_row=d.normal(16, 1),
        per_plane=d.normal(3, 1, 16),
    )
    return Case(model, d.each("x", (16, 16)))


@case
def layernorm_lookalikes(d: Draw) -> Case:
    """LayerNorm's pattern with another axis, or a scale along another axis, keeps its meaning."""

    def norm(out: str, axis: int, gain: str) -> str:
        return f"""
        {out}_mean = ReduceMean<axes=[{axis}]>(x)
        {out}_diff = Sub(x, {out}_mean)
        {out}_square = Pow({out}_diff, two)
        {out}_var = ReduceMean<axes=[{axis}]>({out}_square)
        {out}_safe = Add({out}_var, eps)
        {out}_std = Sqrt({out}_safe)
        {out}_unit = Div({out}_diff, {out}_std)
        {out}_scaled = Mul({out}_unit, {gain})
        {out} = Add({out}_scaled, bias)"""

    text = f"""g (float[N,16,16] x) => (float[N,16,16] columns, float[N,16,16] rows)
    <float two = {{2}}, float eps = {{0.01}}> {{
        {norm("columns", 1, "per_column")}
        {norm("rows", -1, "per_row")}
    }}"""
    model = parse(text, 13, per_column=d.normal(16), per_row=d.normal(16, 1), bias=d.normal(16))
    return Case(model, d.each("x", (1, 16, 16), (16, 16, 16)))


@case
def activation_lookalikes(d: Draw) -> Case:
    """A gate fed by Split's other half is no SiLU, and Erf with another divisor is no GELU."""
    text = """g (float[N,16] x) => (float[N,16] glu, float[N,16] soft)
    <float divisor = {1.5}, float one = {1}, float half = {0.5}> {
        h = MatMul(x, w1)
        value, gate = Split<axis=-1>(h)
        open = Sigmoid(gate)
        glu = Mul(value, open)
        z = MatMul(x, w2)
        q = Div(z, divisor)
        e = Erf(q)
        e1 = Add(e, one)
        m = Mul(z, e1)
        soft = Mul(m, half)
    }"""
    model = parse(text, w1=d.weight(16, 32), w2=d.weight(16, 16))
    return Case(model, d.each("x", (5, 16), (1, 16)))


@case
def attention_lookalikes(d: Draw) -> Case:
    """Attention keeps its own scale and per-head bias, and can hand out its probabilities."""
    text = """g (float[N,2,S,32] q, float[N,2,S,32] k, float[N,2,S,32] v, float[1,2,S,S] bias)
    => (float[N,2,S,32] late_scale, float[N,2,S,32] unscaled, float[N,2,S,S] probs)
    <float scale = {0.3}> {
        kt = Transpose<perm=[0,1,3,2]>(k)
        s1 = MatMul(q, kt)
        biased = Add(s1, bias)
        scaled = Mul(biased, scale)
        p1 = Softmax(scaled)
        late_scale = MatMul(p1, v)
        qt = Transpose<perm=[0,1,3,2]>(q)
        s2 = MatMul(k, qt)
        probs = Softmax(s2)
        unscaled = MatMul(probs, v)
    }"""
    feeds = [
        {name: d.normal(n, 2, s, 32, std=0.7) for name in "qkv"} | {"bias": d.normal(1, 2, s, s)}
        for n, s in [(2, 7), (1, 70), (3, 1)]
    ]
    return Case(parse(text), feeds)


@case
def attention_fully_masked_rows(d: Draw) -> Case:
    """A fully masked row gives zeros under -inf with a NaN guard, the mean of V under -3.4e38."""
    text = """g (float[N,2,S,32] q, float[N,2,S,32] k, float[N,2,S,32] v, bool[N,1,S,S] keep)
    => (float[N,2,S,32] guarded, float[N,2,S,32] uniform)
    <float scale = {0.17677669}, float zero = {0}> {
        kt = Transpose<perm=[0,1,3,2]>(k)
        s1 = MatMul(q, kt)
        t1 = Mul(s1, scale)
        bias = Where(keep, zero, minus_infinity)
        m1 = Add(t1, bias)
        raw = Softmax(m1)
        undefined = IsNaN(raw)
        p1 = Where(undefined, zero, raw)
        guarded = MatMul(p1, v)
        qt = Transpose<perm=[0,1,3,2]>(q)
        s2 = MatMul(k, qt)
        t2 = Mul(s2, scale)
        m2 = Where(keep, t2, lowest)
        p2 = Softmax(m2)
        uniform = MatMul(p2, v)
    }"""

    def feed(size: int, left_padding: list[int]) -> Feed:
        real = np.arange(size) >= np.reshape(left_padding, (-1, 1, 1, 1))
        qkv = {name: d.normal(len(left_padding), 2, size, 32) for name in "qkv"}
        return qkv | {"keep": real & np.tri(size, dtype=bool)}

    model = parse(text, minus_infinity=np.array(-np.inf, np.float32), lowest=LOWEST)
    return Case(model, [feed(6, [0, 2]), feed(80, [70]), feed(3, [3, 0, 1])])


# Half precision


@case
def fp16_layernorm_large_variance(d: Draw) -> Case:
    """A spelled-out LayerNorm survives squares above 65504 and an epsilon that FP16 loses."""
    text = """g (float[N,S,64] x) => (float[N,S,32] y) <float two = {2}, float eps = {1e-12}> {
        h = MatMul(x, w1)
        mean = ReduceMean<axes=[-1]>(h)
        diff = Sub(h, mean)
        square = Pow(diff, two)
        var = ReduceMean<axes=[-1]>(square)
        safe = Add(var, eps)
        std = Sqrt(safe)
        unit = Div(diff, std)
        scaled = Mul(unit, gain)
        norm = Add(scaled, bias)
        y = MatMul(norm, w2)
    }"""
    w1 = d.weight(64, 64)
    w1[:, [5, 41]] *= 600  # two outlier channels, as trained transformers have
    model = parse(text, 13, w1=w1, w2=d.weight(64, 32), gain=d.normal(64), bias=d.weight(64))
    feeds = d.each("x", (1, 8, 64), (3, 5, 64))
    feeds[1]["x"][2, 3:] = 0  # padding: no variance at all
    return Case(model, feeds)


@case
def fp16_attention_lowest_mask(d: Draw) -> Case:
    """The (1 - mask) * -3.4e38 idiom works in FP16, even for a sample that is all padding."""
    text = """g (float[N,2,S,32] q, float[N,2,S,32] k, float[N,2,S,32] v, int64[N,S] mask)
    => (float[N,2,S,32] y) <float root = {5.656854}, float one = {1}, int64[2] axes = {1,2}> {
        mask4 = Unsqueeze(mask, axes)
        real = Cast<to=1>(mask4)
        padding = Sub(one, real)
        bias = Mul(padding, lowest)
        kt = Transpose<perm=[0,1,3,2]>(k)
        scores = MatMul(q, kt)
        scaled = Div(scores, root)
        masked = Add(scaled, bias)
        probs = Softmax(masked)
        y = MatMul(probs, v)
    }"""

    def feed(size: int, lengths: list[int]) -> Feed:
        mask = (np.arange(size) < np.reshape(lengths, (-1, 1))).astype(np.int64)
        return {name: d.normal(len(lengths), 2, size, 32) for name in "qkv"} | {"mask": mask}

    feeds = [feed(8, [8]), feed(40, [40, 3, 17]), feed(9, [5, 0])]
    return Case(parse(text, lowest=LOWEST), feeds)


@case
def fp16_rotary_long_positions(d: Draw) -> Case:
    """Positions above 2048 reach Sin and Cos without being rounded to FP16."""
    text = """g (float[S,32] x, int64[S,1] position) => (float[S,32] y) {
        q = MatMul(x, w)
        at = Cast<to=1>(position)
        angle = Mul(at, frequency)
        cos = Cos(angle)
        sin = Sin(angle)
        low, high = Split<axis=-1>(q)
        minus_high = Neg(high)
        turned = Concat<axis=-1>(minus_high, low)
        along = Mul(q, cos)
        across = Mul(turned, sin)
        y = Add(along, across)
    }"""
    frequency = np.tile(10000.0 ** (-np.arange(16) / 16), 2).astype(np.float32)
    feeds = [
        {"x": d.normal(size, 32), "position": np.arange(start, start + size)[:, None]}
        for start, size in [(0, 6), (4093, 12), (8191, 1)]
    ]
    return Case(parse(text, w=d.weight(32, 32), frequency=frequency), feeds)


# Operator corners, at sizes that change from run to run


@case
def int64_beyond_int32(d: Draw) -> Case:
    """Integer arithmetic is exact: int64 is never narrowed, nor any integer taken via float."""
    text = """g (int64[N] ids, int32[N] small)
    => (float[N,4] rows, int64[N] shifted, bool[N] found, int64[N] high, int32[N] low)
    <int64 buckets = {97}, int64 offset = {5000000000}, int64 wanted = {9007199254740993},
     int64 million = {1000000}, int32 lanes = {32}> {
        bucket = Mod(ids, buckets)
        rows = Gather(table, bucket)
        shifted = Add(ids, offset)
        found = Equal(ids, wanted)
        high = Div(ids, million)
        low = Mod(small, lanes)
    }"""
    edges: Feed = {
        "ids": np.array([2**31, 2**32 + 1, 2**53, 2**53 + 1, -(2**40) - 7], np.int64),
        "small": np.array([2**31 - 1, 2**24 + 31, 2**30 - 1, -1, 0], np.int32),
    }
    spread = {"ids": d.ints(0, 2**62, 9), "small": d.ints(0, 2**31, 9, dtype=np.int32)}
    return Case(parse(text, table=d.normal(97, 4)), [edges, spread])


@case
def slice_open_ends(d: Draw) -> Case:
    """Slice clamps INT64_MAX and INT64_MIN, walks backwards, and may select nothing."""
    text = """g (float[N,T] x)
    => (float[N,T] flipped, float[N,?] tail, float[N,?] stepped, float[N,?] inner)
    <int64[1] axis = {1}, int64[1] m1 = {-1}, int64[1] m2 = {-2}, int64[1] m3 = {-3},
     int64[1] p0 = {0}, int64[1] p2 = {2}> {
        flipped = Slice(x, m1, int_min, axis, m1)
        tail = Slice(x, m3, int_max, m1)
        stepped = Slice(x, int_max, p0, axis, m2)
        inner = Slice(x, p2, m2, axis)
    }"""
    model = parse(text, int_min=INT64_MIN, int_max=INT64_MAX)
    return Case(model, d.each("x", (2, 9), (3, 2), (1, 1), (2, 6)))


@case
def resize_modes(d: Draw) -> Case:
    """Each Resize mode uses its own coordinates, also when size times scale is not whole."""
    text = """g (float[1,2,H,W] x) => (float[1,2,?,?] half_pixel, float[1,2,?,?] nearest,
        float[1,2,7,10] corners, float[1,2,7,10] cubic, float[1,2,7,10] legacy)
    <float[4] scales = {1,1,2.5,0.75}, int64[4] sizes = {1,2,7,10}> {
        half_pixel = Resize<mode="linear">(x, , scales)
        nearest = Resize<mode="nearest", nearest_mode="floor",
                         coordinate_transformation_mode="asymmetric">(x, , scales)
        corners = Resize<mode="linear",
                         coordinate_transformation_mode="align_corners">(x, , , sizes)
        cubic = Resize<mode="cubic">(x, , , sizes)
        legacy = Resize<mode="linear", coordinate_transformation_mode="asymmetric">(x, , , sizes)
    }"""
    return Case(parse(text), d.each("x", (1, 2, 4, 8), (1, 2, 9, 5), (1, 2, 3, 13)))


@case
def pool_ceil_mode(d: Draw) -> Case:
    """With ceil_mode and uneven pads, pools get the last window and its divisor right."""
    text = """g (float[N,3,H,W] x)
    => (float[N,3,?,?] max, float[N,3,?,?] with_pads, float[N,3,?,?] without_pads) {
        max = MaxPool<kernel_shape=[2,2], strides=[2,2], pads=[1,0,1,0], ceil_mode=1>(x)
        with_pads = AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,0,1,1], ceil_mode=1,
                                count_include_pad=1>(x)
        without_pads = AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[0,1,1,0],
                                   ceil_mode=1>(x)
    }"""
    feeds = d.each("x", (1, 3, 6, 6), (2, 3, 7, 9), (1, 3, 5, 4))
    return Case(parse(text, 22), feeds)


@case
def conv_same_padding(d: Draw) -> Case:
    """auto_pad is worked out anew for each input size; uneven pads go with groups and dilation."""
    text = """g (float[N,4,H,W] x)
    => (float[N,8,?,?] upper, float[N,8,?,?] lower, float[N,6,?,?] uneven) {
        upper = Conv<auto_pad="SAME_UPPER", strides=[2,2]>(x, dense)
        lower = Conv<auto_pad="SAME_LOWER", strides=[2,1], group=4>(x, depthwise)
        uneven = Conv<pads=[0,3,2,1], dilations=[2,3], group=2>(x, grouped)
    }"""
    model = parse(
        text,
        dense=d.weight(8, 4, 3, 3),
        depthwise=d.weight(8, 1, 3, 4),
        grouped=d.weight(6, 2, 3, 2),
    )
    return Case(model, d.each("x", (1, 4, 8, 8), (2, 4, 7, 9), (1, 4, 6, 5)))


@case
def conv_transpose_grouped_bn(d: Draw) -> Case:
    """ConvTranspose handles groups, dilation and output_padding, and folds BN on its own axis."""
    text = """g (float[N,4,H,W] x) => (float[N,6,?,?] grouped, float[N,4,?,?] normed) {
        grouped = ConvTranspose<group=2, strides=[2,3], dilations=[3,1], pads=[2,0,1,1],
                                output_padding=[1,2]>(x, w1, b1)
        up = ConvTranspose<strides=[2,2]>(x, w2)
        normed = BatchNormalization(up, scale, shift, mean, var)
    }"""
    model = parse(
        text, w1=d.weight(4, 3, 3, 2), b1=d.normal(6), w2=d.weight(4, 4, 2, 2), **d.batch_norm(4)
    )
    feeds = d.each("x", (1, 4, 4, 4), (2, 4, 3, 5))
    return Case(model, feeds)


@case
def lstm_bidirectional_ragged(d: Draw) -> Case:
    """Both directions of an LSTM respect each sample's length; steps beyond it are zero."""
    text = """g (float[T,N,5] x, int32[N] lengths)
    => (float[T,2,N,8] y, float[2,N,8] hidden, float[2,N,8] cell) {
        y, hidden, cell = LSTM<direction="bidirectional", hidden_size=8>(x, w, r, b, lengths)
    }"""
    model = parse(text, w=d.weight(2, 32, 5), r=d.weight(2, 32, 8), b=d.weight(2, 64))
    feeds = [
        {"x": d.normal(steps, len(lengths), 5), "lengths": np.array(lengths, np.int32)}
        for steps, lengths in [(4, [4]), (6, [2, 6, 1]), (6, [5, 3, 4])]
    ]
    return Case(model, feeds)


@case
def qdq_uint8_zero_points(d: Draw) -> Case:
    """QDQ Conv takes uint8 zero points (padding included), per-channel scales and int32 bias."""
    text = """g (float[N,16,H,W] x) => (float[N,16,H,W] y, uint8[N,16,H,W] yq)
    <float xs = {0.03125}, uint8 xz = {101}, float ys = {0.0625}, uint8 yz = {140}> {
        xq = QuantizeLinear(x, xs, xz)
        xd = DequantizeLinear(xq, xs, xz)
        w = DequantizeLinear<axis=0>(wq, ws, wz)
        b = DequantizeLinear<axis=0>(bq, bs)
        c = Conv<pads=[1,1,1,1]>(xd, w, b)
        yq = QuantizeLinear(c, ys, yz)
        y = DequantizeLinear(yq, ys, yz)
    }"""
    # Scales are powers of two, so integer and float kernels owe the very same answer.
    # Weights span all of int8: a kernel that sums products in 16 bits saturates and fails.
    ws = (2.0 ** d.ints(-10, -6, 16)).astype(np.float32)
    model = parse(
        text,
        19,
        wq=d.ints(-127, 128, 16, 16, 3, 3, dtype=np.int8),
        ws=ws,
        wz=np.zeros(16, np.int8),
        bq=d.ints(-9000, 9000, 16, dtype=np.int32),
        bs=ws / 32,
    )
    return Case(model, d.each("x", (1, 16, 6, 6), (3, 16, 4, 5)))


# Sizes that depend on values, and control flow


@case
def decoder_empty_past(d: Draw) -> Case:
    """A key cache may have length zero on the first step and grow on each later one."""
    text = """g (float[N,2,S,16] x, float[N,2,P,16] past)
    => (float[N,2,S,16] y, float[N,2,T,16] present) {
        key = MatMul(x, w)
        present = Concat<axis=2>(past, key)
        keys = Transpose<perm=[0,1,3,2]>(present)
        scores = MatMul(x, keys)
        probs = Softmax(scores)
        y = MatMul(probs, present)
    }"""
    feeds = [
        {"x": d.normal(n, 2, new, 16), "past": d.normal(n, 2, old, 16)}
        for n, new, old in [(1, 5, 0), (1, 1, 5), (1, 1, 6), (2, 3, 0)]
    ]
    return Case(parse(text, w=d.weight(16, 16)), feeds)


@case
def nms_variable_detections(d: Draw) -> Case:
    """NonMaxSuppression and what follows it yield just the boxes found, even when none are."""
    text = """g (float[N,B,4] boxes, float[N,3,B] scores)
    => (int64[D,3] picked, float[D,4] found, float[D] confidence)
    <int64[1] most = {10}, float[1] overlap = {0.45}, float[1] least = {0.6},
     int64[2] columns = {0,2}> {
        picked = NonMaxSuppression<center_point_box=1>(boxes, scores, most, overlap, least)
        image_and_box = Gather<axis=1>(picked, columns)
        found = GatherND(boxes, image_and_box)
        confidence = GatherND(scores, picked)
    }"""
    feeds = [
        {"boxes": d.uniform(20, 50, n, boxes, 4), "scores": d.uniform(0, best, n, 3, boxes)}
        for n, boxes, best in [(1, 30, 0.7), (1, 30, 0.5), (1, 30, 1.0), (3, 90, 1.0)]
    ]
    return Case(parse(text), feeds)


@case
def shape_tensor_inputs(d: Draw) -> Case:
    """Output sizes follow the values of inputs, even when no input shape has changed."""
    text = """g (float[N,24] x, int64[3] shape, int64[1] k)
    => (float[?,?,?] folded, float[N,K] best, int64[N,K] where) {
        grid = Reshape(x, shape)
        folded = Softmax(grid)
        best, where = TopK(x, k)
    }"""
    feeds = [
        {"x": d.normal(n, 24), "shape": np.array(shape), "k": np.array([k])}
        for n, shape, k in [(2, [2, 4, 6], 3), (2, [2, 8, 3], 24), (3, [0, -1, 2], 1)]
    ]
    return Case(parse(text), feeds)


@case
def if_branches_differ_in_rank(d: Draw) -> Case:
    """An exported squeeze(1), an If whose branches differ in rank, works on both paths."""
    text = """g (float[N,C,5] x) => (float[?] y, int64[?] dims)
    <int64[1] one = {1}, int64[1] flat = {-1}> {
        channels = Shape<start=1, end=2>(x)
        single = Equal(channels, one)
        z = If(single) <
            then_branch = t () => (float[N,5] squeezed) { squeezed = Squeeze(x, one) },
            else_branch = e () => (float[N,C,5] same) { same = Identity(x) }>
        dims = Shape(z)
        probs = Softmax<axis=1>(z)
        y = Reshape(probs, flat)
    }"""
    return Case(parse(text), d.each("x", (2, 1, 5), (2, 3, 5), (1, 1, 5)))


@case
def loop_until_condition(d: Draw) -> Case:
    """A while Loop with a limit of INT64_MAX stops on time, and may not run at all."""
    text = """g (float[N] x) => (float[N] y, float[?] totals)
    <float goal = {20}, float growth = {1.5}> {
        start = ReduceSum<keepdims=0>(x)
        go = Less(start, goal)
        y, totals = Loop(limit, go, x) <
            body = b (int64 i, bool running, float[N] v) => (bool more, float[N] w, float total) {
                w = Mul(v, growth)
                total = ReduceSum<keepdims=0>(w)
                more = Less(total, goal)
            }>
    }"""
    starts = [[1, 2, 0.5], [9, 8, 7], [0.25, 0.125], [6, 6, 6]]
    feeds = [{"x": np.array(start, np.float32)} for start in starts]
    model = parse(text, limit=INT64_MAX.reshape(()))
    return Case(model, feeds)


# The model's interface and its file


@case
def outputs_without_work(d: Draw) -> Case:
    """Outputs may be an input, an initializer or twins; inputs may be scalars or unused."""
    text = """g (float[N,3] x, float gain, int64[N] unused, float[N,3] state)
    => (float[N,3] state, float[2,2] anchors, int64 version, float[N,3] a, float[N,3] b,
        float[N,3] copy) {
        version = Constant<value = int64 {7}>()
        y = Mul(x, gain)
        a = Identity(y)
        b = Identity(y)
        copy = Identity(x)
    }"""
    feeds = [
        {"x": d.normal(n, 3), "gain": d.normal(), "unused": d.ints(0, 9, n)}
        | {"state": d.normal(n, 3)}
        for n in (2, 5, 1)
    ]
    return Case(parse(text, anchors=d.normal(2, 2)), feeds)


@case
def nine_outputs_mixed_types(d: Draw) -> Case:
    """uint8, bool and double inputs give nine outputs in their declared order and dtypes."""
    text = """g (uint8[N,H,W,3] image, bool[N] valid, double[N] stamp)
    => (bool[N] wanted, float[N,4,H,W] features, int64[N,H,W] channel, double[N] elapsed,
        uint8[N,H,W,3] inverted, float16[N,3,H,W] planes, int32 count, int8[N,H,W,3] centred,
        float[N] brightness)
    <float full = {255}, float middle = {128}, double epoch = {1700000000.25}> {
        elapsed = Sub(stamp, epoch)
        pixels = Cast<to=1>(image)
        brightness = ReduceMean<axes=[1,2,3], keepdims=0>(pixels)
        channel = ArgMax<axis=3, keepdims=0>(pixels)
        nchw = Transpose<perm=[0,3,1,2]>(pixels)
        planes = Cast<to=10>(nchw)
        unit = Div(nchw, full)
        features = Conv(unit, w)
        negative = Sub(full, pixels)
        inverted = Cast<to=2>(negative)
        signed = Sub(pixels, middle)
        centred = Cast<to=3>(signed)
        dark = Less(brightness, middle)
        wanted = Xor(dark, valid)
        flags = Cast<to=6>(valid)
        count = ReduceSum<keepdims=0>(flags)
    }"""
    feeds = [
        {
            "image": d.ints(0, 256, n, h, w, 3, dtype=np.uint8),
            "valid": np.arange(n) % 3 != 1,
            "stamp": 1.7e9 + d.rng.uniform(1, 9, n),
        }
        for n, h, w in [(1, 4, 4), (5, 3, 7)]
    ]
    feeds[1]["image"][4, 0, 0] = 200  # a tie: ArgMax picks the first
    return Case(parse(text, w=d.weight(4, 3, 1, 1)), feeds)


@case
def odd_names_unsorted_nodes(d: Draw) -> Case:
    """Any string is a name, and nodes out of order (off spec, but common) are sorted on load."""
    text = """g (float[N,4] a, float[N,4] b) => (float[N,4] y, float[N,4] z) {
        t1 = MatMul(a, w)
        t2 = Tanh(b)
        t3 = Sub(t1, t2)
        y = Mul(t3, t1)
        z = Div(t2, c)
    }"""
    names = {
        "a": "serving/input:0",
        "b": "onnx::Tanh_1",
        "w": "class",
        "c": "0",
        "t1": "/block.0/out",
        "t2": "_block_0_out",
        "t3": 'it\'s "x", y',
        "y": "742",
        "z": "sortie finale é 出力",
    }
    model = rename(parse(text, w=d.weight(4, 4), c=d.uniform(1, 2, 4)), names)
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "batch size"
    feeds = [{names[k]: d.normal(n, 4) for k in "ab"} for n in (2, 3)]
    return Case(model, feeds, reverse_nodes=True)


@case
def opset7_legacy_semantics(d: Draw) -> Case:
    """Opset 7 keeps its meaning: weights among the inputs, attribute forms, flattened Softmax."""
    text = """g (float[N,3,4,4] x) => (float[N,3,8,10] y) {
        padded = Pad<mode="edge", pads=[0,0,0,1,0,0,0,0]>(x)
        c = Conv(padded, w, b)
        clipped = Clip<min=-0.5, max=1.0>(c)
        some = Slice<axes=[1], starts=[1], ends=[1000]>(clipped)
        up = Upsample<mode="nearest", scales=[1.0,1.0,2.0,2.0]>(some)
        y = Softmax<axis=1>(up)
    }"""
    model = parse(text, 7, w=d.normal(4, 3, 1, 1), b=d.weight(4))
    return Case(model, d.each("x", (1, 3, 4, 4), (3, 3, 4, 4)))


@case
def external_weights(d: Draw) -> Case:
    """Weights at offsets in a side file are found beside the model, from any directory."""
    text = """g (int64[N,S] ids) => (float[N,S,7] y) {
        rows = Gather(table, ids)
        h = MatMul(rows, w)
        y = Add(h, b)
    }"""
    model = parse(text, table=d.normal(50, 9), w=d.weight(9, 7), b=d.normal(7))
    feeds = [{"ids": d.ints(-50, 50, *shape)} for shape in [(1, 6), (4, 3)]]
    return Case(model, feeds, external_data=True)


@case
def local_functions(d: Draw) -> Case:
    """Nested local functions keep each call's attributes and may reuse names, even Gelu."""
    text = """g (float[N,8] x) => (float[N,8] y) {
        t = local.Block<slope=0.1>(x, w1)
        y = local.Block<slope=0.7>(t, w2)
    }
    <domain: "local", opset_import: ["": 17, "local": 1]>
    Block <slope> (x, w) => (y) {
        t = MatMul(x, w)
        u = local.Gelu<leak: float = @slope>(t)
        y = Add(x, u)
    }
    <domain: "local", opset_import: ["": 17]>
    Gelu <leak> (t) => (x) {
        x = LeakyRelu<alpha: float = @leak>(t)
    }"""
    return Case(parse(text, w1=d.weight(8, 8), w2=d.weight(8, 8)), d.each("x", (1, 8), (4, 8)))
