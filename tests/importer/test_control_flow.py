"""Branches, loops, sequences and recurrent layers, against ONNX Runtime."""

import signal
import threading

import numpy as np
import pytest

import tempra
from support.cases import Case, assert_close, boolean, build, f32, i32, i64, onnx_runtime
from support.flow import Flow


def branches(then, otherwise, names="t"):
    body = "() => ({}) {{ {} }}".format
    return f"<then_branch = a {body(names, then)}, else_branch = b {body(names, otherwise)}>"


def layer(name, gates, ways=1, size=5, **more):
    weights = {"w": f32[ways, gates * size, 4], "r": f32[ways, gates * size, size]}
    weights["b"] = f32[ways, 2 * gates * size]
    return Case(name, x=f32["S", "N", 4], **{k: v.weight for k, v in weights.items()}, **more)


IS_POSITIVE = "total = ReduceSum<keepdims=0>(x) c = Greater(total, zero)"
IS_SINGLE = "n = Shape<end=1>(x) c = Equal(n, one)"
INNER = branches("u = Exp(x)", "u = Neg(x)", "u")
LENGTHS = {"lengths": i32["N"].between(0, 2)}

CASES = {
    "a branch on data": Flow(
        f"{IS_POSITIVE} y = If(c) {branches('t = MatMul(x, w)', 'u = Neg(x) t = MatMul(u, w)')}",
        x=f32["N", 8], w=f32[8, 4].weight, zero=0.0,
    ),
    "branches of different sizes": Flow(
        f"""z = If(c) {branches('t = Concat<axis=0>(x, x)', 't = Identity(x)')}
        y = Softmax<axis=0>(z)""",
        x=f32["N", 3], c=boolean,
    ),
    "branches of different ranks": Flow(
        f"""{IS_SINGLE} y = If(c) {branches('t = Squeeze(x, first)', 't = Identity(x)')}
        y1 = Shape(y) e = Exp(y) y2 = Reshape(e, y1) y3 = Size(y)""",
        "y, y1, y2, y3", x=f32["N", 3], one=[1], first=[0],
    ),
    "nested branches": Flow(
        f"{IS_SINGLE} y = If(c) {branches('t = Abs(x)', f't = If(d) {INNER}')}",
        x=f32["N", 3], one=[1], d=boolean,
    ),
    "a branch gives a constant or its input": Flow(
        f"{IS_POSITIVE} y = If(c) {branches('t = Identity(w)', 't = Identity(x)')}",
        x=f32["N", 3], w=f32[5, 3].weight, zero=0.0,
    ),
    "a loop with a growing state": Flow(
        """y, y1 = Loop(n, go, x)
        <body = b (int64 i, bool c, float[] v) => (bool d, float[] w, float s) {
            d = Identity(c) f = Cast<to=1>(i) more = Mul(x, f) w = Concat<axis=0>(v, more)
            s = ReduceSum<keepdims=0>(w) }>""",
        "y, y1", x=f32["N", 3], n=i64.between(1, 5), go=True,
    ),
    "a loop that stops itself": Flow(
        """y = Loop(n, go, x) <body = b (int64 i, bool c, float[] v) => (bool d, float[] w) {
            w = Add(v, v) s = ReduceSum<keepdims=0>(w) d = Less(s, goal) }>""",
        x=f32["S"].between(0.1, 1), n=2**63 - 1, go=True, goal=100.0,
    ),
    "a loop slices by its counter": Flow(
        """n = Shape<end=1>(x) m = Squeeze(n)
        y = Loop(m, go) <body = b (int64 i, bool c) => (bool d, float[] s) {
            d = Identity(c) k = Add(i, one) top, at = TopK<axis=0>(x, k)
            s = ReduceSum<keepdims=0>(top) }>""",
        x=f32["N", 3], go=True, one=[1],
    ),
    "nested loops": Flow(
        """y = Loop(n, go, x) <body = b (int64 i, bool c, float[] v) => (bool d, float[] w) {
            d = Identity(c)
            w = Loop(i, go, v) <body = e (int64 j, bool f, float[] u) => (bool g, float[] z) {
                g = Identity(f) h = Tanh(u) z = Add(h, x) }> }>""",
        x=f32["N", 3], n=3, go=True,
    ),
    "a loop fills a sequence": Flow(
        """none = SequenceEmpty()
        all = Loop(n, go, none)
        <body = b (int64 i, bool c, seq(float[]) s) => (bool d, seq(float[]) t) {
            d = Identity(c) f = Cast<to=1>(i) v = Add(x, f) t = SequenceInsert(s, v) }>
        y = ConcatFromSequence<axis=1>(all) y1 = ConcatFromSequence<axis=-1, new_axis=1>(all)
        y2 = SequenceLength(all) fewer = SequenceErase(all, first) y3 = SequenceAt(fewer, last)""",
        "y, y1, y2, y3", x=f32["N", 3], n=i64.between(2, 5), go=True, first=0, last=-1,
    ),
    "a sequence known at build time": Case(
        """parts = SplitToSequence<axis=1, keepdims=0>(x); y = SequenceAt(parts, one)
        more = SequenceInsert(parts, y, one); y1 = ConcatFromSequence<axis=0>(more)
        y2 = SequenceAt(more, k)""",
        x=f32["N", 3], one=1, k=i64.between(-4, 4),
    ),
    "a free axis is split": Case(
        """rows = SplitToSequence<keepdims=0>(x); y = ConcatFromSequence<axis=1, new_axis=1>(rows)
        pairs = SplitToSequence(x, two); y1 = SequenceAt(pairs, last)""",
        x=f32["N", 3], two=2, last=-1,
    ),
    "a sequence is split by lengths and mapped": Flow(
        """parts = SplitToSequence<axis=1>(x, lengths)
        mapped = SequenceMap(parts) <body = b (float[] v) => (float[] w) { w = Softmax(v) }>
        y = ConcatFromSequence<axis=1>(mapped)""",
        x=f32["N", 6], lengths=[1, 3, 2],
    ),
    "an optional value": Case(
        "o = Optional(x); y = OptionalHasElement(o); y1 = OptionalGetElement(o)", x=f32["N"]
    ),
    "a scan with axes and directions": Flow(
        """y, y1 = Scan(start, x, x) <num_scan_inputs=2, scan_input_axes=[1, 1],
            scan_input_directions=[0, 1], scan_output_axes=[-1], scan_output_directions=[1],
            body = b (float[] s, float[] u, float[] v) => (float[] t, float[] o) {
                m = MatMul(s, w) a = Add(m, u) t = Tanh(a) o = Mul(t, v) }>""",
        "y, y1", start=f32["N", 3], x=f32["N", "S", 3], w=f32[3, 3].weight,
    ),
    "a scan whose body branches": Flow(
        f"""y, y1 = Scan(start, rows) <num_scan_inputs=1,
            body = s (float[] v, float[] x) => (float[] w, float[] o) {{
            {IS_POSITIVE} w = If(c) {branches('t = Add(v, x)', 't = Sub(v, x)')} o = Neg(w) }}>""",
        "y, y1", start=f32[3], rows=f32["N", 3], zero=0.0,
    ),
    "a batched scan of opset 8": Flow(
        """y, y1 = Scan("", start, x) <num_scan_inputs=1,
            body = b (float[2] s, float[2] u) => (float[2] t, float[2] o) {
            t = Add(s, u) o = Identity(t) }>""",
        "y, y1", opset=8, start=f32["N", 2], x=f32["N", 3, 2],
    ),
    "RNN": layer(
        'y, y1 = RNN<hidden_size=5, activations=["Relu"], direction="reverse">(x, w, r, b)', 1
    ),
    "GRU": layer(
        "y, y1 = GRU<hidden_size=5>(x, w, r, b, lengths, h)", 3, h=f32[1, "N", 5], **LENGTHS
    ),
    "GRU as PyTorch has it": layer(
        'y, y1 = GRU<hidden_size=5, linear_before_reset=1, direction="bidirectional">(x, w, r, b)',
        3, 2,
    ),
    "LSTM with everything": layer(
        'y, y1, y2 = LSTM<hidden_size=5, direction="bidirectional", clip=0.9>'
        "(x, w, r, b, lengths, h, c, p)",
        4, 2, h=f32[2, "N", 5], c=f32[2, "N", 5], p=f32[2, 15].weight, **LENGTHS,
    ),
    "LSTM with other activations": layer(
        'y, y1 = LSTM<hidden_size=5, input_forget=1, activation_alpha=[0.3], '
        'activation_beta=[0.4], activations=["HardSigmoid", "Tanh", "Softsign"]>(x, w, r, b)',
        4,
    ),
}  # fmt: skip
FEW_STEPS = [{"N": 2, "S": 4}, {"N": 1, "S": 3}, {"N": 3, "S": 1}]


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_matches_onnx_runtime(case, backend):
    case.sizes = FEW_STEPS
    engine = case.check(backend)
    for _ in range(2):  # on a GPU, later runs at a shape replay a graph
        assert_close(engine.run(case.feeds()), onnx_runtime(case.model(), case.feeds()))


def test_a_saved_script_runs_the_same(tmp_path):
    case = CASES["a loop fills a sequence"]
    build(case.model(), "cpu").save(tmp_path / "engine")
    outputs = tempra.load(tmp_path / "engine").run(case.feeds())
    assert_close(outputs, onnx_runtime(case.model(), case.feeds()))


def test_a_loop_may_not_run_at_all(backend):
    engine = build(CASES["a loop with a growing state"].model(), backend)
    x = np.ones((2, 3), np.float32)
    outputs = engine.run({"x": x, "n": np.array(0)})
    assert_close(outputs, {"y": x, "y1": np.zeros(0, np.float32)})
    assert not np.shares_memory(outputs["y"], x)


def test_a_recurrent_layer_is_one_call_of_one_stage():
    script = build(CASES["GRU"].model(), "cpu")._program.script
    kinds = [type(action).__name__ for action in script.actions]
    assert [kind for kind in kinds if kind != "Require"] == ["Run", "Repeat", "Run"]


@pytest.mark.parametrize("length", [-1, 5])
def test_a_recurrent_layer_checks_its_lengths(length):
    case = layer("GRU(x, w, r, b, lengths)", 3, sizes=FEW_STEPS, **LENGTHS)
    with pytest.raises(tempra.Error, match=f"GRU 'node0': a length of {length} does not fit"):
        build(case.model(), "cpu").run(case.feeds() | {"lengths": [1, length]})


def test_branches_share_their_prepared_weights():
    code = build(CASES["a branch on data"].model(), "cpu")._program.code
    assert len(code.prepare) == 1


def test_a_branch_that_cannot_fit_fails_only_when_it_is_taken():
    case = Flow(
        f"y = If(c) {branches('t = MatMul(x, w)', 't = Identity(x)')}",
        x=f32[2, 3], w=f32[4, 4].weight, c=boolean,
    )  # fmt: skip
    engine, x = build(case.model(), "cpu"), np.ones((2, 3), np.float32)
    with pytest.raises(tempra.Error, match=r"If 'node1'.*MatMul.*cannot multiply"):
        engine.run({"x": x, "c": True})
    assert_close(engine.run({"x": x, "c": False}), {"y": x})


def test_a_constant_index_out_of_range_spoils_only_its_own_branch():
    ways = branches("t = Gather(s, at)", "t = Identity(s)")
    case = Flow(f"s = Shape(x) y = If(c) {ways}", x=f32[2], at=[5, 5], c=boolean.between(0, 1))
    case.check("cpu")


def test_an_empty_axis_splits_into_no_tensors():
    Case("s = SplitToSequence(x); y = SequenceLength(s)", x=f32[0, 3]).check("cpu")


def test_a_position_beyond_a_sequence_names_its_node():
    engine = build(CASES["a sequence known at build time"].model(), "cpu")
    with pytest.raises(tempra.Error, match=r"SequenceAt 'node4': position 4 is out of range"):
        engine.run({"x": np.ones((2, 3), np.float32), "k": 4})


def test_unsupported_nodes_are_listed_from_subgraphs_too():
    case = Flow(f"y = If(c) {branches('t = Odd(x)', 't = Odder(x)')}", x=f32[2], c=boolean)
    with pytest.raises(tempra.Error, match=r"(?s)Odd giving 't' \(opset 21\).*Odder"):
        build(case.model(), "cpu")


def test_an_endless_loop_can_be_interrupted():
    engine = build(CASES["a loop that stops itself"].model(), "cpu")
    timer = threading.Timer(0.1, signal.raise_signal, [signal.SIGINT])
    timer.start()
    with pytest.raises(KeyboardInterrupt):
        engine.run({"x": np.zeros(3, np.float32)})
    assert engine.run({"x": np.full(1, 30, np.float32)})["y"] == 120
