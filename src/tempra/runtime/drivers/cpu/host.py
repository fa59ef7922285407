"""What this machine's processor can do, and how much of it this process may use."""

from __future__ import annotations

import functools
import itertools
import math
import os
import platform
from collections.abc import Iterator
from pathlib import Path

import llvmlite.binding as llvm

from tempra.program.records import Target


def runs_here(target: Target) -> bool:
    if platform.machine() in ("aarch64", "arm64"):
        present = {"neon": True}
    else:
        present = llvm.get_host_cpu_features()
    return target.device == "cpu" and all(present.get(feature) for feature in target.features)


def usable_cores(root: Path = Path("/")) -> int:
    """The cores in the process's affinity mask, or fewer if its control group has a quota."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = _limits(root, "cpu", ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])
    return min([allowed or 1, *(math.ceil(quota / period) for quota, period in limits)])


@functools.cache
def core_clusters(most: int) -> list[frozenset[int]]:
    """The process's cores, in even groups of neighbours. Threads of one core stay together."""
    cores: dict[tuple[int, ...], list[int]] = {}
    for cpu in sorted(os.sched_getaffinity(os.getpid())):
        folder = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology")
        place = _words(folder / "physical_package_id") + _words(folder / "core_id")
        cores.setdefault(tuple(map(int, place)) or (cpu,), []).append(cpu)
    ordered, count = [cores[place] for place in sorted(cores)], min(most, len(cores))
    bounds = itertools.pairwise(len(cores) * number // count for number in range(count + 1))
    return [frozenset(itertools.chain(*ordered[low:high])) for low, high in bounds]


def processor_name() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())


def total_bytes() -> int:
    return min([_meminfo("MemTotal"), *(most for most, _ in _memory_limits())])


def free_bytes() -> int:
    return min([_meminfo("MemAvailable"), *(most - used for most, used in _memory_limits())])


def _meminfo(name: str) -> int:
    words = _words(Path("/proc/meminfo"))
    return 1024 * int(words[words.index(f"{name}:") + 1])


def _memory_limits() -> Iterator[tuple[int, int]]:
    old_files = ["memory.limit_in_bytes", "memory.usage_in_bytes"]
    return _limits(Path("/"), "memory", ["memory.max", "memory.current"], old_files)


def _limits(
    root: Path, controller: str, files: list[str], old_files: list[str]
) -> Iterator[tuple[int, int]]:
    """A limit and a second number, for the process's control groups and all those above them."""
    mount = root / "sys/fs/cgroup"
    for entry in _words(root / "proc/self/cgroup"):
        _, controllers, group = [*entry.split(":", 2), "", ""][:3]
        if controllers and controller not in controllers.split(","):
            continue
        top, names = (mount / controller, old_files) if controllers else (mount, files)
        path = Path(group.lstrip("/"))
        for folder in (path, *path.parents):
            limit = [word for name in names for word in _words(top / folder / name)]
            if len(limit) == 2 and limit[0].isdigit():  # no limit reads as "max" or -1
                yield int(limit[0]), int(limit[1])


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


os.register_at_fork(after_in_child=core_clusters.cache_clear)
