"""Models that reach each part of the generated host code."""

import numpy as np

from builder.test_random_graphs import random_case
from builder.test_random_scripts import CONSTANTS, Author
from support.cases import Case, f32, i64
from support.flow import Flow

NETWORK = Case(
    "a = MatMul(x, v); b = Softmax(a); y = MatMul(b, w); y1 = ArgMax<axis=1>(y)",
    sizes=[{"S": rows} for rows in (3, 500, 0, 130)],
    x=f32["S", 64],
    v=f32[64, 200].weight,
    w=f32[200, 72].weight,
)
DECODER = Case(
    """e = Gather(table, token); k = MatMul(e, keys); y1 = Concat<axis=1>(past, k)
    a = Attention<q_num_heads=2, kv_num_heads=2>(e, y1, y1); y = MatMul(a, head)""",
    opset=23,
    sizes=[{"T": length} for length in (0, 1, 70)],
    token=i64[1, 1].between(0, 50),
    past=f32[1, "T", 32],
    table=f32[50, 32].weight,
    keys=f32[32, 32].weight,
    head=f32[32, 50].weight,
)
DETECTOR = Case(
    """f = Conv<pads=[1,1,1,1]>(x, w); r = Reshape(f, flat); b, s = Split<axis=1>(r, parts)
    boxes = Transpose<perm=[0,2,1]>(b); y = NonMaxSuppression(boxes, s, most, overlap, least)""",
    x=f32["N", 16, "H", "W"],
    w=f32[6, 16, 3, 3].weight,
    flat=[0, 6, -1],
    parts=[4, 2],
    most=[20],
    overlap=[0.3],
    least=[1.0],
)
LOOP = Flow(
    """y, y1, y2 = Loop(count, go, x, z) <body = b (int64 i, bool c, float[] u, float[] v)
    => (bool d, float[] v, float[] t, float[] s) {
        d = Identity(c) m = MatMul(u, w) t = Tanh(m) s = ReduceSum<keepdims=0>(t, first) }>""",
    outputs="y, y1, y2",
    count=i64[()].between(2, 12),
    x=f32["S", 5],
    z=f32["S", 5],
    w=f32[5, 5].weight,
    go=True,
    first=[0],
)
SEQUENCES = Flow(
    """s = SplitToSequence(x) t = SequenceInsert(s, row, at) u = SequenceErase(t, last)
    y = ConcatFromSequence<axis=1>(u) y1 = SequenceAt(t, at)
    y2 = ConcatFromSequence<axis=2, new_axis=1>(t)""",
    outputs="y, y1, y2",
    x=f32["S", 3],
    row=f32[1, 3],
    at=i64[()].between(-1, 2),
    last=np.int64(-1),
)
MODELS = {
    "products": NETWORK,
    "decoder": DECODER,
    "detector": DETECTOR,
    "loop": LOOP,
    "sequences": SEQUENCES,
    "an output of two ranks": Flow(
        """n = Shape<end=1>(x) c = Equal(n, one) y1 = Neg(x) y = If(c) <
        then_branch = a () => (t) { t = Squeeze(x, first) },
        else_branch = b () => (e) { e = Abs(x) }>""",
        outputs="y, y1",
        x=f32["N", 3, 2],
        one=[1],
        first=[0],
    ),
    "recurrent": Case(
        'y, y1 = LSTM<hidden_size=5, direction="bidirectional">(x, w, r)',
        x=f32["S", "N", 3],
        w=f32[2, 20, 3].weight,
        r=f32[2, 20, 5].weight,
    ),
    "seeded random": Case("r = RandomUniformLike<seed=3.0>(x); Add(x, r)", x=f32["S", 3]),
    "slice to the end": Case(
        "Slice(x, start, stop)",
        x=f32["T", 2],
        start=i64[1].between(-3, 3),
        stop=i64[1].between(2**63 - 2, 2**63 - 1),
    ),
}


def random_script(seed):
    lines, last = Author(seed).block(["x", "z"], 4, depth=2)
    tensors = {"x": f32["N", 3], "z": f32["S", 3], "row": f32[1, 3], "w": f32[3, 3].weight}
    return Flow(f"{lines} y = Identity({last})", **tensors, **CONSTANTS)


RANDOM_MODELS = {
    **{f"graph {seed}": random_case(seed) for seed in range(12)},
    **{f"script {seed}": random_script(seed) for seed in range(6)},
}
