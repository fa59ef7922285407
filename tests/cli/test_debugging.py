"""`tempra debug`, on planted faults."""

import json

import numpy as np
import onnx
import pytest

import tempra
from support.commands import in_process, report_of, text_of, write_model
from support.interpreter import InterpretedEngine
from tempra.api.view import EngineView
from tempra.builder import pipeline
from tempra.graph import primitives as p
from tempra.passes.rewrite import rule
from tempra.precision import rewrites
from tempra.tools.compare.comparison import Tolerances
from tempra.tools.debug.debugger import Debugger
from tempra.tools.debug.rebuilding import suspect_rewrites
from tempra.tools.models import Model

pytestmark = pytest.mark.usefixtures("folder")

DEEP = """
deep (float[batch, 2] x) => (float[batch, 2] y)
<float[2, 2] w = {1, 2, -3, 4}, float[2] b = {1, -2}>
{
    [first] a = MatMul(x, w)
    [second] c = MatMul(a, w)
    [scale] d = Mul(c, b)
    [victim] e = Sub(d, b)
    [bend] f = Abs(e)
    [third] g = MatMul(f, w)
    [fourth] y = MatMul(g, w)
}"""

# `large` is about 90,000, because of inputs that no build could foresee.
OVERFLOWING = """
overflowing (float[4, 2] x) => (float[4, 2] y)
<float[2, 2] up = {1.5, 1.5, 1.5, 1.5}, float[2, 2] down = {0.001, 0.001, 0.001, 0.001}>
{
    [first] small = MatMul(x, up)
    [planted] large = MatMul(small, up)
    [third] fine = MatMul(large, down)
    [fourth] y = MatMul(fine, down)
}"""
LARGE = {"x": np.full((4, 2), 1e4, np.float32)}


def write_overflowing():
    np.savez("large.npz", **LARGE)
    return write_model("overflowing.onnx", OVERFLOWING)


@rule(p.Map)
def subtract_by_adding(value):
    return value.inputs[0] + value.inputs[1] if value.is_map("sub") else None


@pytest.fixture
def wrong_rewrite(folder, monkeypatch):
    write_model("deep.onnx", DEEP)
    first, *others = pipeline.PASSES["simplify"]
    monkeypatch.setitem(pipeline.PASSES, "simplify", [first, subtract_by_adding, *others])
    text_of("build", "deep.onnx", "-o", "deep.engine", "--device=cpu")


@pytest.mark.usefixtures("wrong_rewrite")
def test_a_wrong_rewrite_and_its_node_are_named_and_cut_out():
    text = text_of("debug", "deep.engine", "--shapes=batch=3", "--cut=part", status=1)
    assert "FAIL f:" in text
    assert "Divergence in the step that ends in 'f', at Abs 'bend'" in text
    assert "The first to fail by itself is 'e', at Sub 'victim'" in text
    assert "it is right with --skip-rewrite subtract_by_adding\n" in text
    assert "fails by itself" in text

    assert [node.name for node in onnx.load("part/part.onnx").graph.node] == [
        "second",
        "scale",
        "victim",
    ]
    replay = [
        "compare",
        "part/part.onnx",
        "--inputs=part/inputs.npz",
        "--against=part/expected.npz",
    ]
    text_of(*replay, status=1)
    text_of(*replay, "--skip-rewrite=subtract_by_adding")
    assert "right and finite" in text_of("debug", "deep.onnx", "--skip-rewrite=subtract_by_adding")


@pytest.mark.usefixtures("wrong_rewrite")
def test_an_engine_from_a_faulty_compiler_is_read_as_it_is(monkeypatch):
    rules = [x for x in pipeline.PASSES["simplify"] if x is not subtract_by_adding]
    monkeypatch.setitem(pipeline.PASSES, "simplify", rules)
    finding = report_of("debug", "deep.engine", status=1)["finding"]
    assert (finding["tensor"], finding["is_stale"]) == ("f", True)


@pytest.mark.usefixtures("wrong_rewrite")
def test_the_diagnosis_is_printed_before_anything_is_built(monkeypatch):
    def interrupt(*arguments, **options):
        raise KeyboardInterrupt

    monkeypatch.setattr(pipeline, "compile_program", interrupt)
    done = in_process("debug", "deep.engine")
    assert "Divergence in the step that ends in 'f'" in done.stdout
    assert "building a part of 4 node(s)...\n" in done.stderr


@pytest.mark.usefixtures("wrong_rewrite")
def test_a_rewrite_that_changed_nothing_is_no_suspect():
    suspects = suspect_rewrites(tempra.load("deep.engine"))
    assert {"subtract_by_adding", "fuse_epilogues"} <= {*suspects}
    assert not {"fuse_attention", "multiply_bytes"} & {*suspects}


def test_no_rewrite_is_blamed_for_other_weights():
    write_model("deep.onnx", DEEP)
    write_model("other.onnx", DEEP.replace("{1, -2}", "{1, 5}"))
    finding = report_of("debug", "deep.onnx", "--against=other.onnx", status=1)["finding"]
    assert (finding["first_stored"]["name"], finding["rewrites"]) == ("f", [])


def debugged(nodes, outputs="float[4, 2] y", fault=("", "")):
    """`near` stands for rounding: the reference has it one float32 away from `same`."""
    text = f"""g (float[4, 2] x) => ({outputs})
    <float[2, 2] same = {{1, 1, 0, 0}}, float[2, 2] near = {{1, 1, 0, 0.0}}, int64[1] k = {{1}},
     float[2, 2] w = {{1, 2, -3, 4}}, float[2] b = {{1, -2}}, float huge = {{1e7}}>
    {{ a = MatMul(x, same)  n = MatMul(x, near)  {nodes} }}"""
    write_model("own.onnx", text)
    write_model(
        "other.onnx", text.replace("{1, 1, 0, 0.0}", "{1, 1.0000002, 0, 0}").replace(*fault)
    )
    report = report_of("debug", "own.onnx", "--against=other.onnx", "--no-bisect", status=1)
    return report["finding"]["cause"], report["finding"]["node"]


def test_nan_in_the_reference_too_is_followed_to_its_node():
    nodes = "d = Neg(a)  [planted] r = Sqrt(d)  h = MatMul(r, w)  y = MatMul(h, w)"
    assert debugged(nodes) == ("model", "Sqrt 'planted'")


def test_the_node_where_nan_begins_is_named_and_not_the_rounding_before_it():
    nodes = """d = Sub(n, a)  s = MatMul(d, w)  [planted] q = Div(s, s)  t = Tanh(q)
    h = MatMul(t, w)  y = MatMul(h, w)"""
    assert debugged(nodes) == ("non-finite", "Div 'planted'")


def test_a_harmless_difference_is_not_blamed_for_a_later_fault():
    nodes = """d = Sub(n, a)  s = MatMul(d, w)  t = MatMul(s, w)  u = Add(t, x)
    [planted] h = Gemm(u, w, b)  y = MatMul(h, w)"""
    assert debugged(nodes, fault=("{1, -2}", "{1, -1}")) == ("divergence", "Gemm 'planted'")


@pytest.mark.parametrize(
    ("operator", "nodes"),
    [
        ("ArgMax", "[planted] i = ArgMax<axis=1, keepdims=0>(n)  g = Gather(w, i)"),
        ("TopK", "[planted] v, j = TopK(n, k)  i = Squeeze(j, k)  g = Gather(w, i)"),
        ("Greater", "[planted] i = Greater(n, a)  g = Where(i, x, b)"),
    ],
)
def test_a_tie_or_a_threshold_is_called_that(operator, nodes):
    assert debugged(f"{nodes}  y = MatMul(g, w)") == ("tie", f"{operator} 'planted'")


def test_a_threshold_that_changes_how_many_boxes_are_kept(monkeypatch):
    text = """g (float[1, 1, 3] x, float[1, 3, 4] boxes) => (float[?, 4] y)
    <float[3, 3] w = {1, 0, 0, 0, 1.0, 0, 0, 0, 1}, int64[1] most = {3}, float[1] half = {0.5},
     int64 last = {2}, int64[1] first = {0}>
    { scores = MatMul(x, w)  [planted] kept = NonMaxSuppression(boxes, scores, most, half, half)
      i = Gather<axis=1>(kept, last)  flat = Squeeze(boxes, first)  y = Gather(flat, i) }"""
    write_model("own.onnx", text)
    write_model("other.onnx", text.replace("1.0,", "1.0000002,"))
    boxes = np.float32([[[n, n, n + 1, n + 1] for n in range(3)]])
    np.savez("in.npz", x=np.float32([[[0.9, 0.5, 0.7]]]), boxes=boxes)
    text_of("build", "own.onnx", "-o", "own.engine", "--device=cpu")
    monkeypatch.delattr(pipeline, "compile_program")  # A tie needs no further build.
    printed = text_of("debug", "own.engine", "--against=other.onnx", "--inputs=in.npz", status=1)
    assert "A tie or a threshold in 'kept', at NonMaxSuppression 'planted'" in printed


def test_a_later_branch_does_not_keep_a_step_from_running_alone():
    """torchvision's detectors end in an If around their NonMaxSuppression."""
    nodes = """[planted] i = ArgMax<axis=1, keepdims=0>(n)  g = Gather(w, i)  h = MatMul(g, w)
    most = ReduceMax<keepdims=0>(x)  is_large = Greater(most, huge)
    y = If<then_branch = t () => (float[4, 2] p) { p = Neg(a) },
           else_branch = e () => (float[4, 2] q) { q = Add(h, a) }>(is_large)"""
    assert debugged(nodes) == ("tie", "ArgMax 'planted'")


def test_a_column_of_indices_is_not_taken_for_the_whole_tensor():
    """PyTorch exports `scores[scores > threshold].topk(k)` like this, in every detector."""
    text = """g (float[1, 4] x) => (float[1] y)
    <float[4, 4] w = {1, 0, 0, 0, 0, 1.0, 0, 0, 0, 0, 1, 0, 0, 0, 0, 1}, float low = {0.1},
     int64[1] k = {1}, int64[1] first = {0}, float[4] boxes = {10, 11, 12, 13}>
    { row = MatMul(x, w)  scores = Squeeze(row, first)  is_kept = Greater(scores, low)
      found = NonZero(is_kept)  places = Transpose(found)
      kept = GatherND(scores, places)  kept_boxes = GatherND(boxes, places)
      [planted] best, i = TopK(kept, k)  y = Gather(kept_boxes, i) }"""
    write_model("own.onnx", text)
    write_model("other.onnx", text.replace("1.0,", "1.0000002,"))
    np.savez("in.npz", x=np.float32([[0.5, 0.5, 0, 0.3]]))
    report = report_of("debug", "own.onnx", "--against=other.onnx", "--inputs=in.npz", status=1)
    assert (report["finding"]["cause"], report["finding"]["node"]) == ("tie", "TopK 'planted'")


def test_a_step_that_magnifies_rounding_is_no_fault():
    nodes = "z = MatMul(n, w)  m = Mul(n, huge)  [planted] y = Sin(m)"
    assert debugged(nodes, "float[4, 2] y, float[4, 2] z") == ("sensitivity", "Sin 'planted'")


def test_rounding_inside_a_fused_step_is_no_fault_either():
    """A vocoder takes the sine of a large phase, whose last bit depends on how it was computed."""
    nodes = "m = Mul(a, huge)  [planted] s = Sin(m)  y = Neg(s)"
    assert debugged(nodes, fault=("1e7", "10000001.0")) == ("sensitivity", "Sin 'planted'")


def test_no_node_is_blamed_for_rounding_that_only_adds_up():
    write_model("deep.onnx", DEEP)
    write_model("other.onnx", DEEP.replace("{1, 2, -3, 4}", "{1.0000005, 2, -3, 4}"))
    options = ["--against=other.onnx", "--shapes=batch=64", "--rtol=1e-9"]
    report = report_of("debug", "deep.onnx", *options, status=1)
    assert report["finding"]["cause"] == "rounding"


def test_a_quantizing_rewrite_can_be_blamed(monkeypatch):
    @rule(p.Quantize)
    def fold_scale(value):
        x, scale, zero = value.inputs
        return x.apply(value.op, scale.like(0.5), zero) if scale.number < 0.5 else None

    monkeypatch.setitem(rewrites.QUANTIZING_PASSES, "rescale", [fold_scale])
    text = """g (float[4, 2] x) => (float[4, 2] y) <float s = {0.01}, int8 z = {0}>
    { q = QuantizeLinear(x, s, z)  y = DequantizeLinear(q, s, z) }"""
    finding = report_of("debug", write_model("q.onnx", text), status=1)["finding"]
    assert finding["rewrites"] == ["fold_scale"]


@pytest.mark.gpu
def test_an_overflow_in_a_half_precision_build():
    options = [write_overflowing(), "--inputs=large.npz", "--precision=fp16", "--device=cuda"]
    options += ["--optimization-level=0"]
    text = text_of("debug", *options, "--cut=part", status=1)
    assert "Overflow in 'large', at MatMul 'planted': it reaches 9e+04" in text
    assert "fails by itself" in text
    text_of("debug", *options, "--override=planted=fp32", "--override=third=fp32")


def test_an_overflow_in_the_gpus_kernels_under_the_interpreter(monkeypatch):
    path = write_overflowing()
    interpreted = InterpretedEngine(path, precision="fp16")
    engine = interpreted.engine
    monkeypatch.setattr(engine, "run", interpreted.run)
    monkeypatch.setattr(EngineView, "check_runnable", lambda view: None)

    debugger = Debugger(engine, Model.read(path), LARGE, Tolerances("fp16"), print)
    finding, _ = debugger.cut(debugger.diagnose())
    assert (finding.cause, finding.tensor, finding.node) == (
        "overflow",
        "large",
        "MatMul 'planted'",
    )
    assert finding.magnitude == 90_000


def test_dumps_of_each_pass_and_of_the_code(folder):
    files = report_of("debug", "net.engine", "--dump=dump")["files"]
    assert [x for x in files if x.endswith(".txt")][:2] == ["00-import.txt", "01-simplify.txt"]
    graph = (folder / "dump/00-import.txt").read_text()
    assert "%2: f32[batch, 2] = MatMul %0 %1  # 'product', MatMul 'widen'" in graph
    for kernel in json.loads((folder / "dump/kernels.json").read_text()):
        assert "define" in (folder / f"dump/kernel{kernel['binary']}.ll").read_text()
