"""What this machine's processor can do, and how much of it this process may use."""

from __future__ import annotations

import math
import os
import platform
from collections.abc import Iterator
from pathlib import Path

import llvmlite.binding as llvm

from tempra.plan.program import Target


def runs_here(target: Target) -> bool:
    if platform.machine() in ("aarch64", "arm64"):
        present = {"neon": True}
    else:
        present = llvm.get_host_cpu_features()
    return target.device == "cpu" and all(present.get(feature) for feature in target.features)


def usable_cores(root: Path = Path("/")) -> int:
    """The cores in the process's affinity mask, or fewer if its control group has a quota."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([allowed or 1, *(math.ceil(quota) for quota in _quotas(root))])


def _quotas(root: Path) -> Iterator[float]:
    """In cores, for the process's control groups and all those above them."""
    mount = root / "sys/fs/cgroup"
    for entry in _words(root / "proc/self/cgroup"):
        _, controllers, group = [*entry.split(":", 2), "", ""][:3]
        path = Path(group.lstrip("/"))
        for folder in (path, *path.parents):
            if not controllers:
                limit = _words(mount / folder / "cpu.max")
            elif "cpu" in controllers.split(","):
                files = (f"cpu.cfs_{name}_us" for name in ("quota", "period"))
                limit = [word for file in files for word in _words(mount / "cpu" / folder / file)]
            else:
                continue
            if len(limit) == 2 and limit[0].isdigit():  # no limit reads as "max" or -1
                yield int(limit[0]) / int(limit[1])


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
