"""Small models written in ONNX's text form, checked against ONNX Runtime."""

from dataclasses import dataclass, replace

import numpy as np
import onnx
import onnx.parser
import onnxruntime

import tempra
from support.interpreter import InterpretedEngine
from tempra.builder import pipeline
from tempra.importer.source import read_source
from tempra.runtime.execution.shapes import Sizes
from tempra.symbolic.types import declared_name

# The sizes that a dimension's name stands for, in three runs.
SIZES = {"N": (2, 1, 3), "S": (7, 33, 1), "T": (19, 5, 70), "H": (9, 6, 13), "W": (8, 11, 5)}


@dataclass(frozen=True)
class Tensor:
    """Random values: `f32["N", 3]` is an input, and `f32[3, 4].weight` an initializer."""

    dtype: np.dtype
    shape: tuple = ()
    span: tuple | None = None
    is_weight: bool = False

    def __getitem__(self, shape):
        return replace(self, shape=shape if isinstance(shape, tuple) else (shape,))

    def between(self, low, high):
        return replace(self, span=(low, high))

    @property
    def weight(self):
        return replace(self, is_weight=True)

    def draw(self, rng, sizes):
        shape = [sizes.get(dim, dim) for dim in self.shape]
        if self.dtype.kind != "f":
            low, high = self.span or {"b": (0, 2), "u": (0, 99), "i": (-99, 99)}[self.dtype.kind]
            return np.asarray(rng.integers(low, high, shape), self.dtype)
        if self.span:
            return np.asarray(rng.uniform(*self.span, shape), self.dtype)
        return np.asarray(rng.normal(0, 0.2 if self.is_weight else 1, shape), self.dtype)


f16, f32, f64, i8, u8, i32, i64, boolean = (
    Tensor(np.dtype(code)) for code in ("f2", "f4", "f8", "i1", "u1", "i4", "i8", "?")
)


class Case:
    """Lines such as `y = Relu(x)`, or just `Relu(x)`. Tensors named y, y1 and so on are outputs.

    Keywords are inputs, weights, or plain values, which become constants.
    """

    def __init__(self, text, /, opset=21, sizes=None, **tensors):
        lines = [line.strip() for line in text.replace(";", "\n").strip().splitlines()]
        self.lines = [line if " = " in line else f"y = {line}" for line in lines]
        self.opset, self.tensors = opset, tensors
        self.sizes = sizes or [{name: sizes[n] for name, sizes in SIZES.items()} for n in range(3)]
        self.inputs = {
            name: x for name, x in tensors.items() if isinstance(x, Tensor) and not x.is_weight
        }

    def model(self, symbolic=True):
        made = [name for line in self.lines for name in line.split(" = ")[0].split(", ")]
        outputs = ", ".join(name for name in made if name.rstrip("0123456789") == "y")
        header = f'<ir_version: 10, opset_import: ["": {self.opset}]>'
        model = onnx.parser.parse_model(
            f"{header} g () => ({outputs}) {{ {' '.join(self.lines)} }}"
        )
        for number, node in enumerate(model.graph.node):
            node.name = f"node{number}"
        rng = np.random.default_rng(1)
        for name, x in self.tensors.items():
            if name in self.inputs:
                shape = x.shape if symbolic else [self.sizes[0].get(dim, dim) for dim in x.shape]
                code = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
                model.graph.input.append(onnx.helper.make_tensor_value_info(name, code, shape))
            else:
                array = x.draw(rng, {}) if isinstance(x, Tensor) else np.asarray(x)
                is_plain_float = array.dtype == np.float64 and isinstance(x, (float, list))
                array = array.astype(np.float32) if is_plain_float else array
                model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
        return model

    def feeds(self, run=0):
        rng = np.random.default_rng(run)
        return {name: x.draw(rng, self.sizes[run]) for name, x in self.inputs.items()}

    def check(self, backend, symbolic=True, precision="fp32", **options):
        """Build one engine, and run it at each of the sizes."""
        model = self.model(symbolic)
        free = {dim for x in self.inputs.values() for dim in x.shape if isinstance(dim, str)}
        profile = {dim: (0, self.sizes[0][dim], None) for dim in free if symbolic}
        engine = build(model, backend, precision=precision, profiles=[profile], **options)
        is_rough = precision == "fp16" or any(x.dtype == np.float16 for x in self.inputs.values())
        for run in range(len(self.sizes) if profile else 1):
            feeds = self.feeds(run)
            assert_close(engine.run(feeds), onnx_runtime(model, feeds), is_rough)
        return engine

    def optimized_graph(self):
        durable = pipeline.durable_half(read_source(self.model()), "fp32", None, 0)
        (graph,) = pipeline.optimized_model(durable).stages
        return graph

    def check_meaning(self):
        """Check the importer and the rewrites alone, by the primitives' NumPy meaning."""
        graph, feeds = self.optimized_graph(), self.feeds()
        sizes = Sizes({name: self.sizes[0][declared_name(name)] for name in graph.symbols})
        results = graph.evaluate(list(graph.outputs.values()), feeds, sizes)
        is_rough = any(x.dtype == np.float16 for x in feeds.values())
        assert_close(
            dict(zip(graph.outputs, results, strict=True)),
            onnx_runtime(self.model(), feeds),
            is_rough,
        )


def renamed(model, names):
    """The model itself, with other names for some of its tensors."""
    for item in (*model.graph.input, *model.graph.output, *model.graph.initializer):
        item.name = names.get(item.name, item.name)
    for node in model.graph.node:
        for tensors in (node.input, node.output):
            tensors[:] = [names.get(name, name) for name in tensors]
    return model


def build(model, backend, **options):
    options = {"optimization_level": 0} | options
    if backend == "interpreted":
        return InterpretedEngine(model, **options)
    return tempra.build(model, device=backend, **options)


def onnx_runtime(model, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return dict(zip([x.name for x in model.graph.output], session.run(None, feeds), strict=True))


def assert_close(actual, expected, is_rough=False):
    """Integers match exactly. Floats match to their precision, relative to the tensor's scale."""
    assert list(actual) == list(expected)
    for name, want in expected.items():
        got = actual[name]
        assert (name, got.dtype, got.shape) == (name, want.dtype, want.shape)
        if want.dtype.kind != "f":
            np.testing.assert_array_equal(got, want, err_msg=name)
            continue
        digits = (
            5e-3 if is_rough or want.dtype == np.float16 else 1e-12 if want.itemsize == 8 else 2e-5
        )
        scale = float(np.abs(want[np.isfinite(want)]).max(initial=0))
        np.testing.assert_allclose(got, want, rtol=digits, atol=digits * scale, err_msg=name)
