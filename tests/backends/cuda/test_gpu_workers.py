"""Triton in the worker processes."""

from types import SimpleNamespace

from support.older_gpus import compile_to_ptx
from tempra.backends.cuda.generation import KernelSource
from tempra.backends.cuda.triton import compiler

GPU = SimpleNamespace(shared_bytes=2**15, is_hopper_or_later=False)
STORE = KernelSource("def kernel(p):\n    tl.store(p, 1.0)\n", ("*fp32",), 1, 1, 80, False)
CRASH = KernelSource("import os; os.abort()", ("*fp32",), 1, 1, 80, False)


def compiled(*sources):
    with compiler.Compiler(GPU, lambda *_: None) as triton:
        triton.compile(SimpleNamespace(source=source) for source in sources)
    return triton


def test_a_crash_is_one_kernels_error():
    triton = compiled(CRASH, STORE)
    assert triton.failures == {CRASH: "the compiler's process ended with status -6"}
    assert triton.binaries[0].startswith(b"\x7fELF")


def test_the_tests_of_older_gpus_get_ptx(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compiler, "compile_request", compile_to_ptx)
    assert b".target sm_80" in compiled(STORE).binaries[0]
