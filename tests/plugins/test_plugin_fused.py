"""Plugins that are written in Tempra's own operations."""

import numpy as np
import onnx
import pytest
from plugin_models import assert_matches, check, check_in_fresh_process

import tempra
from support.cases import Case, build, f16, f32, i32, i64
from support.interpreter import build_sources
from tempra import plugins
from tempra.plugins import ops

SQUARE = f32["S", 6]

# The plugin, the same in NumPy where it is spelled otherwise, and the inputs.
BODIES = {
    "numbers take the tensor's type": (lambda x: 2 / (1 + x * x) - x**2, None, f16["S", 3]),
    "an array comes first": (lambda x: np.arange(6, dtype="f4") * x, None, SQUARE),
    "division rounds down": (lambda x: x // 7 * 100 + x % -7 + 50 // (abs(x) + 1), None, i32["S"]),
    "slices": (lambda x: x[::-1, None, 1:-1:2][..., -1] + x[0, :1], None, SQUARE),
    "sizes are numbers": (lambda x: x.sum(0) / x.shape[0] + x.max() - x.min(), None, SQUARE),
    "views": (lambda x: x.reshape(x.shape[0], 2, -1).transpose(2, 0, -2).mean(-1), None, SQUARE),
    "a product": (lambda x: x.transpose() @ x, None, SQUARE),
    "comparisons": (lambda x: ((x > 3) & (x != 50) | ~(x >= -9)).astype("int32"), None, i64["T"]),
    "truths are counted, and means are floats": (
        lambda x: x.mean(0) + (x > 0).sum() + x.max(()),
        lambda x: np.float32(x.mean(0) + (x > 0).sum() + x),
        i32["S", 3],
    ),
    "choices": (
        lambda x: ops.where(x < 0, ops.exp(x), ops.clip(x, 0.25, 1) + ops.clip(x, None, 2)),
        lambda x: np.where(x < 0, np.exp(x), x.clip(0.25, 1) + x.clip(None, 2)),
        SQUARE,
    ),
    "any standard operator": (
        lambda x: ops.concatenate([ops.onnx("CumSum", x, 0, reverse=1), x], 1),
        lambda x: np.concatenate([x[::-1].cumsum(0)[::-1], x], 1),
        SQUARE,
    ),
    "a loop with index arithmetic": (
        lambda x: ops.loop((6, x.shape[0]), lambda i, j: x[(j + 1) % x.shape[0], 5 - i] * i),
        lambda x: np.roll(x, -1, 0)[:, ::-1].T * np.arange(6, dtype="f4")[:, None],
        SQUARE,
    ),
    "loops with reductions": (
        lambda x: ops.loop(
            [6],
            lambda i: ops.max_over(
                6, lambda j: ops.sum_over(x.shape[0], lambda k: x[k, i] * x[k, j])
            ),
        ),
        lambda x: (x.T @ x).max(1),
        SQUARE,
    ),
    "a body that ignores its index": (
        lambda x: ops.loop([2], lambda i: ops.sum_over(x.shape[0], lambda k: x[0, 1])),
        lambda x: np.full(2, x[0, 1] * len(x)),
        SQUARE,
    ),
}


@pytest.mark.parametrize(("body", "reference", "x"), BODIES.values(), ids=BODIES)
def test_operations_mean_what_numpy_means(body, reference, x, device):
    plugins.fused("Body")(body)
    check(Case("Body(x)", x=x), reference or body, device)


def softplus_scaled(x, bias=None, *, beta: float = 1.0, signs: list[int]):
    y = ops.softplus(x * beta) / beta
    return [sign * (y if bias is None else y + bias) for sign in signs]


LAYER = Case(
    "h = MatMul(x, w); y0, y1 = Scaled<beta=2.0, signs=[1, -1]>(h, b)",
    opset=11,
    x=f32["S", 8],
    w=f32[8, 5].weight,
    b=f32[5].weight,
)


def layer(x, w, b):
    y = np.log1p(np.exp(x @ w * 2)) / 2 + b
    return y, -y


def forget(name):
    registry = plugins.get_plugin_registry()
    assert registry.deregister_creator(registry.get_creator(name))


def test_it_runs_on_every_back_end(backend):
    plugins.fused("Scaled")(softplus_scaled)
    check(LAYER, layer, backend)


def test_a_fresh_process_needs_no_plugin(device, tmp_path):
    plugins.fused("Scaled")(softplus_scaled)
    build(LAYER.model(), device).save(tmp_path / "model.engine")
    check_in_fresh_process(tmp_path, device, LAYER, layer)


def test_a_rebuild_for_another_device_and_a_refit_need_no_plugin():
    plugins.fused("Scaled")(softplus_scaled)
    for_gpu = build_sources(LAYER.model(), optimization_level=0).to_bytes(strip=True)
    forget("Scaled")
    engine = tempra.load(for_gpu, device="cpu")
    engine.refit(LAYER.model())
    assert_matches(engine.run(LAYER.feeds()), LAYER, 0, layer)


@pytest.mark.parametrize("make", [lambda m: build(m, "cpu"), build_sources], ids=["cpu", "sm_90"])
def test_an_activation_joins_the_product_before_it(make):
    plugins.fused("MyMish")(lambda x: x * ops.tanh(ops.softplus(x)))
    case = Case("h = MatMul(x, w); y = MyMish(h)", x=f32["S", 64], w=f32[64, 64].weight)
    (step,) = make(case.model())._program.code.steps
    assert set(step.nodes) == {"MatMul 'node0'", "MyMish 'node1'"}


def test_version_and_namespace_choose_and_the_domain_does_not():
    plugins.fused("Step")(lambda x: x + 1)
    plugins.fused("Step", version="2")(lambda x: x + 20)
    plugins.fused("Step", version="2", namespace="mine")(lambda x: x + 300)
    text = """a = Step(x); b = some.vendor.Step<plugin_version="2">(a)
        y = Step<plugin_version="2", plugin_namespace="mine">(b)"""
    check(Case(text, x=i32["N"]), lambda x: x + 321)


def test_a_built_in_operator_is_replaced_only_when_asked():
    plugins.fused("Relu")(lambda x: ops.maximum(x, 0) + 1)
    case = Case("Relu(x)", x=f32["S"])
    check(case, lambda x: x.clip(0))
    check(case, lambda x: x.clip(0) + 1, plugin_override=True)


def test_a_local_function_is_replaced_only_when_asked():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21, "local": 1]>
        g (float[3] x) => (float[3] y) { y = local.Outer(x) }
        <domain: "local", opset_import: ["": 21, "local": 1]>
        Outer (a) => (c) { b = local.Inner(a) c = Neg(b) }
        <domain: "local", opset_import: ["": 21]>
        Inner <alpha: float = 0.5> (a) => (b) { b = LeakyRelu<alpha: float = @alpha>(a) }""")
    plugins.function("Inner")(lambda x, *, alpha: x + alpha)
    x = np.array([-2, 0, 2], np.float32)
    assert build(model, "cpu").run({"x": x})["y"].tolist() == [1, 0, -2]
    assert build(model, "cpu", plugin_override=True).run({"x": x})["y"].tolist() == [
        1.5,
        -0.5,
        -2.5,
    ]


MISTAKES = {
    "it raises": (lambda x: 1 / 0, "ZeroDivisionError"),
    "Python's if": (lambda x: x if x.sum() > 0 else -x, "no value until run time"),
    "Python's loop": (lambda x: sum(row for row in x), "cannot loop"),
    "shapes that clash": (lambda x: x + x[:, :4], "its plugin's Add: cannot broadcast"),
    "no number": (lambda x: x + None, "None is neither a tensor nor numbers"),
    "no tensor": (lambda x: 3.0, "output 0 is a float"),
    "too few outputs": (lambda x: [], "has 1 outputs, and its plugin gives 0"),
    "an unknown operator": (lambda x: ops.onnx("Nope", x), "Nope, which is not supported"),
    "a row in a loop's body": (lambda x: ops.loop([2], lambda i: x[i]), "one element"),
    "a vector in a loop's body": (lambda x: ops.loop([6, 6], lambda i, j: i * x[0]), "single"),
    "a sum in a loop's body": (lambda x: ops.loop([2], lambda i: x[i, i].sum()), "single elem"),
    "a body that gives a row": (lambda x: ops.loop([6], lambda i: x[0]), "give one element"),
    "an input too few": (lambda x, other: x, "missing a required argument: 'other'"),
    "an attribute too few": (lambda x, *, gain: x, "missing .*'gain'"),
}


@pytest.mark.parametrize(("body", "message"), MISTAKES.values(), ids=MISTAKES)
def test_a_mistake_names_the_node(body, message):
    plugins.fused("Body")(body)
    with pytest.raises(tempra.Error, match=f"Body 'node0': .*{message}"):
        build(Case("Body(x)", x=SQUARE).model(), "cpu")


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ("betta=1.0, signs=[1]", "no attribute 'betta'\n  did you mean 'beta'"),
        ('beta="x", signs=[1]', "'beta' = 'x' is not of type float"),
        ("signs=[1.5]", "is not a list of int"),
    ],
)
def test_the_signature_is_the_schema(attributes, message):
    plugins.fused("Scaled")(softplus_scaled)
    with pytest.raises(tempra.Error, match=message):
        build(Case(f"Scaled<{attributes}>(x)", x=SQUARE).model(), "cpu")


def test_the_result_must_be_what_the_model_declares():
    plugins.fused("Body")(lambda x: x[:, :2])
    model = Case("Body(x)", x=SQUARE).model()
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("y", 1, ["S", 6]))
    with pytest.raises(tempra.Error, match=r"node0.*gives float32\[S, 2\].*as float32\[S, 6\]"):
        build(model, "cpu")
