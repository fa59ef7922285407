"""A small Llama with each kind of cache that exporters write, and a conversation to run it on."""

import numpy as np
import onnx

from support.cases import Case, f32, i64, renamed

WIDTH, HEADS, KV_HEADS, HEAD, INNER, WORDS, ROOM = 48, 4, 2, 16, 40, 24, 160
PAIRS = {f"past_key_values.0.{kind}": f"present.0.{kind}" for kind in ("key", "value")}

_BEFORE = """x = Gather(table, ids); n = RMSNormalization(x, gain)
    q = MatMul(n, wq); k = MatMul(n, wk); v = MatMul(n, wv)"""
_AFTER = """o = MatMul(a, wo); h = Add(x, o); m = RMSNormalization(h, gain)
    g = MatMul(m, wg); u = MatMul(m, wu); s = Sigmoid(g); gs = Mul(g, s); gu = Mul(gs, u)
    d = MatMul(gu, wd); z = Add(h, d); y = MatMul(z, head)"""
_IN_HEADS = """q4 = Reshape(q, qs); k4 = Reshape(k, ks); v4 = Reshape(v, ks)
    qt = Transpose<perm=[0,2,1,3]>(q4); kt = Transpose<perm=[0,2,1,3]>(k4)
    vt = Transpose<perm=[0,2,1,3]>(v4)
    qr = RotaryEmbedding(qt, cos, sin, positions); kr = RotaryEmbedding(kt, cos, sin, positions)"""
_JOINED = "at = Transpose<perm=[0,2,1,3]>(a4); a = Reshape(at, flat)"
_ATTENTION = {
    "Concat": f"""{_IN_HEADS}; y1 = Concat<axis=2>(pk, kr); y2 = Concat<axis=2>(pv, vt)
        a4 = Attention(qr, y1, y2, mask); {_JOINED}""",
    "TensorScatter": f"""{_IN_HEADS}
        y1 = TensorScatter(pk, kr, starts); y2 = TensorScatter(pv, vt, starts)
        a4 = Attention(qr, y1, y2, mask); {_JOINED}""",
    "GroupQueryAttention": f"""
        count = ReduceSum<keepdims=0>(ones, one)
        last64 = Sub(count, one); last = Cast<to=6>(last64)
        total64 = Shape<start=1>(ones); total1 = Cast<to=6>(total64); total = Squeeze(total1)
        a, y1, y2 = com.microsoft.GroupQueryAttention<num_heads={HEADS}, kv_num_heads={KV_HEADS}, \
            do_rotary=1>(q, k, v, pk, pv, last, total, cos, sin)""",
}
KINDS = tuple(_ATTENTION)


def decoder(kind):
    angles = np.arange(ROOM)[:, None] * 0.6 ** np.arange(HEAD // 2)
    past = f32["N", KV_HEADS, "T", HEAD]
    sizes = {"wq": HEADS * HEAD, "wk": KV_HEADS * HEAD, "wv": KV_HEADS * HEAD}
    sizes |= {"wg": INNER, "wu": INNER, "head": WORDS}
    if kind == "GroupQueryAttention":
        others = {"ones": i64["N", "L"], "one": [np.int64(1)]}
    else:
        others = {"positions": i64["N", "S"], "mask": f32["N", 1, "S", "L"]}
        others |= {"starts": i64["N"]} if kind == "TensorScatter" else {}
        shapes = {"qs": [HEADS, HEAD], "ks": [KV_HEADS, HEAD], "flat": [HEADS * HEAD]}
        others |= {name: np.array([0, 0, *last]) for name, last in shapes.items()}
    case = Case(
        "\n".join(x.strip() for x in (_BEFORE, _ATTENTION[kind], _AFTER)),
        opset=24,
        ids=i64["N", "S"],
        pk=past,
        pv=past,
        table=f32[WORDS, WIDTH].weight,
        gain=f32[WIDTH].between(0.5, 1.5).weight,
        wo=f32[HEADS * HEAD, WIDTH].weight,
        wd=f32[INNER, WIDTH].weight,
        cos=np.cos(angles).astype("f4"),
        sin=np.sin(angles).astype("f4"),
        **{name: f32[WIDTH, size].weight for name, size in sizes.items()},
        **{name: np.array(x) if isinstance(x, list) else x for name, x in others.items()},
    )
    model = case.model()
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    names = zip(("pk", "pv", "y1", "y2"), (*PAIRS, *PAIRS.values()), strict=True)
    return renamed(model, dict(names))


def first_caches(kind, batch, room=ROOM):
    shape = (batch, KV_HEADS, room * (kind == "TensorScatter"), HEAD)
    return {name: np.zeros(shape, "f4") for name in PAIRS}


def feeds_for(kind, batch, past, count, room=ROOM):
    """The inputs, apart from the caches, for `count` tokens that follow `past` others."""
    feeds = {"ids": np.random.default_rng(past).integers(0, WORDS, (batch, count))}
    if kind == "GroupQueryAttention":
        return feeds | {"ones": np.ones((batch, past + count), "i8")}
    positions = np.tile(np.arange(past, past + count), (batch, 1))
    keys = np.arange(room if kind == "TensorScatter" else past + count)
    mask = np.where(keys <= positions[:, None, :, None], 0, -np.inf).astype("f4")
    feeds |= {"positions": positions, "mask": mask}
    return feeds | ({"starts": np.full(batch, past)} if kind == "TensorScatter" else {})
