"""ARM under qemu: the operators through the C export, and the package from its aarch64 wheels."""

import os
from pathlib import Path

import numpy as np
import onnx
import pytest
import test_control_flow
import test_data_sizes
import test_operators

from export.export_models import NETWORK
from export.toolchain import run
from support.cases import assert_close, onnx_runtime

REPOSITORY = Path(__file__).parents[2]
ROOT = Path(os.environ.get("TEMPRA_AARCH64_ROOT", REPOSITORY / "build" / "aarch64"))
CASES = test_operators.CASES | test_control_flow.CASES | test_data_sizes.CASES

SCRIPT = """
import os
from concurrent.futures import ThreadPoolExecutor
import numpy as np
import tempra

engine = tempra.build("model.onnx", device="cpu", threads=4)
engine.save("model.engine")
feeds = dict(np.load("feeds.npz"))
alone = tempra.load("model.engine", threads=1, rebuild=False).run(feeds)
with ThreadPoolExecutor(3) as callers:
    for results in callers.map(engine.run, [feeds] * 12):
        np.testing.assert_equal(results, alone)
np.savez("results.npz", **alone)
print(engine.targets[0], len(os.listdir("/proc/self/task")) >= 4)
"""


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_operators(case, qemu, tmp_path):
    qemu.check(case, "neon_dot", tmp_path)


def test_the_package_builds_and_runs_on_threads(tmp_path):
    assert ROOT.exists(), "run tests/targets/install_aarch64.sh, as `make test-targets` does"
    model, feeds = NETWORK.model(), NETWORK.feeds(1)
    onnx.save(model, tmp_path / "model.onnx")
    np.savez(tmp_path / "feeds.npz", **feeds)
    environment = os.environ | {
        "PYTHONHOME": str(ROOT / "usr"),
        "PYTHONPATH": f"{REPOSITORY / 'src'}:{ROOT / 'wheels'}",
    }
    python = ["qemu-aarch64", "-cpu", "neoverse-n1", "-L", ROOT, ROOT / "usr/bin/python3"]
    assert run(*python, "-c", SCRIPT, cwd=tmp_path, env=environment) == "neon_dot True\n"
    assert_close(dict(np.load(tmp_path / "results.npz")), onnx_runtime(model, feeds))
