"""Loading engines."""

from __future__ import annotations

from typing import Any

import tempra
from tempra.compat.devices import current_device
from tempra.compat.tensorrt.config import NO_DLA
from tempra.compat.tensorrt.creators import get_plugin_registry
from tempra.compat.tensorrt.engine import ICudaEngine
from tempra.compat.tensorrt.reporting import Reporter, failing_with
from tempra.errors import EngineFileError, InputError

_TENSORRT_MAGICS = (b"ftrt", b"ptrt")
_CHUNK_BYTES = 1 << 26


class IStreamReader:
    def read(self, size: int) -> bytes:
        raise NotImplementedError("a stream reader must define `read`")


class IStreamReaderV2:
    def read(self, num_bytes: int, stream: int) -> bytes:
        raise NotImplementedError("a stream reader must define `read`")


class WithoutAllocator(Reporter):
    """What the builder and the runtime share."""

    num_DLA_cores = 0  # noqa: N815

    @property
    def gpu_allocator(self) -> None:
        return None

    @gpu_allocator.setter
    def gpu_allocator(self, _: object) -> None:
        self._ignore("gpu_allocator", "give a context its memory with set_device_memory")


class Runtime(WithoutAllocator):
    DLA_core = -1
    engine_host_code_allowed = True  # every engine holds native code
    max_threads = 1
    get_plugin_registry = staticmethod(get_plugin_registry)

    @failing_with(None)
    def deserialize_cuda_engine(self, serialized_engine: Any) -> ICudaEngine:
        if self.DLA_core != -1:
            raise InputError(f"DLA_core = {self.DLA_core} is refused: {NO_DLA}")
        if not self.engine_host_code_allowed:
            self._ignore("engine_host_code_allowed = False", "every engine may hold host code")
        if (data := _contents(serialized_engine)).startswith(_TENSORRT_MAGICS):
            raise EngineFileError(
                "this engine was built by NVIDIA TensorRT, and only TensorRT can read it",
                hint="build it again from the ONNX model, under `tempra compat` or with "
                "`tempra build`",
            )
        with self._relaying():
            return ICudaEngine(self, tempra.load(data, device=current_device()))


def _contents(source: Any) -> bytes:
    if not isinstance(source, (IStreamReader, IStreamReaderV2)):
        return source if isinstance(source, bytes) else bytes(memoryview(source))
    reader: Any = source
    arguments = (_CHUNK_BYTES,) if isinstance(source, IStreamReader) else (_CHUNK_BYTES, 0)
    return b"".join(iter(lambda: bytes(reader.read(*arguments) or b""), b""))
