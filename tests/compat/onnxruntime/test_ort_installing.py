"""Who gets the stand-in, and who must get the real package. Each case is a process of its own."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import onnxruntime
import pytest

from support.commands import COMMAND, environment, tempra_command, write_model
from tempra.compat.launcher import SHIMS

GRAPH = """g (float[1, 2] x) => (float[1, 2] y) <float[2, 2] w = {1, 2, 3, 4}>
    { a = Identity(x) y = MatMul(a, w) }"""
FIND = """import importlib.util as u
print([x for x in ("onnxruntime", "tensorrt", "TopsInference")
       if "shims" in str(u.find_spec(x))])"""
RUN = """
import importlib.metadata, importlib.util
import onnxruntime as ort
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession
assert InferenceSession is ort.InferenceSession and "Tempra" in ort.get_build_info()
assert importlib.util.find_spec("onnxruntime") and importlib.metadata.version("onnxruntime")
session = InferenceSession("model.onnx")
assert session.run(None, {"x": [[1, 1]]})[0].tolist() == [[4, 6]]
try:
    session.run(None, {"x": [1, 1]})
except InvalidArgument:
    print("ran")
"""
INSTALL = "from tempra.compat.onnxruntime import install; install(); install()\n"
TOOLS = """
import numpy as np, onnx
from onnxruntime import quantization as q
from onnxruntime.capi._pybind_state import quantize_matmul_4bits
q.quant_pre_process("model.onnx", "ready.onnx", skip_symbolic_shape=True)
class Batches(q.CalibrationDataReader):
    left = [{"x": np.ones((1, 2), "f4")}]
    def get_next(self):
        return self.left.pop() if self.left else None
q.quantize_static("ready.onnx", "int8.onnx", Batches())
kinds = {node.op_type for node in onnx.load("int8.onnx").graph.node}
assert "Identity" not in kinds and "QuantizeLinear" in kinds
(y,) = ort.InferenceSession("int8.onnx").run(None, {"x": [[1, 1]]})
assert np.allclose(y, [[4, 6]], atol=0.1) and "Tempra" in __import__("onnxruntime").get_build_info()
"""
JUDGE = """
from tempra.tools.compare.reference import OnnxRuntime
from tempra.tools.models import Model
print(type(OnnxRuntime(Model.read("model.onnx"), ["y"])._session).__module__)
"""
REAL_SESSION = onnxruntime.InferenceSession.__module__


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_model("model.onnx", GRAPH)


def output_of(*command, status=0, **variables):
    done = subprocess.run(
        command, env=environment(**variables), capture_output=True, text=True, timeout=300
    )
    assert done.returncode == status, done.stdout + done.stderr
    return (done.stdout + done.stderr).strip()


def test_nothing_is_shadowed_unless_it_is_asked_for():
    python = [sys.executable, "-c"]
    assert output_of(*python, f"import tempra.compat.onnxruntime\n{FIND}") == "[]"
    assert output_of(*COMMAND, "compat", *python, FIND) == "['tensorrt', 'TopsInference']"


def test_the_command_passes_on_its_status_and_explains_a_script():
    assert tempra_command("compat", "--onnxruntime", "sh", "-c", "exit 7").returncode == 7
    missing = tempra_command("compat", "infer.py", "--help")
    assert (missing.returncode, "tempra compat python infer.py" in missing.stderr) == (2, True)


def test_a_whole_program_gets_the_stand_in_but_keeps_the_real_tools_and_the_real_judge():
    program = [sys.executable, "-W", "ignore", "-c", RUN + JUDGE + TOOLS]
    assert output_of(*COMMAND, "compat", "--onnxruntime", *program).split()[:2] == [
        "ran",
        REAL_SESSION,
    ]


def test_installing_late_names_the_modules_that_keep_the_real_package():
    Path("early.py").write_text("from onnxruntime import InferenceSession")
    printed = output_of(sys.executable, "-c", f"import early\n{INSTALL}{RUN}{JUDGE}")
    assert printed.split()[:3] == ["ran", REAL_SESSION, "'early'"]


def bare_python(folder):
    """A Python with Tempra and its .pth file installed, and all our packages but ONNX Runtime."""
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": str(folder)}))
    for package in Path(onnxruntime.__file__).parents[1].iterdir():
        if not package.name.startswith(("onnxruntime", "tempra")) and package.suffix != ".pth":
            (site / package.name).symlink_to(package)
    (site / "tempra").symlink_to(SHIMS.parents[1])
    shutil.copy(SHIMS / "tempra_compat.pth", site)
    return str(folder / "bin/python")


def test_without_the_real_package_and_in_a_child_with_its_own_pythonpath(tmp_path):
    python = bare_python(tmp_path / "bare")
    assert output_of(python, "-c", FIND, PYTHONPATH="") == "[]"
    compat = [python, "-m", "tempra", "compat", "--onnxruntime"]
    child = ["env", f"PYTHONPATH={os.curdir}", python, "-c", FIND + RUN]
    found = "['onnxruntime', 'tensorrt', 'TopsInference']"
    assert output_of(*compat, *child, PYTHONPATH="") == f"{found}\nran"
    refusal = output_of(python, "-c", INSTALL + RUN + JUDGE, status=1, PYTHONPATH="")
    assert refusal.startswith("ran")
    assert "needs the real package onnxruntime" in refusal
