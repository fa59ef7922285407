"""Run an older GPU's kernels on a newer card, as PTX that the driver compiles."""

import os
import tempfile

from tempra.backends.cuda.triton import workers
from tempra.program.records import Target
from tempra.runtime.devices import FIRST_GPU

# A worker that stops where Tempra hands the PTX, with its own changes, to the assembler.
SERVE_PTX = f"""
from triton.backends.nvidia.compiler import CUDABackend
CUDABackend.make_cubin = lambda self, ptx, *_: ptx.encode() + bytes(1)
{workers._SERVE}
"""


def pretend_to_be(name):
    os.environ["TRITON_CACHE_DIR"] = tempfile.mkdtemp()  # The usual cache must never hold PTX.
    driver, workers._SERVE = FIRST_GPU.driver, SERVE_PTX
    driver.gpu.target, driver.target_name = Target("cuda", name), name
