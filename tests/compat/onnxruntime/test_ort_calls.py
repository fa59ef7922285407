"""The same calls on the stand-in and on the real package give the same results or errors."""

import json
import queue
import re
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

from support.commands import model_of
from tempra.compat import onnxruntime as stand_in

CPU = "CPUExecutionProvider"
GRAPH = """g (float[N, 3] x, int64[?] i, float[3] w)
    => (float[N, 3] y, int64[?] z, float[a, b] r, float[] t) <float[3] w = {1, 2, 3}>
    { y = Mul(x, w) z = Neg(i) r = Relu(x) t = Transpose(x) }"""


def described():
    model = model_of(GRAPH)
    model.producer_name, model.domain, model.model_version = "tests", "org.example", 7
    model.doc_string, model.graph.doc_string = "a model", "a graph"
    model.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    onnx.helper.set_model_props(model, {"labels": "a\nb", "é": ""})
    return model


class Scene:
    """The names that a call may use, made with one package or the other."""

    def __init__(self, ort, session):
        self.ort, self.session, self.Value = ort, session, ort.OrtValue
        self.x, self.i = np.arange(6, dtype="f4").reshape(2, 3) - 2, np.arange(4)
        self.feed, self.buffer = {"x": self.x, "i": self.i}, np.zeros((2, 3), "f4")
        self.w = self.value(np.array([7, 8, 9], "f4"))

    def value(self, array):
        return self.Value.ortvalue_from_numpy(array)

    def run(self, names=("y",), options=None, **changed):
        return self.session.run(names, self.feed | changed, options)

    def new(self, model=None, *arguments, **settings):
        model = model_of(model) if isinstance(model, str) else model or described()
        options = self.set(self.ort.SessionOptions(), **settings)
        return self.ort.InferenceSession(model.SerializeToString(), options, *arguments)

    def set(self, target, **settings):
        """A tuple is the arguments of a method, and anything else an attribute's value."""
        for name, x in settings.items():
            getattr(target, name)(*x) if isinstance(x, tuple) else setattr(target, name, x)
        return target

    def bound(self, *steps):
        """Each step is a method's name and arguments, or "run"."""
        binding = self.session.io_binding()
        for step in (("bind_cpu_input", "x", self.x), ("bind_cpu_input", "i", self.i), *steps):
            if step == "run":
                self.session.run_with_iobinding(binding)
            else:
                getattr(binding, step[0])(*step[1:])
        return binding

    def at(self, array, shape=None, dtype=np.float32):
        return "cpu", 0, dtype, shape or array.shape, array.ctypes.data

    def run_async(self, **changed):
        calls, feed = queue.Queue(), self.feed | changed
        self.session.run_async(["y"], feed, lambda *given: calls.put(given), "mine")
        results, mine, failure = calls.get(timeout=60)
        return results, mine, failure[:35]

    def external(self):
        """Leaves model.onnx and its weights in the folder, and gives the model without them."""
        model = described()
        model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(self.x[1], "w"))
        del model.graph.input[2]
        Path("w.bin").unlink(missing_ok=True)
        onnx.save(
            model, "model.onnx", save_as_external_data=True, location="w.bin", size_threshold=0
        )
        return onnx.load("model.onnx", load_external_data=False)

    def from_memory(self):
        model, data = self.external(), np.array([5, 6, 7], "f4").tobytes()
        files = (["w.bin"], [data], [len(data)])
        return self.new(model, add_external_initializers_from_files_in_memory=files).run(
            None, self.feed
        )

    def subclassed(self):
        class Doubling(self.ort.InferenceSession):
            def __init__(self, path):
                super().__init__(path, providers=[CPU])

            def run(self, *arguments):
                return [2 * x for x in super().run(*arguments)]

        self.external()
        session = Doubling(Path("model.onnx"))
        return session._model_path, session._model_bytes, session.run(None, self.feed)

    def profiled(self):
        session = self.new(enable_profiling=True)
        session.run(None, self.feed)
        events = json.loads(Path(session.end_profiling()).read_text())
        return [(x["cat"], x["ph"], x["dur"] >= 0) for x in events if x["name"] == "model_run"]

    def optimized(self):
        Path("optimized.onnx").unlink(missing_ok=True)
        graph = "g (float[2] x) => (float[2] y) { a = Identity(x) y = Neg(a) }"
        results = self.new(graph, optimized_model_filepath="optimized.onnx").run(
            None, {"x": [1, 2]}
        )
        return results, [node.op_type for node in onnx.load("optimized.onnx").graph.node]


FOLDER = "session.model_external_initializers_file_folder_path"
NEGATION = "g (float{0} x) => (float{0} y) {{ y = Neg(x) }}"
ADDITION = "g (float[{}] a, float[{}] b) => (float[?] y) {{ y = Add(a, b) }}"
GATHER = "g (float[3] a, int64[1] b) => (float[1] y) { y = Gather(a, b) }"
Y, Z = ("bind_output", "y"), ("bind_output", "z")

# fmt: off
CALLS = {
    "inputs": lambda s: s.session.get_inputs(),
    "outputs": lambda s: s.session.get_outputs(),
    "overridable": lambda s: s.session.get_overridable_initializers(),
    "metadata": lambda s: s.session.get_modelmeta(),
    "no metadata": lambda s: s.new(NEGATION.format("[2]")).get_modelmeta(),
    "providers": lambda s: (s.session.get_providers(), s.session.get_provider_options()),
    "provider with options": lambda s: s.new(None, [(CPU, {"a": 1})]).get_providers(),
    "providers beside options": lambda s: s.new(None, [CPU], [{}]).get_provider_options(),
    "set providers": lambda s: s.set(s.new(), set_providers=([CPU],)).run(None, s.feed),
    "memory infos": lambda s: [(x.name, x.device_id) for x in s.session.get_input_memory_infos()],
    "no profile": lambda s: (s.session.end_profiling(), s.session.get_tuning_results()),
    "profile": Scene.profiled,
    "subclass": Scene.subclassed,
    "optimized model": Scene.optimized,

    "all outputs": lambda s: (s.run(None), s.run([])),
    "some outputs": lambda s: s.run(["z", "y", "z"]),
    "one name as text": lambda s: s.run("y"),
    "unknown output": lambda s: s.run(["k"]),
    "missing input": lambda s: s.session.run(None, {"x": s.x}),
    "unknown input": lambda s: s.run(k=s.x),
    "None is no input": lambda s: s.run(k=None),
    "overridden": lambda s: (s.run(w=s.x[0]), s.run(), s.run(w=s.x[1])),
    "overridden wrongly": lambda s: s.run(w=s.x),
    "wider float": lambda s: s.run(x=s.x.astype("f8")),
    "narrower integer": lambda s: s.run(i=s.i.astype("i4")),
    "lists": lambda s: s.run(None, x=s.x.tolist(), i=[1, 2]),
    "list of arrays": lambda s: s.run(x=list(s.x)),
    "tuple": lambda s: s.run(i=(1, 2)),
    "strided": lambda s: s.run(None, x=np.asfortranarray(s.x), i=s.i[::-2]),
    "empty": lambda s: s.run(None, x=s.x[:0]),
    "wrong rank": lambda s: s.run(x=s.x[0]),
    "wrong size": lambda s: s.run(x=s.x.T),
    "value as input": lambda s: s.run(x=s.value(s.x)),
    "with values": lambda s: s.session.run_with_ort_values(
        ["t"], {"x": s.value(s.x), "i": s.value(s.i)}),
    "terminated": lambda s: s.run(options=s.set(s.ort.RunOptions(), terminate=True)),
    "in the background": lambda s: s.run_async(),
    "failed in the background": lambda s: s.run_async(x=s.x.T),
    "any rank": lambda s: [
        s.new(NEGATION.format("[]")).run(None, {"x": x}) for x in (s.x, s.x[0, 0, ...])],
    "vector for a scalar": lambda s: s.new(NEGATION.format("")).run(None, {"x": s.x[0]}),
    "names that disagree": lambda s: s.new(ADDITION.format("n", "n")).run(
        None, {"a": s.x[0], "b": s.x[1, :1]}),
    "sizes that clash": lambda s: s.new(ADDITION.format("m", "n")).run(
        None, {"a": s.x[0], "b": s.x[1, :2]}),
    "index out of range": lambda s: s.new(GATHER).run(None, {"a": s.x[0], "b": [7]}),

    "no file": lambda s: s.ort.InferenceSession("missing.onnx"),
    "not a model": lambda s: s.ort.InferenceSession(b"hello world"),
    "not a path": lambda s: s.ort.InferenceSession(described()),
    "unknown operator": lambda s: s.new("g (float[2] x) => (float[2] y) { y = Foo(x) }"),
    "old initializers are not inputs": lambda s: s.new(
        s.set(described(), ir_version=3)).get_overridable_initializers(),
    "size by name": lambda s: (
        (t := s.new(add_free_dimension_override_by_name=("N", 2))).get_inputs(), t.get_outputs()),
    "size by denotation": lambda s: s.new(
        add_free_dimension_override_by_denotation=("data_batch", 5)).run(None, s.feed),
    "shared initializer": lambda s: s.new(add_initializer=("w", s.w)).run(None, s.feed),
    "external initializer": lambda s: s.new(
        s.external(), add_external_initializers=(["w"], [s.w])).run(None, s.feed),
    "external data in memory": Scene.from_memory,
    "external data in a folder": lambda s: s.new(
        s.external(), add_session_config_entry=(FOLDER, str(Path.cwd()))).run(None, s.feed),
    "cancelled": lambda s: s.new(NEGATION.format("[11]"), set_load_cancellation_flag=(True,)),

    "session defaults": lambda s: s.ort.SessionOptions(),
    "run defaults": lambda s: s.ort.RunOptions(),
    "misspelt option": lambda s: s.set(s.ort.SessionOptions(), threads=1),
    "entry": lambda s: s.set(
        s.ort.RunOptions(), add_run_config_entry=("a", "b")).get_run_config_entry("a"),
    "missing entry": lambda s: s.ort.SessionOptions().get_session_config_entry("a"),
    "severity out of range": lambda s: s.ort.set_default_logger_severity(5),

    "value": lambda s: (s.value(s.x), s.value(s.x.T), s.value(s.i > 1), s.value(s.x[0, 0, ...])),
    "value shares memory": lambda s: s.value(s.x).data_ptr() == s.x.ctypes.data,
    "value of a list": lambda s: s.value([1]),
    "value of a shape": lambda s: [
        ((v := s.Value.ortvalue_from_shape_and_type([2, 1], kind)).shape(), v.data_type())
        for kind in (np.float16, 7)],
    "value of other bits": lambda s: s.Value.ortvalue_from_numpy_with_onnx_type(
        np.ones(2, "u2"), 16).data_type(),
    "value as an array": lambda s: (np.asarray(s.value(s.x), "f8"), s.w.__dlpack_device__()),
    "value through DLPack": lambda s: (
        s.Value.from_dlpack(s.x), s.Value.from_dlpack(s.i.__dlpack__()), s.Value.from_dlpack(s.w)),
    "updated": lambda s: (s.value(s.buffer).update_inplace(s.x.T), s.buffer),
    "updated from a value": lambda s: (s.value(s.buffer).update_inplace(s.value(s.x)), s.buffer),
    "updated with too little": lambda s: s.value(s.buffer).update_inplace(s.x[0]),
    "device": lambda s: [
        (x.device_type(), x.device_id(), x.device_vendor_id())
        for x in (s.ort.OrtDevice.make("cpu", 0), s.ort.OrtDevice.make("cuda", 1))],

    "bound in order": lambda s: (
        (b := s.bound(Z, Y, "run")).copy_outputs_to_cpu(), b.get_outputs()),
    "bound and not run": lambda s: s.bound(Y).get_outputs()[0].has_value(),
    "bound addresses": lambda s: (s.bound(
        ("bind_input", "x", *s.at(s.x)), (*Y, *s.at(s.buffer, dtype=1)), "run").get_outputs(),
        s.buffer),
    "bound values": lambda s: (s.bound(
        ("bind_ortvalue_input", "w", s.w), ("bind_ortvalue_output", "y", s.value(s.buffer)),
        ("synchronize_inputs",), "run", ("synchronize_outputs",)).get_outputs(), s.buffer),
    "bound in place": lambda s: (s.bound((*Y, *s.at(s.x)), "run").get_outputs(), s.x),
    "bound again": lambda s: s.bound(
        Y, "run", ("bind_cpu_input", "x", s.x[:1]), ("clear_binding_outputs",), Z, Y, "run",
        ).copy_outputs_to_cpu(),
    "no output bound": lambda s: s.bound("run"),
    "no input bound": lambda s: s.bound(Y, ("clear_binding_inputs",), "run"),
    "unknown input bound": lambda s: s.bound(("bind_cpu_input", "k", s.x)),
    "unknown output bound": lambda s: s.bound(("bind_output", "k"), "run"),
    "wrong shape bound": lambda s: s.bound((*Y, *s.at(s.buffer, (3, 2))), "run"),
    "wrong type bound": lambda s: s.bound((*Y, *s.at(s.buffer, dtype=np.int32)), "run"),
    "null bound": lambda s: s.bound((*Y, "cpu", 0, np.float32, (2, 3), 0)),
    "bound to another session": lambda s: s.new().run_with_iobinding(s.bound(Y)),
}
# fmt: on


def public(thing):
    return [name for name in dir(thing) if not name.startswith("_")]


def plain(x):
    """As nested lists, which compare equal across the two packages."""
    kind = type(x).__name__
    if isinstance(x, np.ndarray):
        return kind, x.dtype.name, x.shape, x.tolist()
    if isinstance(x, (list, tuple)):
        return kind, [*map(plain, x)]
    if kind == "OrtValue":
        facts = "shape data_type element_type device_name tensor_size_in_bytes is_tensor numpy"
        return [plain(getattr(x, name)()) for name in facts.split()]
    if kind in ("NodeArg", "ModelMetadata", "SessionOptions", "RunOptions"):
        return {name: plain(value) for name in public(x) if not callable(value := getattr(x, name))}
    return (kind, int(x)) if hasattr(type(x), "__members__") else x


def outcome(call, scene):
    try:
        return plain(call(scene))
    except Exception as error:  # noqa: BLE001
        return type(error).__name__, re.findall(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", str(error))


@pytest.fixture(scope="module")
def sessions():
    return {x: x.InferenceSession(described().SerializeToString()) for x in (stand_in, onnxruntime)}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_call_matches_the_real_package(call, sessions, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ours, theirs = (outcome(call, Scene(*pair)) for pair in sessions.items())
    assert ours == theirs


# What belongs to plugin providers, LoRA adapters, sparse tensors and WebGPU.
LEFT_OUT = {
    "InferenceSession": {
        *("get_input_epdevices", "get_provider_graph_assignment_info"),
        *("release_captured_graph", "run_with_ortvaluevector"),
    },
    "SessionOptions": {
        *("add_provider_for_devices", "set_provider_selection_policy_delegate"),
        *("set_ep_context_data_read_func", "clear_ep_context_data_read_func"),
    },
    "RunOptions": {"add_active_adapter"},
    "OrtValue": {"as_sparse_tensor", "ort_value_from_sparse_tensor"},
    "IOBinding": set(),
}


@pytest.mark.skipif(onnxruntime.__version__ != stand_in.__version__, reason="another release")
def test_the_names_match_the_real_package():
    for name, left_out in LEFT_OUT.items():
        ours, theirs = (set(public(getattr(x, name))) for x in (stand_in, onnxruntime))
        assert (theirs - ours, ours - theirs) == (left_out, set()), name
    for name in set(stand_in.__all__) - {"install"}:
        theirs = getattr(onnxruntime, name)
        for member, number in getattr(theirs, "__members__", {}).items():
            assert getattr(stand_in, name)[member] == int(number)
