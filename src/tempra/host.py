"""This machine's processor, and how many cores and bytes the process may use, in a container too.

psutil knows the machine as a whole, and does not read control groups. loky and Dask read the limits
of one group, but not those of the groups above it, nor the memory in use, so that is done here.
"""

from __future__ import annotations

import ctypes
import functools
import math
import os
import platform
from collections.abc import Iterator
from pathlib import Path

ROOT = Path("/")  # under which /proc and /sys are looked for
_AT_HWCAP = 16
_ARM_FEATURES = {"neon": 1 << 1, "dotprod": 1 << 20}  # their bits in AT_HWCAP


@functools.cache
def processor_features() -> frozenset[str]:
    """By LLVM's names. On ARM, LLVM would read /proc/cpuinfo, which emulators get wrong."""
    if platform.machine() == "aarch64":
        present = ctypes.CDLL(None).getauxval(_AT_HWCAP)
        return frozenset(name for name, bit in _ARM_FEATURES.items() if present & bit)
    import llvmlite.binding as llvm

    return frozenset(name for name, has in llvm.get_host_cpu_features().items() if has)


def usable_cores() -> int:
    """The cores in the process's affinity mask, or fewer if its control group has a quota."""
    cores = len(os.sched_getaffinity(0))
    for group in _control_groups("cpu"):
        limit = _words(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(limit) == 2 and limit[0].isdigit():  # No limit reads as "max" or -1.
            cores = min(cores, math.ceil(int(limit[0]) / int(limit[1])))
    return cores


def total_bytes() -> int:
    """The machine's memory, or the container's limit if that is less."""
    import psutil

    return min([psutil.virtual_memory().total, *(limit for limit, _ in _memory_limits())])


def free_bytes() -> int:
    """The memory that the process could still take. The file cache counts as free."""
    import psutil

    left = (max(limit - used, 0) for limit, used in _memory_limits())
    return min([psutil.virtual_memory().available, *left])


def _memory_limits() -> Iterator[tuple[int, int]]:
    """Each limit that applies, and how much of it is taken by pages that cannot be dropped."""
    for group in _control_groups("memory"):
        limit = _words(group, "memory.max", "memory.limit_in_bytes")
        usage = _words(group, "memory.current", "memory.usage_in_bytes")
        if limit and usage and limit[0].isdigit():
            words = _words(group, "memory.stat")
            counts = dict(zip(words[::2], words[1::2], strict=False))
            # In version 1, only the counts named "total_" include the groups below this one.
            lists = ("active_file", "inactive_file")
            cached = sum(int(counts.get(f"total_{x}", counts.get(x, 0))) for x in lists)
            yield int(limit[0]), int(usage[0]) - cached


def _control_groups(controller: str) -> Iterator[Path]:
    """The folders of the process's control group and of all those above it, in either version."""
    for entry in _words(ROOT, "proc/self/cgroup"):
        _, controllers, group = [*entry.split(":", 2), "", ""][:3]
        if not controllers or controller in controllers.split(","):
            mount = ROOT / "sys/fs/cgroup" / (controller if controllers else "")
            path = Path(group.lstrip("/"))
            yield from (mount / folder for folder in (path, *path.parents))


def _words(folder: Path, *names: str) -> list[str]:
    """The words in those of the files that can be read."""
    words = []
    for name in names:
        try:
            words += (folder / name).read_text().split()
        except OSError:
            continue
    return words
