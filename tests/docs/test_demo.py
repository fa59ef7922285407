"""The demo that `make demo` runs."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime

DIGITS = Path(__file__).parents[2] / "examples" / "digits"


def test_demo_reads_digits_as_onnx_runtime_does():
    with np.load(DIGITS / "held_out.npz") as held_out:
        images, labels = held_out["images"], held_out["labels"]
    [logits] = onnxruntime.InferenceSession(DIGITS / "digits.onnx").run(None, {"image": images})
    guesses = logits.argmax(axis=1)
    right = np.count_nonzero(guesses == labels)
    assert right / len(labels) > 0.97

    demo = subprocess.run(
        [sys.executable, DIGITS / "demo.py"], capture_output=True, text=True, timeout=300
    )

    assert demo.returncode == 0, demo.stderr
    assert f"({right} of {len(labels)} held-out digits)" in demo.stdout
    assert re.findall(r"read as (\d)", demo.stdout) == [str(guess) for guess in guesses[:5]]
    assert re.search(r"Latency: [\d,]+ µs for one digit", demo.stdout)
