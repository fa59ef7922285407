"""Run an older GPU's kernels on a newer card, as PTX that the driver compiles."""

import base64
import os
import tempfile
from dataclasses import asdict
from unittest import mock

from tempra.backends.cuda.triton import adapter, workers
from tempra.backends.cuda.triton.compiler import Compiler
from tempra.program.records import Target
from tempra.runtime.devices import FIRST_GPU


def reply_with_ptx(request):
    """The PTX as Tempra hands it to the assembler, with its own changes."""

    def unassembled(self, ptx, *_):
        return ptx.encode() + b"\0"

    with mock.patch("triton.backends.nvidia.compiler.CUDABackend.make_cubin", unassembled):
        reply = adapter.reply_to(request)
    assert "error" in reply or b".target sm_" in base64.b64decode(reply["cubin"])
    return reply


def pretend_to_be(name):
    os.environ["TRITON_CACHE_DIR"] = tempfile.mkdtemp()  # The usual cache must never hold PTX.
    driver = FIRST_GPU.driver
    driver.gpu.target, driver.target_name = Target("cuda", name), name
    Compiler._ask = lambda self, source: workers.in_worker(reply_with_ptx, asdict(source))
