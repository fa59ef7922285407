"""Triton's worker processes: a crash fails one kernel, and any process may start them."""

import multiprocessing
import os
import time
from concurrent.futures import ThreadPoolExecutor

from tempra.backends.cuda.triton.workers import in_worker


def echo_or_crash(request):
    if request["number"] == 0:
        os.abort()
    time.sleep(0.2)
    return request


def test_a_crash_fails_only_its_own_request():
    with ThreadPoolExecutor(2) as threads:
        replies = threads.map(lambda n: in_worker(echo_or_crash, {"number": n}), range(3))
    assert [*replies] == [{"error": "Triton's process crashed"}, {"number": 1}, {"number": 2}]


def test_a_forked_pools_worker_has_workers_of_its_own():
    assert in_worker(dict, {"number": 1}) == {"number": 1}
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(in_worker, (dict, {"number": 2})).get(60) == {"number": 2}
