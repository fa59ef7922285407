"""A model with a table, large weights and small ones, and what the runtime's tests do with it."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import onnx

from support.cases import Case, f32, i64

LAYERS = Case(
    """e = Gather(table, ids); m = LayerNormalization(e, gain); a = MatMul(m, w1)
    b = Add(a, bias); c = Relu(b); d = MatMul(c, w2); n = LayerNormalization(d, gain)
    f = MatMul(n, w3); g = Tanh(f); h = MatMul(g, w4)
    y0 = Mul(h, factor); y1 = Reshape(n, flat)""",
    ids=i64["N", "S"].between(0, 300),
    table=f32[300, 128].weight,
    w1=f32[128, 256].weight,
    bias=f32[256].weight,
    w2=f32[256, 128].weight,
    gain=f32[128].weight,
    w3=f32[128, 384].weight,
    w4=f32[384, 128].weight,
    factor=0.5,
    flat=[-1, 128],
)
PROFILES = [{"N": (1, 2, 4), "S": (1, 7, 64)}, {"N": (1, 64, 64), "S": (1, 64, 256)}]
REFITTABLE = ["table", "w1", "bias", "w2", "gain", "w3", "w4"]


def weights_of(model):
    return {x.name: onnx.numpy_helper.to_array(x) for x in model.graph.initializer}


def with_weights(model, weights):
    for initializer in model.graph.initializer:
        if initializer.name in weights:
            array = np.asarray(weights[initializer.name])
            initializer.CopyFrom(onnx.numpy_helper.from_array(array, initializer.name))
    return model


def other_weights(seed=7):
    rng = np.random.default_rng(seed)
    return {name: LAYERS.tensors[name].draw(rng, {}) for name in REFITTABLE}


def run_script(saved, script):
    """In a new process, with `engine`, `feeds` and their `first` result at hand."""
    start = """
        import os, sys, threading, time
        import numpy as np
        import tempra
        engine = tempra.load(sys.argv[1])
        feeds = {"ids": np.ones((4, 64), np.int64)}
        first = engine.run(feeds)["y0"]
    """
    text = textwrap.dedent(start) + textwrap.dedent(script)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-W", "ignore", "-c", text, saved]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, env=environment)
    assert (done.returncode, done.stderr) == (0, "")


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
