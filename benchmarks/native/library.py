"""An engine exported and built as its README says, and `timer.c` linked to it."""

import ctypes
import subprocess
import time
from collections.abc import Mapping
from ctypes import c_char_p, c_double, c_int64, c_void_p
from pathlib import Path
from typing import Any

import numpy as np

import tempra
from benchmarks.models.model import Tensors
from tempra.export import write_project

PER_THREAD_STREAM = 2  # CUDA's own handle for it


def build_library(engine: tempra.Engine, feeds: Tensors, folder: Path) -> int:
    """The bytes of the shared library, which has given the same bits as Python on the feeds."""
    name, build = write_project(engine, folder, name="timed", samples=[feeds]), folder / "build"
    timer = [Path(__file__).with_name("timer.c"), "-Iinclude", "-o", "build/timer.so"]
    linked = [f"-L{build}", f"-Wl,-rpath,{build}", f"-l{name}"]
    for command in (
        ["cmake", "-B", build],
        ["cmake", "--build", build, "--parallel"],
        ["cc", "-O2", "-shared", "-fPIC", *timer, *linked],
        [build / "check", "weights.bin", "samples.bin"],
    ):
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        if done.returncode:
            raise SystemExit(done.stdout + done.stderr)
    if "the same bits" not in done.stdout:
        raise SystemExit(f"C's outputs are not Python's: {done.stdout}")
    return (build / f"lib{name}.so").stat().st_size


class TimedLibrary:
    """One for each process, since every export here has the same name."""

    def __init__(self, folder: Path) -> None:
        self._timer = ctypes.CDLL(str(folder / "build" / "timer.so"))
        self._timer.last_error.restype, self._timer.enqueue_seconds.restype = c_char_p, c_double
        self._call("open_engine", bytes(folder / "weights.bin"))

    def set_inputs(self, feeds: Mapping[str, Any]) -> None:
        """Arrays or GPU tensors, in the model's order."""
        self._feeds = feeds
        self._shapes = [(c_int64 * len(x.shape))(*x.shape) for x in feeds.values()]
        data = (x.ctypes.data if isinstance(x, np.ndarray) else x.address for x in feeds.values())
        pairs = zip(data, map(ctypes.addressof, self._shapes), strict=True)
        self._inputs = (c_void_p * (2 * len(feeds)))(*(word for pair in pairs for word in pair))

    def run(self, count: int = 1) -> None:
        self._call("run", self._inputs, count)

    def enqueue_seconds(self) -> float:
        return self._call("enqueue_seconds", self._inputs, c_void_p(PER_THREAD_STREAM))

    def _call(self, name: str, *arguments: object) -> Any:
        result = getattr(self._timer, name)(*arguments)
        if message := self._timer.last_error():
            raise RuntimeError(message.decode())
        return result


def first_result_seconds(folder: Path, feeds: Tensors) -> float:
    began = time.perf_counter()
    library = TimedLibrary(folder)
    library.set_inputs(feeds)
    library.run()
    return time.perf_counter() - began
