"""The hardware and software that a measurement was taken on."""

import os
import platform
import re
import subprocess
from contextlib import suppress
from importlib import metadata
from pathlib import Path

_PACKAGES = {
    "cpu": ("llvmlite", "onnxruntime", "openvino"),
    "cuda": ("triton", "cuda-bindings", "torch", "timm", "transformers", "onnxruntime"),
}


def cores() -> int:
    return len(os.sched_getaffinity(0))


def describe(device: str) -> dict[str, str]:
    import tempra

    facts = {"CPU": f"{_processor()} ({cores()} cores)"}
    if device == "cuda":
        facts["GPU"] = _graphics_card()
    facts |= {"Python": platform.python_version(), "tempra": tempra.__version__}
    for package in _PACKAGES[device]:
        with suppress(metadata.PackageNotFoundError):
            facts[package] = metadata.version(package)
    return facts


def _processor() -> str:
    from llvmlite.binding import get_host_cpu_name

    # Virtual machines often hide the model's name, but not its microarchitecture.
    name = re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return f"{name[1] if name else platform.machine()}, {get_host_cpu_name()}"


def _graphics_card() -> str:
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        cards = subprocess.run(query, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return "unknown"
    name, _, driver = cards.partition("\n")[0].rpartition(", ")
    return f"{name} (driver {driver})"
