"""What the process may use of its machine, as control groups of either version describe it."""

import os
import subprocess
import sys

import pytest

from tempra import host


@pytest.fixture
def container(tmp_path, monkeypatch):
    def describe(groups, files):
        files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
        for name, text in (files | {"proc/self/cgroup": groups}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(str(text))

    monkeypatch.setattr(host, "ROOT", tmp_path)
    return describe


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/pod/app", {"pod/app/cpu.max": "max 100000", "pod/cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("3:cpu,cpuacct:/a", {"cpu/cpu.cfs_quota_us": 500, "cpu/cpu.cfs_period_us": 1000}, 1),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 1000}, 16),
    ],
)
def test_the_usable_cores_follow_the_quota(groups, files, cores, container, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(16)))
    container(groups, files)
    assert host.usable_cores() == cores


VERSION_2 = {
    "pod/app/memory.max": "max",
    "pod/memory.max": 1000,
    "pod/memory.current": 990,
    "pod/memory.stat": "anon 200\nfile 790\nshmem 90\nactive_file 300\ninactive_file 400\n",
}
VERSION_1 = {
    "memory/memory.limit_in_bytes": 1000,
    "memory/memory.usage_in_bytes": 990,
    "memory/memory.stat": "active_file 1\ntotal_active_file 300\ntotal_inactive_file 400\n",
}


@pytest.mark.parametrize(
    ("groups", "files"), [("0::/pod/app", VERSION_2), ("4:memory:/docker/a", VERSION_1)]
)
def test_a_containers_file_cache_counts_as_free_memory(groups, files, container):
    container(groups, files)
    assert (host.total_bytes(), host.free_bytes()) == (1000, 710)


def test_importing_on_another_system_says_that_it_is_not_supported():
    script = "import sys; sys.platform = 'darwin'; import tempra"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, env=environment)
    assert b"ImportError: Tempra runs only on Linux, and this system is 'darwin'" in done.stderr
