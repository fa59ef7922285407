"""Loading engines."""

from __future__ import annotations

import os
from typing import Any

import tempra
from tempra.compat.devices import current_device
from tempra.compat.tensorrt.building.config import NO_DLA
from tempra.compat.tensorrt.execution.engine import ICudaEngine
from tempra.compat.tensorrt.foundation.reporting import IgnoredSetting, Reporter, failing_with
from tempra.compat.tensorrt.plugin.registry import get_plugin_registry
from tempra.errors import InputError

_CHUNK_BYTES = 1 << 26


class IStreamReader:
    def read(self, size: int) -> bytes:
        raise NotImplementedError("a stream reader must define `read`")


class IStreamReaderV2:
    def read(self, num_bytes: int, stream: int) -> bytes:
        raise NotImplementedError("a stream reader must define `read`")


class EngineMaker(Reporter):
    """What the builder and the runtime share."""

    num_DLA_cores = 0  # noqa: N815
    gpu_allocator = IgnoredSetting(None, "give a context its memory with set_device_memory")
    max_threads = IgnoredSetting(
        len(os.sched_getaffinity(0)), "Tempra uses the cores that the process may"
    )
    get_plugin_registry = staticmethod(get_plugin_registry)


class Runtime(EngineMaker):
    DLA_core = -1
    engine_host_code_allowed = True  # every engine holds native code

    @failing_with(None)
    def deserialize_cuda_engine(self, serialized_engine: Any) -> ICudaEngine:
        if self.DLA_core != -1:
            raise InputError(f"DLA_core = {self.DLA_core} is refused: {NO_DLA}")
        if not self.engine_host_code_allowed:
            self._ignore("engine_host_code_allowed = False", "every engine may hold host code")
        data = _contents(serialized_engine)
        with self._relaying():
            return ICudaEngine(self, tempra.load(data, device=current_device()))


def _contents(source: Any) -> bytes:
    if not isinstance(source, (IStreamReader, IStreamReaderV2)):
        return source if isinstance(source, bytes) else bytes(memoryview(source))
    reader: Any = source
    arguments = (_CHUNK_BYTES,) if isinstance(source, IStreamReader) else (_CHUNK_BYTES, 0)
    return b"".join(iter(lambda: bytes(reader.read(*arguments) or b""), b""))
