"""Real libraries give the same results on the stand-in. The slower ones are in the benchmark."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("library", ["fastembed", "sentence-transformers", "rapidocr"])
def test_a_library_runs_unchanged(library):
    command = [sys.executable, "-m", "benchmarks", "clients", library, "--rounds", "0"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    assert f"| {library} " in done.stdout
