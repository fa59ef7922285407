"""The former way to run a test's own `HostRunner`, until the tests use `DeviceContext`."""

from typing import Any

from tempra.runtime.context import DeviceContext
from tempra.runtime.devices import CPU


def CpuContext(runner: Any, profiles: Any) -> DeviceContext:  # noqa: N802
    runner.bind = lambda x, *rest: runner._bound(x.table.stage, x.sizes, x.offsets, *rest)
    return DeviceContext(CPU, runner, profiles)
