"""Any target's code on this host, run against tensors that border on unmapped pages."""

import ctypes
import mmap
from dataclasses import replace
from unittest import mock

import numpy as np

import tempra
from support.cases import assert_close, onnx_runtime
from tempra.backends.cpu import machines
from tempra.backends.cpu.machines import MACHINES
from tempra.runtime.drivers.cpu import runs_here

# Targets that add only instructions for narrow types are in test_cpu_narrow.py.
TARGETS = tuple(name for name, machine in MACHINES.items() if not machine.has_vnni)
_protect = ctypes.CDLL(None).mprotect
_protect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def build_like(target, model, **options):
    """With the target's vectors and tiles. Where the host lacks them, LLVM uses the host's own."""
    wanted = machines.find_target(target)
    if not runs_here(wanted):
        wanted = replace(wanted, features=machines.find_target(None).features)
    with mock.patch.object(machines, "find_target", return_value=wanted):
        return tempra.build(model, device="cpu", **options)


def fenced(array, at_end=True):
    """A copy with no accessible byte after its last one, or else before its first."""
    page = mmap.PAGESIZE
    size = -(-array.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
    for start in (0, page + size):
        assert _protect(memory.ctypes.data + start, page, 0) == 0
    start = page + (size - array.nbytes if at_end else 0)
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def poisoned(size, purpose):
    """In place of the runtime's allocator: memory that reads as NaN, and ends at a fence."""
    return fenced(np.full(size, 0xFF, np.uint8))


def kinds_of_steps(engine):
    return {step.kind for step in engine._program.code.steps}


def check(case, target=None, symbolic=True, threads=1):
    """Compare with ONNX Runtime at each of the case's sizes, with a fence on either side."""
    model = case.model(symbolic)
    free = {dim for x in case.inputs.values() for dim in x.shape if isinstance(dim, str)}
    profile = {dim: (0, case.sizes[0][dim], None) for dim in free if symbolic}
    engine = build_like(target, model, profiles=[profile], threads=threads)
    is_rough = any(x.dtype == np.float16 for x in case.inputs.values())
    for run in range(len(case.sizes) if profile else 1):
        feeds = case.feeds(run)
        expected = onnx_runtime(model, feeds)
        for at_end in (True, False):
            inputs = {name: fenced(x, at_end) for name, x in feeds.items()}
            outputs = {name: fenced(np.full_like(y, 77), at_end) for name, y in expected.items()}
            with (
                mock.patch("tempra.runtime.drivers.cpu.runner.allocate_roomy", poisoned),
                mock.patch("tempra.runtime.drivers.cpu.thread_pool.allocate_roomy", poisoned),
            ):
                assert_close(engine.context().run(inputs, outputs), expected, is_rough)
    return engine
