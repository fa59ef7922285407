"""Fused graphs keep their meaning, and really are fused."""

import numpy as np
import pytest

from support.cases import Case, boolean, f32, i64
from tempra.lowering.fusion import lower

TOKENS, IMAGE, HEADS = f32["N", "S", 32], f32["N", 16, "H", "W"], f32["N", 2, "T", 24]
SQUARE, VECTOR = f32[32, 32].weight, f32[32].weight
FILTERS, CHANNEL = f32[16, 16, 3, 3].weight, f32[16].between(0.5, 2).weight
LOWEST = np.finfo(np.float32).min
SCORES = "kt = Transpose<perm=[0,1,3,2]>(k); s = MatMul(q, kt)"
QKV = {"q": HEADS, "k": HEADS, "v": HEADS}
SHORT = [{"N": 2, "T": 5}, {"N": 1, "T": 19}]

# Each case, with the kernels that one run should take.
CASES = {
    "pointwise chain": (
        "Loop",
        Case(
            "a = Add(x, x); s = Sigmoid(a); m = Mul(a, s); y = Transpose<perm=[1,0,2]>(m)", x=TOKENS
        ),
    ),
    "spelled-out layer norm": (
        "Loop",
        Case(
            "m = ReduceMean(x, last); d = Sub(x, m); q = Pow(d, two); "
            "v = ReduceMean(q, last); e = Add(v, eps); r = Sqrt(e); u = Div(d, r); "
            "y = Mul(u, g)",
            x=TOKENS,
            last=[-1],
            two=2.0,
            eps=1e-5,
            g=VECTOR,
        ),
    ),
    "a mean that would be repeated": (
        "Loop Loop",
        Case(
            "m = ReduceMean(x, last); d = Sub(x, m); y = Reshape(d, flat)",
            x=TOKENS,
            last=[-1],
            flat=[0, -1],
        ),
    ),
    "means along two axes": (
        "Loop Loop Loop",
        Case(
            "a = ReduceMean(x, last); b = ReduceMean(x, middle); y = Add(a, b)",
            x=TOKENS,
            last=[2],
            middle=[1],
        ),
    ),
    "embeddings": (
        "Loop",
        Case(
            "a = Gather(words, ids); s = Add(a, x); y = LayerNormalization(s, g)",
            words=f32[50, 32].weight,
            ids=i64["N", "S"].between(0, 50),
            x=TOKENS,
            g=VECTOR,
        ),
    ),
    "bias, gelu and residual": (
        "Matmul",
        Case(
            "h = MatMul(x, w); b = Add(h, c); g = Gelu(b); y = Add(g, x)",
            x=TOKENS,
            w=SQUARE,
            c=VECTOR,
        ),
    ),
    "epilogue through views": (
        "Matmul",
        Case(
            "h = MatMul(x, w); r = Reshape(h, heads); t = Transpose<perm=[0,2,1,3]>(r); "
            "y = Add(t, z)",
            x=TOKENS,
            w=SQUARE,
            heads=[0, 0, 4, 8],
            z=f32[4, "S", 1],
        ),
    ),
    "a product and its transpose": (
        "Matmul Loop",
        Case("h = MatMul(x, w); t = Transpose(h); y = Add(h, t)", x=f32[32, 32], w=SQUARE),
    ),
    "a bias that raises the rank": (
        "Matmul Loop",
        Case("h = MatMul(x, w); y = Add(h, c)", x=f32["S", 32], w=SQUARE, c=f32[3, 1, 32].weight),
    ),
    "an inner tensor is an output": (
        "Matmul Loop",
        Case("y0 = MatMul(x, w); y1 = Relu(y0)", x=TOKENS, w=SQUARE),
    ),
    "products of weights run at load": (
        "Matmul",
        Case(
            "low = MatMul(a, b); both = Add(w, low); y = MatMul(x, both)",
            x=TOKENS,
            w=SQUARE,
            a=f32[32, 4].weight,
            b=f32[4, 32].weight,
        ),
    ),
    "residual block": (
        "Conv Conv",
        Case(
            "a = Conv<pads=[1,1,1,1]>(x, w); n = BatchNormalization(a, g, c, m, v); "
            "r = Relu(n); b = Conv<pads=[1,1,1,1]>(r, w); s = Add(b, x); y = Relu(s)",
            x=IMAGE,
            w=FILTERS,
            g=CHANNEL,
            c=CHANNEL,
            m=CHANNEL,
            v=CHANNEL,
        ),
    ),
    "padding inside a convolution": (
        "Conv",
        Case(
            "p = Pad(x, pads); y = Conv<strides=[2,2]>(p, w)",
            x=IMAGE,
            pads=[0, 0, 0, 1, 0, 0, 1, 2],
            w=FILTERS,
        ),
    ),
    "squeeze and excite": (
        "Conv Matmul Matmul Matmul",
        Case(
            "d = Conv<group=16, pads=[1,1,1,1]>(x, dw); g = Sigmoid(d); a = Mul(d, g); "
            "m = GlobalAveragePool(a); h = Conv(m, down); r = Relu(h)\n"
            "u = Conv(r, up); s = Sigmoid(u); e = Mul(a, s); y = Conv(e, w)",
            x=IMAGE,
            dw=f32[16, 1, 3, 3].weight,
            down=f32[4, 16, 1, 1].weight,
            up=f32[16, 4, 1, 1].weight,
            w=f32[24, 16, 1, 1].weight,
            sizes=[{"N": 1, "H": 24, "W": 25}, {"N": 3, "H": 5, "W": 4}],
        ),
    ),
    "attention with its projections": (
        "Matmul Attention Matmul",
        Case(
            "".join(
                f"{n}0 = MatMul(x, w{n}); {n}1 = Add({n}0, c); {n}2 = Reshape({n}1, heads); "
                f"{n} = Transpose<perm=[0,2,1,3]>({n}2)\n"
                for n in "qkv"
            )
            + f"{SCORES}; t = Div(s, root); p = Softmax(t); a = MatMul(p, v); "
            "b = Transpose<perm=[0,2,1,3]>(a); j = Reshape(b, joined); y = MatMul(j, wq)",
            x=TOKENS,
            wq=SQUARE,
            wk=SQUARE,
            wv=SQUARE,
            c=VECTOR,
            heads=[0, 0, 2, 16],
            joined=[0, 0, 32],
            root=4.0,
        ),
    ),
    "projections of which one is scaled": (
        "Matmul Loop",
        Case(
            "a = MatMul(x, u); b = Add(a, c); q = Mul(b, scale); k = MatMul(x, w)\n"
            "s = Reshape(q, heads); t = Reshape(k, heads); y = Sub(s, t)",
            x=TOKENS,
            u=SQUARE,
            w=SQUARE,
            c=VECTOR,
            scale=0.125,
            heads=[0, 0, 2, 16],
        ),
    ),
    "attention under the lowest mask": (
        "Attention",
        Case(
            f"{SCORES}; m = Where(keep, s, lowest); p = Softmax(m); y = MatMul(p, v)",
            **QKV,
            keep=boolean["N", 1, "T", 1],
            lowest=LOWEST,
        ),
    ),
    "attention with rows masked away": (
        "Attention",
        Case(
            f"{SCORES}; b = Where(keep, zero, never); m = Add(s, b); r = Softmax(m); "
            "n = IsNaN(r); p = Where(n, zero, r); y = MatMul(p, v)",
            **QKV,
            keep=boolean["N", 1, "T", 1],
            zero=0.0,
            never=-np.inf,
        ),
    ),
    "attention with capped scores and a bias": (
        "Attention",
        Case(
            f"{SCORES}; t = Tanh(s); m = Add(bias, t); p = Softmax(m); y = MatMul(p, v)",
            **QKV,
            bias=f32[2, "T", "T"],
        ),
    ),
    "attention to shared keys of another length": (
        "Attention",
        Case(
            f"{SCORES}; p = Softmax(s); y = MatMul(p, v)",
            q=HEADS,
            k=f32["N", 1, "S", 24],
            v=f32["N", 1, "S", 5],
            sizes=[{"N": 2, "T": 3, "S": 300}, {"N": 1, "T": 40, "S": 1}, {"N": 1, "T": 2, "S": 0}],
        ),
    ),
    "attention with a mask for each window, added between two reshapes": (
        "Attention",
        Case(
            "q = Reshape(x, four); k = Transpose<perm=[0,1,3,2]>(q); s = MatMul(q, k)\n"
            "v = Reshape(s, five); m = Add(v, mask); f = Reshape(m, square); p = Softmax(f)\n"
            "y = MatMul(p, q)",
            x=f32["N", 3, 2, 5, 8],
            four=[-1, 2, 5, 8],
            five=[-1, 3, 2, 5, 5],
            mask=f32[1, 3, 1, 5, 5].weight,
            square=[-1, 2, 5, 5],
        ),
    ),
    "layers that share a mask": (
        "Attention Attention Attention",
        Case(
            "kt = Transpose<perm=[0,2,1]>(x); b = Where(keep, zero, lowest); t0 = Identity(x)\n"
            + "".join(
                f"s{n} = MatMul(t{n}, kt); m{n} = Add(s{n}, b); p{n} = Softmax(m{n}); "
                f"t{n + 1} = MatMul(p{n}, x)\n"
                for n in range(3)
            )
            + "y = Identity(t3)",
            x=f32["N", "H", 8].between(-0.5, 0.5),
            keep=boolean["N", 1, "H"],
            zero=0.0,
            lowest=LOWEST,
        ),
    ),
    "attention that shows its weights": (
        "Matmul Loop Matmul",
        Case(f"{SCORES}; y0 = Softmax(s); y1 = MatMul(y0, v)", **QKV, sizes=SHORT),
    ),
    "attention whose weights are truncated": (
        "Matmul Matmul",
        Case(
            f"{SCORES}; p = Softmax(s); i = Cast<to=6>(p); f = Cast<to=1>(i); y = MatMul(f, v)",
            **QKV,
            sizes=SHORT[:1],
        ),
    ),
}
cases = pytest.mark.parametrize(("kernels", "case"), CASES.values(), ids=CASES)


@cases
def test_takes_the_expected_kernels(kernels, case):
    graph = lower(case.optimized_graph())
    names = [type(k).__name__ for k in graph.kernels if not k.runs_at_load]
    assert " ".join(name.removesuffix("Kernel") for name in names) == kernels


@cases
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_matches_onnx_runtime(kernels, case, precision, backend):
    case.check(backend, precision=precision)


@cases
def test_rewrites_keep_the_meaning(kernels, case):
    case.check_meaning()
