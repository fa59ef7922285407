"""Many threads on one engine."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
from runtime_models import LAYERS, resident_bytes

from support.cases import onnx_runtime

THREADS, RUNS = 8, 10_000


def test_eight_threads_get_right_results_in_flat_memory(engine):
    """There are more shapes than a context keeps ready. Each token's result is its own."""
    every_token = {"ids": np.arange(300).reshape(1, 300)}
    table = onnx_runtime(LAYERS.model(), every_token)["y0"][0]

    def work(seed):
        rng = np.random.default_rng(seed)
        for _ in range(RUNS // THREADS // 2):
            ids = rng.integers(0, 300, (rng.integers(1, 4), rng.integers(1, 25)))
            assert np.abs(engine.run({"ids": ids})["y0"] - table[ids]).max() < 1e-4

    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(work, range(THREADS)))
        halfway = resident_bytes()
        list(pool.map(work, range(THREADS, 2 * THREADS)))
    assert resident_bytes() - halfway < 2**22
