"""Each operator against ONNX Runtime, on every back end, with fixed and with symbolic shapes."""

import numpy as np
import pytest

import tempra
from support.cases import Case, boolean, build, f16, f32, f64, i8, i32, i64, u8
from tempra.graph import primitives as p

X, IMAGE = f32["N", "S", 5], f32["N", 6, "H", "W"]
POSITIVE, CHANNEL = X.between(0.1, 4), f32[6].between(0.5, 2).weight
PLANES = f32[1, 2, "H", "W"]
FEW = [{"N": 2, "S": 4, "H": 3, "W": 5}, {"N": 1, "S": 1, "H": 5, "W": 3}]  # quick to interpret
END, START = [2**63 - 1], [-(2**63)]
SPECIAL = np.array(
    [0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 88, -104, 1e-30, 2.5, -3.5], np.float32
)


def each(names, arguments, **tensors):
    """One model with an output for each of some operators."""
    return Case(
        "\n".join(f"y{n} = {name}{arguments}" for n, name in enumerate(names.split())), **tensors
    )


CASES = {
    # Pointwise
    "rounding": each("Abs Neg Floor Ceil Round Sign Identity Dropout", "(x)", x=X),
    "transcendental": each("Exp Sin Cos Tanh Erf Sigmoid", "(x)", x=X),
    "from the library": each("Tan Asin Acos Atan Sinh Cosh Asinh Atanh", "(x)", x=X.between(-1, 1)),
    "inverse hyperbolic cosine": Case("Acosh(x)", x=X.between(1, 1e30)),
    "shrink": each("Shrink Shrink<bias=1.5,lambd=0.25>", "(x)", x=X),
    "dropout keeps everything": Case("y0, y1 = Dropout(x, ratio)", x=X, ratio=0.3),
    "shifts": each(
        'BitShift<direction="LEFT"> BitShift<direction="RIGHT">',
        "(a, b)",
        a=u8["T"].between(0, 256),
        b=u8["T"].between(0, 8),
    ),
    "of positives": each("Sqrt Log Reciprocal", "(x)", x=POSITIVE),
    "activations": each(
        "Relu LeakyRelu ThresholdedRelu Elu Selu Celu Softplus Softsign", "(x)", x=X
    ),
    "gated activations": each(
        'HardSigmoid HardSwish Mish Gelu Gelu<approximate="tanh">', "(x)", x=X
    ),
    "swish": Case("Swish<alpha=1.5>(x)", x=X, opset=24),
    "special values": Case(
        "x = Mul(s, one); y0 = Relu(x); y1 = Tanh(x); y2 = Sigmoid(x); y3 = Erf(x); y4 = IsNaN(x)\n"
        "y5 = IsInf<detect_negative=0>(x); y6 = Round(x); y7 = Max(x, one); y8 = Cast<to=9>(x)",
        s=SPECIAL,
        one=f32[1].between(1, 1),
    ),
    "arithmetic broadcasts": each(
        "Add Sub Mul Div Max Min Sum Mean PRelu", "(x, z)", x=X, z=f32["S", 1]
    ),
    "comparisons": each(
        "Less LessOrEqual Greater GreaterOrEqual Equal",
        "(x, z)",
        x=i32["N", 9].between(0, 3),
        z=i32[9].between(0, 3),
    ),
    "logic": Case(
        "y0 = And(a, b); y1 = Or(a, b); y2 = Xor(a, b); y3 = Not(a); y4 = Where(a, x, z)",
        a=boolean["N", "S", 5],
        b=boolean[5],
        x=X,
        z=f32[()],
    ),
    "bits": Case(
        "y0 = BitwiseAnd(a, b); y1 = BitwiseOr(a, b); y2 = BitwiseXor(a, b); y3 = BitwiseNot(a)",
        a=u8["T"],
        b=u8["T"],
    ),
    "int64 is exact": each(
        "Add Sub Div Mod Max",
        "(a, b)",
        a=i64["T"].between(-(2**61), 2**61),
        b=i64["T"].between(1, 2**40),
    ),
    "signs of remainders": Case(
        "d = Sub(b, half); y0 = Mod(a, d); y1 = Mod<fmod=1>(a, d); y2 = Div(a, d)",
        a=i32["T", 2],
        b=i32["T", 2].between(1, 8),
        half=np.array([0, 9], np.int32),
    ),
    "float remainder": Case("Mod<fmod=1>(x, z)", x=X, z=POSITIVE),
    "double is exact": each("Add Mul Div", "(a, b)", a=f64["T"], b=f64["T"].between(1e9, 2e9)),
    "powers": Case("y0 = Pow(x, three); y1 = Pow(p, x)", x=X, p=POSITIVE, three=3.0),
    "integer powers": Case("Pow(a, b)", a=i64["T"].between(-5, 6), b=i64["T"].between(0, 20)),
    "clip": Case("y0 = Clip(x, low, high); y1 = Clip(x, , high)", x=X, low=-0.5, high=f32[()]),
    "clip by attributes": Case("Clip<min=-0.5, max=1.0>(x)", x=X, opset=9),
    "casts": Case(
        "y0 = Cast<to=6>(x); y1 = Cast<to=10>(x); y2 = Cast<to=11>(x); y3 = CastLike(b, x); "
        "y4 = Cast<to=1>(c); y5 = Cast<to=3>(b)",
        x=X.between(-99, 99),
        b=u8["T"],
        c=boolean["T"],
    ),
    "sizes that may be one": Case(
        "Add(a, b)",
        a=f32["N", "S"],
        b=f32["T", 1],
        sizes=[{"N": 3, "S": 4, "T": 3}, {"N": 1, "S": 2, "T": 5}, {"N": 4, "S": 1, "T": 1}],
    ),
    "empty tensors": Case(
        "r = Relu(x); y0 = ReduceSum(r, axes); y1 = MatMul(r, w); y2 = Softmax(r)",
        x=X,
        axes=[1],
        w=f32[5, 3].weight,
        sizes=[{"N": 2, "S": 3}, {"N": 0, "S": 3}, {"N": 2, "S": 0}],
    ),
    "scalars": Case("Mul(a, b)", a=f32[()], b=f32[()]),
    # Data movement
    "shape arithmetic": Case(
        "s = Shape(x); n = Gather(s, zero); rows = Unsqueeze(n, first); "
        "t = Concat<axis=0>(rows, rest)\n"
        "y0 = Reshape(x, t); y1 = Size(x); y2 = Shape<start=-2>(x); "
        "y3 = ConstantOfShape<value=float[1] {2}>(s)",
        x=X,
        zero=0,
        first=[0],
        rest=[-1],
    ),
    "constants": Case(
        "c = Constant<value_floats=[1.0,2.0,4.0,8.0,3.0]>(); y0 = Mul(x, c); "
        "y1 = Constant<value_int=7>()",
        x=X,
    ),
    "ranges": Case(
        "s = Shape(x); n = Gather(s, one); y0 = Range(one, n, two); y1 = Range(n, one, back); "
        "y2 = Range(a, b, c)",
        x=X,
        one=1,
        two=2,
        back=-3,
        a=0.5,
        b=3.0,
        c=0.75,
    ),
    "views": Case(
        "t = Transpose<perm=[2,0,1]>(x); y0 = Flatten<axis=2>(t); y1 = Reshape(t, keep); "
        "u = Unsqueeze(t, axes); y2 = Squeeze(u, axes)",
        x=X,
        keep=[0, -1],
        axes=[1, -1],
    ),
    "views by attributes": Case(
        "u = Unsqueeze<axes=[0]>(x); y0 = Squeeze<axes=[0]>(u); "
        "y1 = Slice<starts=[1], ends=[4], axes=[2]>(x)\n"
        "y2, y3 = Split<axis=2, split=[2,3]>(x); y4 = Pad<pads=[0,1,0,0,0,2], value=3.0>(x)",
        x=X,
        opset=9,
    ),
    "slices clamp": Case(
        "y0 = Slice(x, m1, start, one, m1); y1 = Slice(x, m3, end, one); "
        "y2 = Slice(x, end, zero, one, m3); y3 = Slice(x, one, m3, one, two)",
        x=X,
        m1=[-1],
        m3=[-3],
        zero=[0],
        one=[1],
        two=[2],
        start=START,
        end=END,
    ),
    "uneven split": Case("y0, y1, y2 = Split<axis=2, num_outputs=3>(x)", x=X),
    "expand and tile": Case(
        "y0 = Expand(z, shape); y1 = Tile(x, times)",
        x=X,
        z=f32["S", 1],
        shape=[2, 1, 3],
        times=[2, 1, 3],
    ),
    "concat": Case(
        "r = Exp(z); y0 = Concat<axis=1>(x, r, x); y1 = Concat<axis=-1>(x, x)",
        x=X,
        z=f32["N", "T", 5],
    ),
    "pads": Case(
        'y0 = Pad(x, p, v); y1 = Pad<mode="edge">(x, p); y2 = Pad<mode="reflect">(x, p); '
        'y3 = Pad<mode="wrap">(x, p); y4 = Pad(x, crop, , axes)',
        x=IMAGE,
        p=[0, 0, 2, 1, 0, 0, 1, 3],
        v=7.0,
        crop=[-1, 2],
        axes=[-1],
    ),
    "depth and space": Case(
        'y0 = DepthToSpace<blocksize=2>(x); y1 = DepthToSpace<blocksize=2, mode="CRD">(x); '
        "y2 = SpaceToDepth<blocksize=2>(y0)",
        x=f32["N", 8, "H", 3],
    ),
    "gather": Case(
        "y0 = Gather(table, ids); y1 = Gather<axis=2>(x, few); y2 = Gather<axis=1>(x, last)",
        table=f32[50, 9].weight,
        ids=i64["N", "S"].between(-50, 50),
        x=X,
        few=i32[3].between(-5, 5),
        last=-1,
    ),
    "gather elements": Case(
        "GatherElements<axis=2>(x, at)", x=X, at=i64["N", "S", 2].between(-5, 5)
    ),
    "gather nd": Case(
        "y0 = GatherND(z, at); y1 = GatherND<batch_dims=2>(x, each)",
        z=f32[4, 6, 3],
        at=i64["T", 2].between(0, 4),
        x=X,
        each=i64["N", "S", 1].between(0, 5),
    ),
    "triangles": Case("y0 = Trilu(x); y1 = Trilu<upper=0>(x, k)", x=X, k=i64[()].between(-2, 3)),
    "one hot": Case(
        "OneHot<axis=1>(at, depth, values)",
        at=i64["N", "S"].between(-6, 6),
        depth=6,
        values=[2.0, 5.0],
    ),
    "a sequence joined": Case(
        "s = SequenceConstruct(x, z); y = ConcatFromSequence<axis=1>(s)", x=X, z=f32["N", "T", 5]
    ),
    "eye": Case("y0 = EyeLike<k=1>(x); y1 = EyeLike<dtype=7, k=-2>(x)", x=f32["S", "T"]),
    "sequences reversed": Case(
        "y0 = ReverseSequence<batch_axis=0, time_axis=1>(x, n); y1 = ReverseSequence(z, n)",
        x=f32["N", "H", 3],
        z=f32["H", "N"],
        n=i64["N"].between(1, 7),
    ),
    "writes to a cache": Case(
        'y0 = TensorScatter(cache, new, at); y1 = TensorScatter<mode="circular">(cache, new, far)\n'
        "y2 = TensorScatter(cache, new)",
        cache=f32["N", 1, 40, 3],
        new=f32["N", 1, "S", 3],
        at=i64["N"].between(0, 8),
        far=i64["N"].between(30, 99),
        opset=24,
    ),
    "n-grams": Case(
        "\n".join(
            f'y{n} = TfIdfVectorizer<mode="{mode}", min_gram_length=1, max_gram_length=3, '
            "max_skip_count=2, ngram_counts=[0,2,6], pool_int64s=[2,0,1,1,0,2,1,2,0], "
            "ngram_indexes=[0,1,2,3,4], weights=[0.5,2.0,3.0,4.0,5.0]>(x)"
            for n, mode in enumerate(["TF", "IDF", "TFIDF"])
        ),
        x=i32["N", "S"].between(0, 3),
    ),
    # Reductions
    "reductions of rows": each(
        "ReduceSum ReduceMax ReduceMin ReduceMean ReduceL1 ReduceL2 "
        "ReduceSumSquare ReduceLogSumExp",
        "(x, axes)",
        x=f32["N", "T"],
        axes=[-1],
    ),
    "reductions of columns": each(
        "ReduceSum ReduceProd ReduceMax ReduceLogSum", "<keepdims=0>(x, axes)", x=POSITIVE, axes=[1]
    ),
    "reductions of everything": Case(
        "y0 = ReduceSum(x); y1 = ReduceMax<keepdims=0>(n); "
        "y2 = ReduceSum<noop_with_empty_axes=1>(x); y3 = ReduceMin(b)",
        x=X,
        n=i8["T", 3],
        b=boolean["T"],
    ),
    "reduction by attribute": Case("ReduceMean<axes=[0,2]>(x)", x=X, opset=13),
    "long reductions": Case(
        "y0 = ReduceMean(x, last); y1 = ReduceMean(z, middle)",
        x=f32["N", 9001].between(0, 1),
        z=f32["N", 1500, 8].between(0, 1),
        last=[1],
        middle=[1],
    ),
    "arg extremes break ties": Case(
        "y0 = ArgMax<axis=1>(x); y1 = ArgMin<axis=2, keepdims=0, select_last_index=1>(x)",
        x=i32["N", "T", 5].between(0, 3),
    ),
    "softmax": Case("y0 = Softmax(x); y1 = Softmax<axis=1>(x); y2 = LogSoftmax<axis=1>(x)", x=X),
    "hardmax breaks ties": Case("r = Round(x); y0 = Hardmax(r); y1 = Hardmax<axis=1>(r)", x=X),
    "old softmax spans trailing axes": each(
        "Softmax LogSoftmax Hardmax", "<axis=1>(x)", x=X, opset=11
    ),
    "large logits do not overflow": Case("Softmax(x)", x=f32[4, "T"].between(1e4, 2e4)),
    "layer norm": Case(
        "y0 = LayerNormalization(x, g, b); y1 = LayerNormalization<axis=1, epsilon=0.1>(z, h)",
        x=f32["N", "S", 40],
        g=f32[40].weight,
        b=f32[40].weight,
        z=f32["N", 3, 7],
        h=f32[3, 7].weight,
    ),
    "layer norm's statistics": Case("y0, y1, y2 = LayerNormalization(x, g)", x=X, g=f32[5].weight),
    "other norms": each(
        "LpNormalization LpNormalization<p=1,axis=1> LRN<size=3,alpha=0.5> "
        "MeanVarianceNormalization MeanVarianceNormalization<axes=[1,3]>",
        "(x)",
        x=IMAGE,
    ),
    "batch norm of each position": Case(
        "BatchNormalization<spatial=0>(x, v, v, v, v)",
        x=f32["N", 3, 4],
        v=f32[3, 4].between(0.5, 2).weight,
        opset=7,
    ),
    "batch norm by the batch": Case(
        "y0, y1, y2 = BatchNormalization<training_mode=1>(x, g, g, m, v)",
        x=IMAGE,
        g=CHANNEL,
        m=f32[6],
        v=f32[6],
    ),
    "rms norm": Case("RMSNormalization(x, g)", x=X, g=f32[5].weight, opset=23),
    "channel norms": Case(
        "y0 = InstanceNormalization(x, g, b); y1 = GroupNormalization<num_groups=2>(x, g, b); "
        "y2 = BatchNormalization(x, g, b, m, v)",
        x=IMAGE,
        g=CHANNEL,
        b=CHANNEL,
        m=CHANNEL,
        v=CHANNEL,
    ),
    # Layers
    "matmul by weights": Case("MatMul(x, w)", x=f32["N", "S", 37], w=f32[37, 21].weight),
    "matmul broadcasts": Case("MatMul(a, b)", a=f32["N", 1, "S", "T"], b=f32[3, "T", "W"]),
    "matmul of vectors": Case(
        "y0 = MatMul(v, m); y1 = MatMul(x, v); y2 = MatMul(v, v)", v=f32[5], m=f32["N", 5, "T"], x=X
    ),
    "matmul of other types": Case(
        "y0 = MatMul(a, b); y1 = MatMul(c, d)",
        a=i64["S", 4],
        b=i64[4, 3],
        c=f64["S", "T"],
        d=f64["T", 2],
    ),
    "matmul of nothing": Case(
        "MatMul(a, b)", a=f32[3, "T"], b=f32["T", 4], sizes=[{"T": 2}, {"T": 0}]
    ),
    "gemm": Case(
        "y0 = Gemm<alpha=0.5, beta=2.0, transB=1>(a, w, c); y1 = Gemm<transA=1>(a, a)",
        a=f32["S", 12],
        w=f32[7, 12].weight,
        c=f32[7].weight,
    ),
    "einsum": Case(
        'y0 = Einsum<equation="nsc, ntc -> nst">(x, z); y1 = Einsum<equation="...c,dc">(x, w)\n'
        'y2 = Einsum<equation="ii->i">(m); y3 = Einsum<equation="nsc,cd,nTd->Ts">(x, m, z)\n'
        'y4 = Einsum<equation="nsc->">(x); y5 = Einsum<equation="i,j">(v, v)',
        x=X,
        z=f32["N", "T", 5],
        w=f32[3, 5].weight,
        m=f32[5, 5],
        v=f32["W"],
    ),
    "einsum broadcasts": Case(
        'Einsum<equation="...ij,...jk->...ik">(a, b)', a=i32["N", 1, 2, "S"], b=i32[1, 3, "S", 4]
    ),
    "determinants": Case(
        "y0 = Det(a); y1 = Det(b); y2 = Det(singular)",
        a=f32["N", 5, 5],
        b=f32[1, 1],
        singular=[[0.0, 1.0, 2.0], [0.0, 3.0, 4.0], [0.0, 5.0, 7.0]],
    ),
    "attention with a cache": Case(
        "y0, y1, y2 = Attention<is_causal=1>(q, k, v, , old_k, old_v)",
        q=f32["N", 4, "S", 8],
        k=f32["N", 2, "S", 8],
        v=f32["N", 2, "S", 5],
        old_k=f32["N", 2, "T", 8],
        old_v=f32["N", 2, "T", 5],
        opset=23,
    ),
    "attention with masks": Case(
        "y0 = Attention<q_num_heads=2, kv_num_heads=1, softcap=2.0>(q, k, k, bias)\n"
        "y1 = Attention<q_num_heads=2, kv_num_heads=1, scale=0.7>(r, k, k, keep)",
        r=f32["N", "S", 16],
        q=f32["N", "S", 16],
        k=f32["N", "W", 8],
        bias=f32["N", 1, "S", "W"],
        keep=boolean["S", "W"],
        opset=23,
    ),
    "rotary positions": Case(
        "y0 = RotaryEmbedding(x, cos, sin, at)\n"
        "y1 = RotaryEmbedding<interleaved=1, num_heads=2, rotary_embedding_dim=4>(z, cos, sin, at)",
        x=f32["N", 3, "S", 4],
        z=f32["N", "S", 12],
        cos=f32[50, 2].weight,
        sin=f32[50, 2].weight,
        at=i64["N", "S"].between(0, 50),
        opset=23,
    ),
    "conv": Case(
        "Conv<pads=[1,1,1,1]>(x, w, b)",
        x=f32["N", 16, "H", "W"],
        w=f32[20, 16, 3, 3].weight,
        b=f32[20].weight,
    ),
    "conv of an image": Case(
        "Conv<pads=[3,3,3,3], strides=[2,2]>(x, w)",
        x=f32["N", 3, "H", "W"],
        w=f32[8, 3, 7, 7].weight,
    ),
    "conv of patches": Case(
        "Conv<strides=[4,4]>(x, w)", x=f32["N", 3, "H", "W"], w=f32[8, 3, 4, 4].weight
    ),
    "conv of one pixel": Case(
        "y0 = Conv<strides=[2,2]>(x, w); y1 = Conv<pads=[1,0,0,1]>(x, w)",
        x=IMAGE,
        w=f32[5, 6, 1, 1].weight,
    ),
    "conv in groups": Case(
        "Conv<group=2, pads=[0,3,2,1], dilations=[2,3]>(x, w)", x=IMAGE, w=f32[10, 3, 3, 2].weight
    ),
    "conv pads itself": Case(
        'y0 = Conv<auto_pad="SAME_UPPER", strides=[2,2]>(x, w); '
        'y1 = Conv<auto_pad="SAME_LOWER", strides=[3,1]>(x, w)',
        x=IMAGE,
        w=f32[4, 6, 3, 4].weight,
    ),
    "depthwise": Case(
        "y0 = Conv<group=6, pads=[1,1,1,1]>(x, w); "
        "y1 = Conv<group=6, pads=[2,2,2,2], strides=[2,2]>(x, v); y2 = Conv<group=6>(x, twice)",
        x=IMAGE,
        w=f32[6, 1, 3, 3].weight,
        v=f32[6, 1, 5, 5].weight,
        twice=f32[12, 1, 2, 2].weight,
    ),
    "conv in one and three dimensions": Case(
        "y0 = Conv<pads=[2,1]>(line, w); y1 = Conv<pads=[1,0,1,1,0,1]>(cube, v); "
        "y2 = Conv<group=4, pads=[1,1]>(line, u)",
        line=f32["N", 4, "T"],
        w=f32[5, 4, 3].weight,
        cube=f32["N", 2, 3, "H", 4],
        v=f32[3, 2, 2, 3, 2].weight,
        u=f32[4, 1, 3].weight,
    ),
    "free sizes that weights decide": Case(
        "y0 = Conv<pads=[1,1,1,1]>(x, w); y1 = Conv<group=6>(x, d); y2 = MatMul(x, m)",
        x=f32["N", "C", "H", "W"],
        w=f32[4, 6, 3, 3].weight,
        d=f32[6, 1, 2, 2].weight,
        m=f32[5, 3].weight,
        sizes=[{"N": 2, "C": 6, "H": 4, "W": 5}, {"N": 1, "C": 6, "H": 3, "W": 5}],
    ),
    "conv by an input": Case("Conv(x, w)", x=IMAGE, w=f32[4, 6, 2, 2]),
    "transposed conv": Case(
        "y0 = ConvTranspose<group=2, strides=[2,3], dilations=[3,1], pads=[2,0,1,1], "
        "output_padding=[1,2]>(x, w, b); y1 = ConvTranspose<strides=[2,2], pads=[2,0,0,3]>(x, v)",
        x=f32["N", 4, "W", 3],
        w=f32[4, 3, 3, 2].weight,
        b=CHANNEL,
        v=f32[4, 5, 2, 2].weight,
    ),
    "transposed conv pads itself": Case(
        'y0 = ConvTranspose<auto_pad="SAME_UPPER", strides=[2,3]>(x, w, b)\n'
        'y1 = ConvTranspose<auto_pad="SAME_LOWER", strides=[2,1], dilations=[1,2]>(x, w)\n'
        "y2 = ConvTranspose<output_shape=[8,7], strides=[3,2]>(z, w)",
        x=f32["N", 4, "W", 3],
        z=f32["N", 4, 3, 3],
        w=f32[4, 6, 3, 4].weight,
        b=CHANNEL,
    ),
    "transposed conv of lines": Case(
        "y0 = ConvTranspose<strides=[8], pads=[4,4]>(x, w); "
        "y1 = ConvTranspose<strides=[3], group=4>(x, short); "
        "y2 = ConvTranspose<strides=[2], pads=[3,0], output_padding=[1]>(x, short)",
        x=f32["N", 4, "W"],
        w=f32[4, 3, 16].weight,
        short=f32[4, 1, 2].weight,
    ),
    "deformable conv": Case(
        "DeformConv<group=2, offset_group=3, pads=[1,0,1,1]>(x, w, offset, b, mask)",
        x=IMAGE,
        w=f32[6, 3, 3, 2].weight,
        offset=f32["N", 36, "H", "W"].between(-3, 3),
        b=CHANNEL,
        mask=f32["N", 18, "H", "W"],
        sizes=FEW,
    ),
    **{
        f"grid sample, {padding}": Case(
            "\n".join(
                f'y{n} = GridSample<mode="{mode}", padding_mode="{padding}", '
                f"align_corners={corners}>(x, grid)"
                for n, (mode, corners) in enumerate(
                    [("nearest", 0), ("linear", 0), ("linear", 1), ("cubic", 1)]
                )
            ),
            x=f32["N", 2, "H", "W"],
            grid=f32["N", "S", 3, 2].between(-2, 2),
        )
        for padding in ("zeros", "border", "reflection")
    },
    "grid sample of volumes": Case(
        "GridSample(x, grid)", x=f32["N", 2, 3, "H", 4], grid=f32["N", 2, "S", 3, 3]
    ),
    "regions aligned": Case(
        "y0 = RoiAlign<output_height=2, output_width=3, sampling_ratio=2>(x, rois, images)\n"
        'y1 = RoiAlign<mode="max", sampling_ratio=1, spatial_scale=0.5, '
        'coordinate_transformation_mode="output_half_pixel">(x, rois, images)',
        x=f32[2, 3, "H", "W"],
        rois=f32["S", 4].between(-2, 12),
        images=i64["S"].between(0, 2),
        sizes=FEW,
    ),
    "columns to an image": Case(
        "Col2Im<strides=[2,1], dilations=[1,2], pads=[1,0,0,2]>(x, image, block)",
        x=f32["N", 12, 15],
        image=[7, 5],
        block=[3, 2],
    ),
    "fourier transforms": Case(
        "y0 = DFT(x); y1 = DFT<inverse=1>(z, , first); y2 = DFT<onesided=1>(x, length)\n"
        "y3 = DFT<inverse=1, onesided=1>(z, length)",
        x=f32["N", 7, 1],
        z=f32[5, 6, 2],
        first=0,
        length=10,
    ),
    "long fourier transforms": Case(
        "y0 = DFT<onesided=1>(x); y1 = DFT<inverse=1>(z, length)",
        x=f32["N", 1024, 1],
        z=f32[1, 700, 2],
        length=1024,
        sizes=[{"N": 2}],
    ),
    "spectrogram": Case(
        "hann = HannWindow(length); y0 = STFT(x, step, hann); y1 = HammingWindow(length)\n"
        "y2 = BlackmanWindow<periodic=0>(length); "
        "y3 = MelWeightMatrix(bands, length, rate, low, high)",
        x=f32["N", "T", 1],
        sizes=[{"N": 2, "T": 99}, {"N": 1, "T": 32}],
        length=32,
        step=5,
        bands=6,
        rate=16000,
        low=20.0,
        high=7000.0,
    ),
    "resize to the nearest": Case(
        'y0 = Resize(x, , scales); y1 = Resize<nearest_mode="ceil", axes=[3,2]>(x, , , sides)\n'
        'y2 = Resize<nearest_mode="floor", '
        'coordinate_transformation_mode="asymmetric">(x, , twice)',
        x=PLANES,
        scales=[1.0, 1.0, 2.5, 0.75],
        twice=[1.0, 1.0, 2.0, 2.0],
        sides=[7, 10],
    ),
    "resize smoothly": Case(
        'y0 = Resize<mode="linear">(x, , scales); y1 = Resize<mode="cubic">(x, , , shape)\n'
        'y2 = Resize<mode="cubic", exclude_outside=1, cubic_coeff_a=-0.5>(x, , scales)\n'
        + "\n".join(
            f'y{n} = Resize<mode="linear", coordinate_transformation_mode="{mode}">(x, , scales)'
            for n, mode in enumerate(
                ["align_corners", "pytorch_half_pixel", "half_pixel_symmetric"], 3
            )
        ),
        x=PLANES,
        scales=[1.0, 1.0, 2.5, 0.3],
        shape=[1, 2, 7, 10],
    ),
    "resize with antialiasing": Case(
        'y0 = Resize<mode="linear", antialias=1>(x, , scales)\n'
        'y1 = Resize<mode="cubic", antialias=1, exclude_outside=1>(x, , , shape)',
        x=PLANES,
        scales=[1.0, 1.0, 1.5, 0.4],
        shape=[1, 2, 2, 7],
        sizes=FEW,
    ),
    "resize keeps the aspect": each(
        'Resize<mode="linear",axes=[2,3],keep_aspect_ratio_policy="not_larger"> '
        'Resize<mode="linear",axes=[2,3],keep_aspect_ratio_policy="not_smaller">',
        "(x, , , sides)",
        x=PLANES,
        sides=[7, 8],
    ),
    "resize a region": Case(
        'Resize<mode="linear", coordinate_transformation_mode="tf_crop_and_resize", '
        "extrapolation_value=9.0>(x, roi, , shape)",
        x=PLANES,
        roi=[0.0, 0.0, -0.2, 0.3, 1.0, 1.0, 0.7, 1.3],
        shape=[1, 2, 4, 7],
    ),
    "the first resize": each(
        'Resize Resize<mode="linear">', "(x, by)", x=PLANES, by=[1.0, 1.0, 0.75, 1.5], opset=10
    ),
    "upsample": Case(
        "y0 = Upsample<scales=[1.0,1.0,2.0,3.0]>(x)\n"
        'y1 = Upsample<mode="linear", scales=[1.0,1.0,2.0,1.5]>(x)',
        x=PLANES,
        opset=7,
    ),
    "pools": Case(
        "y0 = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(x); "
        "y1 = AveragePool<kernel_shape=[3,2], pads=[1,0,2,1]>(x)\n"
        "y2 = GlobalAveragePool(x); y3 = GlobalMaxPool(x); "
        "y4 = MaxPool<kernel_shape=[2,2], dilations=[2,3]>(x)",
        x=IMAGE,
    ),
    "pools round up": Case(
        "y0 = MaxPool<kernel_shape=[2,2], strides=[2,2], pads=[1,0,1,0], ceil_mode=1>(x)\n"
        "y1 = AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,0,1,1], ceil_mode=1, "
        "count_include_pad=1>(x)",
        x=IMAGE,
        opset=22,
    ),
    "where pools peak": Case(
        "r = Round(x); y0, y1 = MaxPool<kernel_shape=[3,2], strides=[2,2], pads=[1,0,1,1]>(r)\n"
        "y2, y3 = MaxPool<kernel_shape=[2,2], dilations=[2,1], storage_order=1, ceil_mode=1>(r)",
        x=IMAGE,
    ),
    "norms of windows": each(
        "LpPool<kernel_shape=[2,3],strides=[2,2],pads=[1,1,0,1]> LpPool<kernel_shape=[2,2],p=3> "
        "GlobalLpPool<p=1>",
        "(x)",
        x=IMAGE,
    ),
    "hardmax of nothing": Case("Hardmax<axis=0>(x)", x=f32["N", 3], sizes=[{"N": 2}, {"N": 0}]),
    "large pool": Case("AveragePool<kernel_shape=[7,7], pads=[3,3,3,3]>(x)", x=IMAGE),
    "a float16 model": Case(
        "h = MatMul(x, w); n = LayerNormalization(h, g); y = Softmax(n)",
        x=f16["S", 24],
        w=f16[24, 16].weight,
        g=f16[16].weight,
    ),
}


@pytest.mark.parametrize("symbolic", [False, True], ids=["fixed", "symbolic"])
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_matches_onnx_runtime(case, symbolic, backend):
    case.check(backend, symbolic)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_numpy_meaning_matches_onnx_runtime(case):
    case.check_meaning()


@pytest.mark.parametrize("name", ["attention with a cache", "attention with masks"])
def test_the_attention_operator_is_fused(name):
    kinds = {type(value.op) for value in CASES[name].optimized_graph()}
    assert p.Attention in kinds
    assert kinds.isdisjoint([p.MatMul, p.Softmax])


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        (Case("Clip<min=2.0>(x)", x=np.int32([1, 5]), opset=9), [2, 5]),
        (Case("Gemm<alpha=0.5, beta=1.5>(x, x, x)", x=np.int32([[3]])), [[9]]),
        (Case("Pow(x, n)", x=np.float16([-1]), n=np.int32([2049])), [-1]),
    ],
    ids=["an open end", "fractional factors", "an odd exponent"],
)
def test_settings_are_not_rounded_to_the_tensors_type(case, expected):
    assert build(case.model(), "cpu").run({})["y"].tolist() == expected


def test_blended_integers_are_rounded_and_stay_in_range(backend):
    case = Case('Resize<mode="cubic">(x, , by)', x=u8[4], by=[2.0])
    y = build(case.model(), backend).run({"x": np.uint8([0, 0, 255, 255])})["y"]
    assert y.tolist() == [0, 0, 0, 58, 197, 255, 255, 255]


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("writes to a cache", {"at": np.int64([0, 34])}, "written at 34 does not fit"),
        ("writes to a cache", {"far": np.int64([-1, 0])}, "written at -1 does not fit"),
        ("sequences reversed", {"n": np.int64([3, 10])}, "a length of 10 does not fit"),
        ("rotary positions", {"at": np.full((2, 7), 50)}, "index 50 in 'at' is out of range"),
    ],
)
def test_positions_from_data_are_checked(name, changes, message, backend):
    case = CASES[name]
    with pytest.raises(tempra.Error, match=f"'node.*{message}"):
        build(case.model(), backend).run(case.feeds() | changes)
