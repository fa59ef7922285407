"""The C++ wrapper, through the example that uses it."""

import sys
from pathlib import Path

import numpy as np

from export.toolchain import WARNINGS, run

EXAMPLES = Path(__file__).parents[2] / "examples" / "native"


def test_nine_outputs(toolchain, device, tmp_path):
    run(
        sys.executable,
        EXAMPLES / "export_nine_outputs.py",
        "--device",
        device,
        "--folder",
        tmp_path,
    )
    source = EXAMPLES / "nine_outputs.cpp"
    run("g++", "-std=c++20", *WARNINGS, "-Iinclude", "-c", source, "-o", "main.o", cwd=tmp_path)
    said = run(toolchain.link(tmp_path, "example", "main.o", "-lstdc++"), tmp_path / "weights.bin")

    weights = np.random.default_rng(0).standard_normal((16, 4), np.float32)
    best = (np.sin(np.arange(80.0) ** 2).reshape(5, 16) @ weights).argmax(1)
    assert f"best = {best[0]} {best[1]}\n  best = {' '.join(map(str, best))}\n" in said
    assert "8 mean_scores float32[4], 16 bytes" in said
    assert "batch = 9 (axis 0), but profile 0 was built for 1 to 8" in said
