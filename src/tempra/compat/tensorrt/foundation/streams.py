"""The readers and writers through which a client can pass an engine's bytes."""

from __future__ import annotations

from typing import Any

from tempra.compat.tensorrt.foundation.reporting import left_to_subclass
from tempra.errors import EngineFileError

_CHUNK_BYTES = 1 << 26


class IStreamReader:
    read = left_to_subclass("read")  # It takes a size, and gives bytes.


class IStreamReaderV2:
    read = left_to_subclass("read")  # It takes a size and a CUDA stream, and gives bytes.
    seek = left_to_subclass("seek")


class IStreamWriter:
    write = left_to_subclass("write")  # It takes bytes, and says how many it wrote.


def read_all(source: Any) -> bytes:
    """The contents of a reader or of any buffer."""
    if not isinstance(source, (IStreamReader, IStreamReaderV2)):
        return source if isinstance(source, bytes) else bytes(memoryview(source))
    arguments = (_CHUNK_BYTES,) if isinstance(source, IStreamReader) else (_CHUNK_BYTES, 0)
    return b"".join(iter(lambda: bytes(source.read(*arguments) or b""), b""))


def write_all(writer: IStreamWriter, data: bytes) -> None:
    done = 0
    while done < len(data):
        written = writer.write(data[done : done + _CHUNK_BYTES])
        if not written or written < 0:
            raise EngineFileError(f"the stream writer took only {done:,} of {len(data):,} bytes")
        done += written
