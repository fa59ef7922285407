"""Loading engines."""

from __future__ import annotations

from typing import Any

import tempra
from tempra.compat.devices import current_device
from tempra.compat.tensorrt.execution.engine import ICudaEngine
from tempra.compat.tensorrt.foundation.enums import TempfileControlFlag
from tempra.compat.tensorrt.foundation.reporting import IgnoredSetting, Reporter, failing_with
from tempra.compat.tensorrt.foundation.streams import read_all
from tempra.compat.tensorrt.foundation.unsupported import NO_DLA
from tempra.compat.tensorrt.plugin.registry import get_plugin_registry
from tempra.host import usable_cores

_CACHE_FOLDER = "Tempra keeps its files in TEMPRA_CACHE_DIR"


def max_threads_setting() -> IgnoredSetting:
    return IgnoredSetting(usable_cores(), "Tempra uses all the cores that the process may")


class EngineMaker(Reporter):
    """What the builder and the runtime share."""

    num_DLA_cores = 0  # noqa: N815
    gpu_allocator: Any = None  # The contexts of its engines take their memory from it.
    max_threads = max_threads_setting()
    get_plugin_registry = staticmethod(get_plugin_registry)


class Runtime(EngineMaker):
    DLA_core = IgnoredSetting(-1, NO_DLA)
    engine_host_code_allowed = IgnoredSetting(True, "every engine holds native code")
    temporary_directory = IgnoredSetting(None, _CACHE_FOLDER)
    tempfile_control_flags = IgnoredSetting(sum(1 << x for x in TempfileControlFlag), _CACHE_FOLDER)

    @failing_with(None)
    def deserialize_cuda_engine(self, serialized_engine: Any) -> ICudaEngine:
        data = read_all(serialized_engine)
        with self._relaying():
            engine = tempra.load(data, device=current_device())
        return ICudaEngine(self, engine, self.gpu_allocator)

    def load_runtime(self, path: str) -> Runtime:
        self._ignore(f"the lean runtime {path!r}", "Tempra opens the engines of earlier releases")
        return Runtime(self)
