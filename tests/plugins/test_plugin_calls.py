"""Plugins whose code runs in each run: functions over arrays, and classes."""

import gc
import json
import logging
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import sample_plugins as samples
from plugin_models import check, check_in_fresh_process, python
from sample_plugins import V3, register

import tempra
from support.cases import Case, build, f16, f32, f64, i64
from support.interpreter import build_sources
from tempra import plugins
from tempra.plugins import DataType, DimsExprs, PluginFieldType

ROWS = f32["S", 4]

EVERY_KIND = Case(
    """h = Neg(x)
    y0 = Sorted<keep=2, order="down", offsets=float[1, 2] {1, 2}>(h)
    p, y1 = Positive(h); y2 = Sqrt(p)
    y3 = Copied(h)
    y4 = WrapPad<pads=[1, 2]>(half)
    w = HostWrapPad<pads=[0, 3]>(h); y5 = Abs(w)
    found, n = Above<limit=0.5>(h); y6 = Transpose(found)
    shape = Shape(w); y7 = Resized<tensorrt_plugin_shape_input_indices=[1]>(h, shape)
    d = Doubled(x); y8 = Add(d, x)
    y9 = Twice<gain=3.0>(h)""",
    x=ROWS,
    half=f16["T", 2],
)


def every_kind(x, half):
    h = -x
    return (
        -np.sort(x, 1)[:, :2] + np.float32([1, 2]),
        np.int64(np.count_nonzero(x < 0)),
        np.sqrt(h[x < 0]),
        h,
        half[np.arange(-1, len(half) + 2) % len(half)],
        abs(x[np.arange(len(x) + 3) % len(x)]),
        np.argwhere(h > 0.5).astype(np.int32),
        h[np.arange(len(x) + 3) % len(x)],
        3 * x,
        np.vstack([h, 3 * h]),
    )


@pytest.mark.parametrize(
    "profiles", [None, [{"S": (1, 7, 40), "T": (1, 9, 70)}]], ids=["any", "few"]
)
def test_every_kind_is_saved_and_runs_in_a_fresh_process(profiles, device, tmp_path):
    build(EVERY_KIND.model(), device, profiles=profiles).save(tmp_path / "model.engine")
    check_in_fresh_process(tmp_path, device, EVERY_KIND, every_kind, samples.__file__)


def test_a_gpu_engine_is_rebuilt_for_the_cpu():
    saved = build_sources(EVERY_KIND.model(), optimization_level=0).to_bytes()
    actual = tempra.load(saved, device="cpu").run(feeds := EVERY_KIND.feeds())
    for got, want in zip(actual.values(), every_kind(**feeds), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-6)


def test_plugins_work_in_loops_and_branches(device):
    plugins.fused("Halved")(lambda x: x / 2)
    body = """b (int64 i, bool c, float[S, 4] s) => (bool again, float[S, 4] t) {
        again = Identity(c) d = Doubled(s) e = Copied(d) f = Doubled(e) t = Halved(f) }"""
    ways = "then_branch = a () => (p) { p = Doubled(r) }, else_branch = o () => (q) { q = Neg(r) }"
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 21]>
        g (float[S, 4] x, int64 n, bool go) => (y) {{
            r = Loop<body = {body}>(n, "", x)  y = If<{ways}>(go) }}""")
    engine, x = build(model, device), np.ones((3, 4), np.float32)
    for rounds, go, factor in [(0, True, 2), (3, True, 16), (2, False, -4)]:
        result = engine.run({"x": x, "n": np.int64(rounds), "go": np.bool_(go)})["y"]
        np.testing.assert_array_equal(result, x * factor)


def test_threads_get_their_own_results(device):
    engine = build(Case("WrapPad<pads=[0, 1]>(x)", x=ROWS).model(), device)

    def run(n):
        return engine.run({"x": np.full((n, 4), n, np.float32)})["y"].tolist()

    with ThreadPoolExecutor(4) as threads:
        assert [*threads.map(run, range(1, 40))] == [[[n] * 4] * (n + 1) for n in range(1, 40)]


@pytest.mark.gpu
def test_a_function_takes_and_gives_pytorchs_tensors():
    torch = pytest.importorskip("torch")

    @plugins.function("Running", devices=["cuda"])
    def running(x):
        tensor = torch.from_dlpack(x)
        assert tensor.is_cuda
        return tensor.cumsum(0)

    case = Case("h = Neg(x); r = Running(h); y = Abs(r)", x=ROWS)
    check(case, lambda x: abs(x.cumsum(0)), "cuda")


# What an engine keeps


def test_an_engine_holds_names_and_fields_and_loading_imports_none_of_them(tmp_path):
    @plugins.function("antigravity", version="7", namespace="this")
    def hidden_function(x, *, gain: float):
        return x * gain

    node = 'antigravity<gain=2.0, plugin_version="7", plugin_namespace="this">(x)'
    build(Case(node, x=ROWS).model(), "cpu").save(path := tmp_path / "model.engine")
    assert b"hidden_function" not in path.read_bytes()
    script = """
import sys, tempra
try:
    tempra.load(sys.argv[1])
except tempra.Error as error:
    print(error)
assert not {"antigravity", "this"} & sys.modules.keys()"""
    message = python(script, path)
    assert "'node0': plugin 'antigravity' (version '7', namespace 'this') is not regis" in message
    assert "--plugins FILE_OR_MODULE" in message


def test_a_missing_plugin_is_named_at_build_time():
    wanted = r"(?s)'node0'.*'Twice' \(version '2', namespace ''\) is not.*version '1'.*--plugins"
    with pytest.raises(tempra.Error, match=wanted):
        build(Case('Twice<plugin_version="2">(x)', x=ROWS).model(), "cpu")


def test_another_kind_of_plugin_cannot_take_its_place():
    plugins.function("Thing")(lambda x: -x)
    saved = build(Case("Thing(x)", x=ROWS).model(), "cpu").to_bytes()
    registry = plugins.get_plugin_registry()
    registry.deregister_creator(registry.get_creator("Thing"))
    register(type("Thing", (V3,), {}))
    with pytest.raises(tempra.Error, match=r"node0.*built with a function"):
        tempra.load(saved)


def test_a_plugin_is_never_given_host_addresses_unless_it_says_so():
    class Creator(plugins.CreatorV3):
        name = "Cuda"

        def create_plugin(self, name, fields, phase):
            return V3(fields)

    plugins.get_plugin_registry().register_creator(Creator())
    with pytest.raises(tempra.Error, match="Cuda 'node0': its plugin works only on a GPU"):
        build(Case("Cuda(x)", x=ROWS).model(), "cpu")


# Life cycles


def recording(base, calls, *methods):
    """A class that notes each call of some methods, and the object that it was made on."""

    def noted(name):
        def method(self, *arguments):
            calls.append((name, id(self)))
            return getattr(base, name)(self, *arguments)

        return method

    return type("Noted", (base,), {name: noted(name) for name in methods})


def names(calls):
    """Since the last time, without repeats."""
    found = [name for n, (name, _) in enumerate(calls) if n == 0 or name != calls[n - 1][0]]
    calls.clear()
    return found


def test_the_v3_life_cycle():
    calls, x = [], np.ones((3, 4), np.float32)
    methods = "configure_plugin get_fields_to_serialize attach_to_context set_tactic"
    methods += " __init__ on_shape_change enqueue destroy"
    register(recording(samples.WrapPad, calls, *methods.split()), "pads")
    saved = build(Case("Noted<pads=[1, 1]>(x)", x=ROWS).model(), "cpu").to_bytes()
    assert names(calls)[:3] == ["__init__", "configure_plugin", "get_fields_to_serialize"]
    gc.collect()
    calls.clear()

    engine = tempra.load(saved)
    assert names(calls) == ["__init__"]
    first, second = engine.context(), engine.context()
    first.run({"x": x})
    assert names(calls) == ["attach_to_context", "set_tactic", "on_shape_change", "enqueue"]
    first.run({"x": x})
    assert names(calls) == ["enqueue"]
    for other in (x[:2], x[1:]):  # another shape, and then only another address
        first.run({"x": other})
        assert names(calls) == ["on_shape_change", "enqueue"]
    first.run({"x": x})
    second.run({"x": x})
    assert len({who for name, who in calls if name == "enqueue"}) == 2
    calls.clear()
    del engine, first, second
    gc.collect()
    assert len({*calls}) == 3
    assert names(calls) == ["destroy"]


def test_the_v2_life_cycle():
    calls, creator = [], samples.TwiceCreator()
    methods = "configure_plugin serialize initialize clone enqueue terminate destroy"
    creator.name, creator.plugin = "Noted", recording(samples.Twice, calls, *methods.split())
    plugins.get_plugin_registry().register_creator(creator)
    saved = build(Case("Noted<gain=2.0>(x)", x=ROWS).model(), "cpu").to_bytes()
    assert names(calls)[:2] == ["configure_plugin", "serialize"]
    gc.collect()
    calls.clear()
    tempra.load(saved).run({"x": np.ones((3, 4), np.float32)})
    gc.collect()
    running = ["initialize", "clone", "configure_plugin", "enqueue"]
    assert names(calls) == [*running, "destroy", "terminate", "destroy"]


def test_attributes_become_fields(caplog):
    seen = []

    class Seeing(samples.Doubled):
        def __init__(self, fields):
            super().__init__(fields)
            seen.append({x.name: (x.type, x.data.tobytes()) for x in fields})

    register(Seeing, *["f", "fs", "i", "big", "s", "ss", "t", "absent"])
    attributes = 'f=0.5, fs=[1.0, 2.0], i=3, big=[1, 5000000000], s="é", ss=["a", "bc"], other=1'
    with caplog.at_level(logging.WARNING, "tempra"):
        build(Case(f"Seeing<{attributes}, t=int8[2] {{4, 5}}>(x)", x=ROWS).model(), "cpu")
    assert seen[0] == seen[-1]
    assert seen[0] == {
        "f": (PluginFieldType.FLOAT32, np.float32(0.5).tobytes()),
        "fs": (PluginFieldType.FLOAT32, np.float32([1, 2]).tobytes()),
        "i": (PluginFieldType.INT32, np.int32(3).tobytes()),
        "big": (PluginFieldType.INT64, np.int64([1, 5_000_000_000]).tobytes()),
        "s": (PluginFieldType.CHAR, "é\0".encode()),
        "ss": (PluginFieldType.CHAR, b"a\0bc\0"),
        "t": (PluginFieldType.INT8, bytes([4, 5])),
    }
    assert "['absent']" in caplog.text
    assert "['other']" in caplog.text


@pytest.mark.parametrize("spelling", ["treshold", "THRESHOLD"])
def test_a_misspelt_attribute_does_not_leave_a_field_at_its_default(spelling):
    class Gated(samples.Doubled):
        pass

    register(Gated, "threshold")
    with pytest.raises(tempra.Error, match=rf"(?s)node0': .*'{spelling}'.*it to 'threshold'"):
        build(Case(f"Gated<{spelling}=0.5>(x)", x=ROWS).model(), "cpu")


def test_types_are_negotiated_and_integers_never_wrap():
    class Narrow(samples.Doubled):
        def supports_format_combination(self, pos, in_out, num_inputs):
            return in_out[pos].desc.type == DataType.INT32

    register(Narrow)
    engine = check(Case("Narrow(x)", x=i64["S"]), lambda x: 2 * x)
    with pytest.raises(tempra.Error, match="node0': 4294967297 does not fit"):
        engine.run({"x": np.array([2**32 + 1])})
    with pytest.raises(tempra.Error, match="node0': the plugin takes neither inputs of FLOAT"):
        build(Case("Narrow(x)", x=ROWS).model(), "cpu")
    with pytest.raises(tempra.Error, match=r"node0': .* cannot take or give tensors of float64"):
        build(Case("Narrow(x)", x=f64["S"]).model(), "cpu")


def test_the_fastest_tactic_that_works_is_kept_and_cached(device, tmp_path):
    tried = set()

    class Tactical(V3):
        timing_cache_id = "all alike"

        def get_valid_tactics(self):
            return [5, 6, 7, 8]

        def set_tactic(self, tactic):
            self.tactic = tactic

        def enqueue(self, input_desc, output_desc, inputs, outputs, workspace, stream):
            tried.add(self.tactic)
            time.sleep({5: 0.03, 7: 0, 8: 0.03}[self.tactic])
            filled = np.full(output_desc[0].dims, self.tactic)
            samples.write(outputs[0], output_desc[0], stream, filled)

    register(Tactical)
    case, cache = Case("Tactical(x)", x=ROWS), tmp_path / "timings"
    check(case, lambda x: x * 0 + 5, device, optimization_level=0)
    check(case, lambda x: x * 0 + 7, device, optimization_level=3, timing_cache=cache)
    assert len(json.loads(cache.read_text())["seconds"]) == 3
    tried.clear()
    check(case, lambda x: x * 0 + 7, device, optimization_level=3, timing_cache=cache)
    assert tried == {6, 7}


# Plugins that fail


def fail(*_):
    raise KeyError("the cause")


RETURNS = {
    "it raises": (fail, "raised KeyError: 'the cause'"),
    "the shape": (lambda x: x[1:], r"returned float32\[1, 4\] as output 0, where float32\[2, 4\]"),
    "the rank": (lambda x: x[..., None], r"returned float32\[2, 4, 1\]"),
    "the type": (lambda x: x.astype(float), r"returned float64\[2, 4\]"),
    "the number": (lambda x: (x, x), "returned 2 outputs, not 1"),
    "nothing": (lambda x: None, "output 0 is a NoneType"),
    "it changes its input": (lambda x: x.fill(0), "read-only"),
}


@pytest.mark.parametrize(("wrong", "message"), RETURNS.values(), ids=RETURNS)
def test_a_failing_function_names_its_node_and_the_context_lives(wrong, message, device):
    plugins.function("Moody")(lambda x: wrong(x) if len(x) == 2 else -x)
    context = build(Case("Moody(x)", x=ROWS).model(), device).context()
    x = np.ones((3, 4), np.float32)
    with pytest.raises(tempra.Error, match=f"Moody 'node0': .*{message}") as caught:
        context.run({"x": x[:2]})
    assert wrong is not fail or isinstance(caught.value.__cause__, KeyError)
    np.testing.assert_array_equal(context.run({"x": x})["y"], -x)


def too_many(self, input_desc, output_desc, inputs, outputs, workspace, stream):
    samples.write(outputs[1], output_desc[1], stream, 9)


@pytest.mark.parametrize(
    ("method", "wrong", "message"),
    [
        ("enqueue", fail, "enqueue raised KeyError"),
        ("enqueue", lambda *_: -1, "enqueue returned the status -1"),
        ("enqueue", too_many, "wrote the size 9 to output 1, where 0 to 8"),
        ("on_shape_change", fail, "on_shape_change raised KeyError"),
    ],
)
def test_a_failing_class_names_its_node_and_the_context_lives(method, wrong, message, device):
    def moody(self, descs, *others):
        way = wrong if descs[0].dims[0] == 2 else getattr(samples.Above, method)
        return way(self, descs, *others)

    register(type("Moody", (samples.Above,), {method: moody}), "limit")
    context = build(Case("y, n = Moody<limit=0.0>(x)", x=ROWS).model(), device).context()
    x = np.eye(3, 4, dtype=np.float32)
    for _ in range(2):
        with pytest.raises(tempra.Error, match=f"Moody 'node0': .*{message}") as caught:
            context.run({"x": x[:2]})
        assert wrong is not fail or isinstance(caught.value.__cause__, KeyError)
    assert context.run({"x": x})["y"].tolist() == [[0, 1, 2]] * 2


@pytest.mark.parametrize(
    ("method", "wrong", "message"),
    [
        ("__new__", lambda *_: None, "create_plugin returned None"),
        ("__init__", fail, "create_plugin raised KeyError"),
        ("get_output_shapes", lambda *_: [], "has 1 outputs, and 0 shapes"),
        ("get_output_shapes", lambda *_: [DimsExprs(2)], "reading the plugin's output shapes"),
        ("get_output_shapes", lambda *_: [DimsExprs([-3])], r"negative sizes \[-3\]"),
        ("get_output_shapes", lambda _, x, s, b: [[b.declare_size_tensor(0, 1, 2)]], "a scalar"),
        ("get_output_data_types", lambda *_: ["nonsense"], "reading the plugin's output types"),
        ("get_aliased_input", lambda *_: 4, "in the place of input 4"),
        ("configure_plugin", fail, "configure_plugin raised KeyError"),
        ("get_workspace_size", lambda *_: -1, "workspace of -1 bytes"),
        ("get_fields_to_serialize", lambda *_: [1], "reading the plugin's fields"),
    ],
)
def test_a_class_that_breaks_its_contract_fails_the_build(method, wrong, message):
    register(type("Broken", (V3,), {method: wrong}))
    with pytest.raises(tempra.Error, match=f"Broken 'node0': .*{message}"):
        build(Case("Broken(x)", x=f32[2, 4]).model(), "cpu")


@pytest.mark.parametrize("halved", [lambda n: 0 - n // -2, lambda n: plugins.cdiv(n, 0)])
def test_a_size_is_divided_only_by_what_is_positive(halved):
    register = plugins.function("Half", outputs=lambda x: plugins.Spec([halved(x.size)], x.dtype))
    register(lambda x: x[::2])
    with pytest.raises(tempra.Error, match=r"Half 'node0': .* which is not positive"):
        build(Case("Half(x)", x=f32["S"]).model(), "cpu")
