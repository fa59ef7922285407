"""A stored program means the same to every release that has its ABI.

If these fail, raise `ABI` in `program/records.py`, and run this file to store what the new one is.
"""

import dataclasses
import platform
from pathlib import Path

import numpy as np
import onnx.parser
import pytest

import tempra
from tempra import plugins
from tempra.program import encoding
from tempra.program.records import ABI
from tempra.symbolic.buffer import Role

RECORDS, ENGINE = (Path(__file__).parent / f"abi{ABI}.{suffix}" for suffix in ("txt", "engine"))
WEIGHTS = np.linspace(-1, 1, 40 * 40, dtype="f4").reshape(40, 40)
# It has prepared weights, a checked index, a branch, a loop, a size from data and a called plugin.
MODEL = """<ir_version: 10, opset_import: ["": 21, "plugins": 1]>
    g (int64[N] ids, int64 rounds, bool flips) => (y, found) {
        e = Gather(w, ids)  h = MatMul(e, w)
        f = If(flips) <then_branch = a () => (t) { t = Neg(h) }, else_branch = b () => (u) { u = Abs(h) }>
        z = Loop(rounds, "", f) <body = c (int64 n, bool on, float[N,40] s) => (again, next) {
            again = Identity(on)  next = Add(s, e) }>
        y = plugins.StoredShift<by=2.5>(z)  found = NonZero(ids) }"""  # noqa: E501


def described_records():
    """The encoding is positional, so the fields' order and types are all part of it."""
    lines = [f"Role: {' '.join(role.value for role in Role)}"]
    for record in sorted(encoding._RECORDS, key=lambda record: record.__name__):
        fields = (f"{field.name}: {field.type}" for field in dataclasses.fields(record))
        lines.append(f"{record.__name__}({', '.join(fields)})")
    return "\n".join(lines) + "\n"


def register_plugin():
    @plugins.function("StoredShift")
    def shift(x, *, by: float):
        return x + by


@pytest.fixture
def plugin():
    register_plugin()
    yield
    registry = plugins.get_plugin_registry()
    registry.deregister_creator(registry.get_creator("StoredShift"))


def test_the_records_are_those_of_their_abi():
    assert described_records() == RECORDS.read_text()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the stored code is for x86")
@pytest.mark.usefixtures("plugin")
@pytest.mark.parametrize(("ids", "rounds", "flips"), [([3, 0, 7], 2, True), ([1] * 50, 0, False)])
def test_a_stored_program_runs_without_a_rebuild(ids, rounds, flips):
    engine = tempra.load(ENGINE, device="cpu", rebuild=False)
    results = engine.run({"ids": ids, "rounds": rounds, "flips": flips})
    product = WEIGHTS[ids] @ WEIGHTS
    expected = (-product if flips else abs(product)) + rounds * WEIGHTS[ids] + 2.5
    np.testing.assert_allclose(results["y"], expected, atol=1e-4)
    np.testing.assert_equal(results["found"], np.nonzero(ids))
    with pytest.raises(tempra.Error, match="index 40"):
        engine.run({"ids": [40], "rounds": rounds, "flips": flips})


if __name__ == "__main__":
    register_plugin()
    model = onnx.parser.parse_model(MODEL)
    model.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHTS, "w"))
    data = tempra.build(model, target="sse4").to_bytes()
    with RECORDS.open("x") as records, ENGINE.open("xb") as file:  # An ABI is never stored twice.
        records.write(described_records())
        file.write(data)
