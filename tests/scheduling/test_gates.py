"""Gated activations run in their product's epilogue."""

import pytest

from support.cases import Case, f32
from support.kernels import scheduled
from support.marks import on_gpus

ROWS = [{"S": 21}, {"S": 1}]
# Each case, with the gates of each kernel that a run launches, or 0 for one that is no product.
CASES = {
    "two products": (
        [2, 1],
        Case(
            "g = MatMul(x, u); s = Sigmoid(g); a = Mul(g, s); h = MatMul(x, v); m = Mul(a, h)\n"
            "y = MatMul(m, w)",
            x=f32["S", 16],
            u=f32[16, 40].weight,
            v=f32[16, 40].weight,
            w=f32[40, 8].weight,
            sizes=ROWS,
        ),
    ),
    "halves of one product": (
        [2, 1],
        Case(
            "h = MatMul(x, u); t = Add(h, c); a, b = Split<axis=1, num_outputs=2>(t); g = Gelu(b)\n"
            "m = Mul(a, g); y = MatMul(m, w)",
            x=f32["S", 16],
            u=f32[16, 80].weight,
            c=f32[80].weight,
            w=f32[40, 8].weight,
            sizes=ROWS,
        ),
    ),
    "four gates and two results": (
        [4],
        Case(
            "h = MatMul(x, u); i, f, g, o = Split<axis=1, num_outputs=4>(h); k = Sigmoid(f)\n"
            "kept = Mul(k, old); t = Tanh(g); new = Mul(i, t); y0 = Add(kept, new)\n"
            "s = Tanh(y0); y1 = Mul(o, s)",
            x=f32["S", 16],
            old=f32["S", 24],
            u=f32[16, 96].weight,
            sizes=ROWS,
        ),
    ),
    "a half that is used again": (
        [1, 0, 0],
        Case(
            "h = MatMul(x, u); a, b = Split<axis=1, num_outputs=2>(h); y0 = Mul(a, b)\n"
            "y1 = Transpose(a)",
            x=f32["S", 16],
            u=f32[16, 32].weight,
            sizes=ROWS,
        ),
    ),
}
cases = pytest.mark.parametrize(("gates", "case"), CASES.values(), ids=CASES)


@cases
def test_takes_the_expected_kernels(gates, case):
    kernels = scheduled(case, "cuda", "fp16", symbolic=True)
    assert [getattr(kernel, "gates", 0) for kernel in kernels] == gates


@cases
@on_gpus
def test_matches_onnx_runtime(gates, case, backend):
    case.check(backend, precision="fp16")


def test_a_step_of_a_bidirectional_lstm_is_one_kernel():
    case = Case(
        'y = LSTM<hidden_size=16, direction="bidirectional">(x, w, r)',
        x=f32[5, 3, 8],
        w=f32[2, 64, 8].weight,
        r=f32[2, 64, 16].weight,
    )
    (step,) = [x for x in scheduled(case, "cuda", "fp16") if getattr(x, "gates", 0) == 4]
    assert len(step.results) == 3  # the two states, and the row of the output
