"""What this machine's processor can do, and how its cores are grouped."""

from __future__ import annotations

import functools
import itertools
import os
import platform
import sys
from pathlib import Path

from tempra.host import processor_features
from tempra.program.records import Target


def runs_here(target: Target) -> bool:
    is_alike = target.device == "cpu" and target.system == sys.platform
    return is_alike and processor_features() >= set(target.features)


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


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


os.register_at_fork(after_in_child=core_clusters.cache_clear)
