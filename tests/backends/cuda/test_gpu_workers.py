"""Triton's worker processes."""

import base64

from support.older_gpus import SERVE_PTX
from tempra.backends.cuda.triton import workers

KERNEL = {"types": ["*fp32"], "warps": 1, "stages": 1, "architecture": 80}


def test_a_crash_is_one_kernels_error():
    reply = workers.Worker.acquire().ask({"text": "import os; os.abort()", **KERNEL})
    assert reply == {"error": "Triton's process ended with status -6"}


def test_the_tests_of_older_gpus_get_ptx(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(workers, "_SERVE", SERVE_PTX)
    worker = workers.Worker.acquire()
    reply = worker.ask({"text": "def kernel(p):\n    tl.store(p, 1.0)\n", **KERNEL})
    worker.kill()
    assert b".target sm_80" in base64.b64decode(reply["cubin"])
