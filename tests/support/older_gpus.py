"""Run an older GPU's kernels on a newer card, as PTX that the driver compiles."""

import os
import tempfile

from tempra.backends.cuda.triton import adapter, compiler
from tempra.program.records import Target
from tempra.runtime.devices import FIRST_GPU


def compile_to_ptx(request):
    """In a worker, stop where Tempra hands the PTX, with its own changes, to the assembler."""
    from triton.backends.nvidia.compiler import CUDABackend

    CUDABackend.make_cubin = lambda self, ptx, *_: ptx.encode() + bytes(1)
    return adapter.compile_request(request)


def pretend_to_be(name):
    os.environ["TRITON_CACHE_DIR"] = tempfile.mkdtemp()  # The usual cache must never hold PTX.
    driver, compiler.compile_request = FIRST_GPU.driver, compile_to_ptx
    driver.gpu.target, driver.target_name = Target("cuda", name), name
