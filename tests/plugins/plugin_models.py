"""Models with plugins' nodes, and a way to build or run them in another process."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from onnx.numpy_helper import to_array

from support.cases import Case, assert_close, build
from tempra import plugins

HERE = Path(__file__).parent


def check(case: Case, reference, backend="cpu", **options):
    """Run one engine at each of the case's sizes, against a function of its inputs and weights."""
    engine = build(case.model(), backend, **options)
    for run in range(len(case.sizes)):
        assert_matches(engine.run(case.feeds(run)), case, run, reference)
    return engine


def assert_matches(actual, case, run, reference):
    weights = {x.name: to_array(x) for x in case.model().graph.initializer}
    expected = reference(**case.feeds(run), **weights)
    expected = expected if isinstance(expected, (tuple, list)) else [expected]
    expected = dict(zip(actual, map(np.asarray, expected), strict=True))
    assert_close(dict(actual), expected, any(x.dtype == np.float16 for x in expected.values()))


def python(script, *arguments, path=()):
    """What a fresh process prints. Triton compiles there, and does not interpret."""
    folders = os.pathsep.join(map(str, [*path, *sys.path]))
    done = subprocess.run(
        [sys.executable, "-c", script, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": folders, "TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


_BUILD = """
import json, sys, tempra, tempra.plugins
folder, source, options = sys.argv[1:]
tempra.plugins.load(source)
engine = tempra.build(f"{folder}/model.onnx", device="cuda", **json.loads(options))
engine.save(f"{folder}/model.engine")
"""


def build_in_fresh_process(folder, case, source, **options):
    """Write `folder`/model.engine, for a GPU."""
    (folder / "model.onnx").write_bytes(case.model().SerializeToString())
    python(_BUILD, folder, source, json.dumps({"optimization_level": 0} | options))


_RUN = """
import sys, numpy as np, tempra, tempra.plugins
folder, device, runs, *sources = sys.argv[1:]
for source in sources:
    tempra.plugins.load(source)
engine = tempra.load(f"{folder}/model.engine", device=device, rebuild=False)
for run in range(int(runs)):
    np.savez(f"{folder}/out{run}", **engine.run(dict(np.load(f"{folder}/in{run}.npz"))))
assert not {"onnx", "triton"} & sys.modules.keys()
"""


def check_in_fresh_process(folder, device, case, reference, *sources):
    """Run `folder`/model.engine where only these plugins have been loaded."""
    for run in range(len(case.sizes)):
        np.savez(folder / f"in{run}", **case.feeds(run))
    python(_RUN, folder, device, len(case.sizes), *sources)
    for run in range(len(case.sizes)):
        assert_matches(dict(np.load(folder / f"out{run}.npz")), case, run, reference)


def library_of(source, target, *flags):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    options = ["-Wall", "-Werror", "-shared", "-fPIC", "-I", plugins.include_folder(), *flags]
    subprocess.run(["cc", *options, source, "-o", target, "-ldl"], check=True, timeout=60)
    return target
