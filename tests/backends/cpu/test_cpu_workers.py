"""Compiling on several cores."""

import sys
import time

import numpy as np
import psutil
import pytest

import tempra
from support.cases import Case, f32, i64
from tempra.backends.cpu.llvm import workers
from tempra.backends.cpu.llvm.objects import compile_object
from tempra.backends.cpu.machines import MACHINES

MACHINE = MACHINES["avx2"]
SOURCES = [f"define i64 @f{n}() {{ ret i64 {n} }}" for n in range(12)]


@pytest.fixture(autouse=True)
def eager_workers(monkeypatch):
    monkeypatch.setattr(workers, "usable_cores", lambda: 2)
    monkeypatch.setattr(workers, "_BATCH", 0)
    monkeypatch.setattr(workers, "_remembered", {})


@pytest.mark.parametrize(
    ("python", "works"), [(sys.executable, True), ("false", False), ("/no", False)]
)
def test_the_code_is_the_same_whether_or_not_workers_run(python, works, monkeypatch):
    here = []
    monkeypatch.setattr(sys, "executable", python)
    monkeypatch.setattr(workers, "compile_object", lambda *x: here.append(x) or compile_object(*x))
    with workers.ModuleCompiler(MACHINE) as modules:
        for source in SOURCES:
            modules.add(source)
        objects = modules.objects(lambda done: time.sleep(0.005))  # Let the worker take some.
    assert objects == [compile_object(source, MACHINE) for source in SOURCES]
    assert (len(here) < len(SOURCES)) == works


def test_a_cancelled_build_leaves_no_process():
    before = set(psutil.Process().children())
    with workers.ModuleCompiler(MACHINE) as modules:
        modules.add(SOURCES[0])
        while not set(psutil.Process().children()) - before:
            time.sleep(0.001)
    assert not set(psutil.Process().children()) - before


def test_kernels_that_share_their_code_report_their_own_faults():
    case = Case("y = Gather(x, i); y1 = Gather(x, j)", x=f32[5, 3], i=i64[2], j=i64[2])
    engine = tempra.build(case.model(), device="cpu")
    first, second = (step.launches[0].function for step in engine._program.code.steps)
    assert first == second
    for node, wrong in enumerate("ij"):
        feeds = {"x": np.zeros((5, 3), "f4"), "i": [0, 1], "j": [2, 3], wrong: [0, 9]}
        with pytest.raises(tempra.Error, match=f"'node{node}': index 9 in '{wrong}'"):
            engine.run(feeds)
