"""Triton holds the GIL and may crash on an odd tile, so it runs in processes of its own.

A worker takes seconds to start, so it outlives its build for a little while, in case of another.

They are plain subprocesses, because no library's pool fits. The standard one imports the user's
main script again, and cannot start inside another pool's worker. With loky's, a process that had
built many engines could hang at exit, and a killed one printed its leaked semaphores.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import threading
from typing import Any

IDLE_SECONDS = 20
_SERVE = "from tempra.backends.cuda.triton.adapter import serve; serve()"

_idle: dict[Worker, threading.Timer] = {}
_lock = threading.Lock()
os.register_at_fork(after_in_child=_idle.clear)


class Worker:
    def __init__(self, environment: dict[str, str]) -> None:
        self.environment = environment
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _SERVE],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=environment,
            text=True,
        )

    @staticmethod
    def acquire() -> Worker:
        """An idle worker that was started as a new one would be, or else a new one."""
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(sys.path),
            "TRITON_DISABLE_LINE_INFO": "1",
            "TRITON_INTERPRET": "0",
            "OPENBLAS_NUM_THREADS": "1",
        }
        with _lock:
            for worker in _idle:
                if _settings(worker.environment) == _settings(environment) and worker.is_alive:
                    _idle.pop(worker).cancel()
                    return worker
        return Worker(environment)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, request: dict[str, Any]) -> dict[str, Any]:
        assert self._process.stdin is not None
        assert self._process.stdout is not None
        self._process.stdin.write(json.dumps(request) + "\n")
        self._process.stdin.flush()
        if line := self._process.stdout.readline():
            return dict(json.loads(line))
        return {"error": f"Triton's process ended with status {self._process.wait()}"}

    def rest(self) -> None:
        with _lock:
            timer = _idle[self] = threading.Timer(IDLE_SECONDS, self._retire)
            timer.daemon = True  # at exit, a worker sees its input end
            timer.start()

    def kill(self) -> None:
        self._process.kill()

    def _retire(self) -> None:
        with _lock:
            is_idle = _idle.pop(self, None)
        if is_idle:
            with self._process:
                self.kill()


def _settings(environment: dict[str, str]) -> dict[str, str]:
    return {k: v for k, v in environment.items() if k.startswith(("TRITON", "PYTHON"))}
