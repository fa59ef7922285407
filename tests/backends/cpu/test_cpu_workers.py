"""Compiling on several cores."""

import sys
import time

import psutil
import pytest

from tempra.backends.cpu.llvm import workers
from tempra.backends.cpu.llvm.objects import compile_object
from tempra.backends.cpu.machines import MACHINES

MACHINE = MACHINES["avx2"]
SOURCES = [f"define i64 @f{n}() {{ ret i64 {n} }}" for n in range(12)]


@pytest.fixture(autouse=True)
def eager_workers(monkeypatch):
    monkeypatch.setattr(workers, "usable_cores", lambda: 2)
    monkeypatch.setattr(workers, "_WORTH_A_WORKER", 0)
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
