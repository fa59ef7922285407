"""Code links wherever the process has room for it."""

import os
import subprocess
import sys

import tempra
from support.cases import Case, f32

# Every gap in the address space is filled, and then single pages are freed 3 GiB apart: further
# than a 32-bit reference from code to its constants can reach.
IN_A_FRAGMENTED_PROCESS = """
import ctypes, mmap, sys
import numpy as np, tempra, tempra.runtime.drivers.cpu.driver
load, libc, size = tempra.load, ctypes.CDLL(None), ctypes.c_size_t
libc.mmap.restype = size
def reserve(length):
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    return libc.mmap(None, size(length), 0, flags, -1, size(0))
start = reserve(3 * 2**30 * 64)
while reserve(mmap.PAGESIZE) > start:
    pass
for number in range(1, 64):
    libc.munmap(size(start + number * 3 * 2**30), size(mmap.PAGESIZE))
x = np.linspace(-3, 3, 64, dtype=np.float32)
np.testing.assert_allclose(load(sys.argv[1]).run({"x": x})["y"], np.sin(np.tanh(x)), atol=1e-6)
"""


def test_code_finds_its_constants_in_a_fragmented_address_space(tmp_path):
    model, path = Case("t = Tanh(x); y = Sin(t)", x=f32[64]).model(), tmp_path / "model.engine"
    tempra.build(model, device="cpu").save(path)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", IN_A_FRAGMENTED_PROCESS, path]
    subprocess.run(command, check=True, env=environment)
