"""The compilers' pool of processes."""

import os
import subprocess
import sys
import time

import psutil
import pytest

from tempra.backends.workers import WorkerError, WorkerPool

NO_MAIN_GUARD = """
import os, threading
from tempra.backends.workers import WorkerPool

def ask():
    with WorkerPool(1) as pool:
        print(pool.submit(os.getppid).result() == os.getpid())

ask()
(thread := threading.Thread(target=ask, daemon=True)).start()
thread.join()
"""


def test_it_works_from_a_plain_script_and_from_a_daemon_thread(tmp_path):
    (script := tmp_path / "script.py").write_text(NO_MAIN_GUARD)
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr) == ("True\nTrue\n", "")


def test_a_crash_or_a_print_does_not_harm_the_next_job():
    with WorkerPool(1) as pool:
        with pytest.raises(WorkerError, match="status 3"):
            pool.submit(os._exit, 3).result()
        assert pool.submit(os.write, 1, b"noise").result() == 5
        assert pool.submit(divmod, 7, 2).result() == (3, 1)


def test_the_end_of_the_block_ends_the_work():
    with WorkerPool(1) as pool:
        worker = pool.submit(os.getpid).result()
        jobs = [pool.submit(time.sleep, 1000) for _ in range(3)]
    assert all(job.done() for job in jobs)
    assert not psutil.pid_exists(worker)


def test_an_idle_worker_serves_the_next_pool_with_the_same_settings():
    def worker(value, idle_seconds):
        with WorkerPool(1, {"TRITON_ANYTHING": value}, idle_seconds) as pool:
            return pool.submit(os.getpid).result()

    first = worker("a", 60)
    assert worker("b", 0) != first
    assert worker("a", 0) == first
