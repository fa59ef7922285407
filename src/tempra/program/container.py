"""The layout of Tempra's binary files: a readable header, then aligned, checksummed sections.

    TEMPRA ENGINE\\n
    <format> <length of the header> <checksum of the header>\\n
    <the header, as JSON>
    <sections, each starting at a multiple of 256 bytes>

Checksums are 64-bit XXH3, in hexadecimal. The header lists each section's offset from the first.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from xxhash import xxh3_64_hexdigest as checksum

from tempra._version import __version__
from tempra.errors import EngineFileError
from tempra.file_signatures import refuse_other_formats

MAGIC = b"TEMPRA ENGINE"
FORMAT = 1
ALIGNMENT = 256  # part of the format, so it must not follow the runtime's
_SECOND_LINE = re.compile(rb"\n(\d{1,9}) (\d{1,12}) ([0-9a-f]{16})\n")
_AGAIN = "copy the file again, or rebuild it from the model"

Bytes: TypeAlias = bytes | memoryview


def pack(header: dict[str, Any], sections: Sequence[Bytes]) -> Iterator[Bytes]:
    """The pieces of a file, in order. The header refers to sections by their numbers."""
    table, offset = [], 0
    for section in sections:
        table.append([offset, len(section), checksum(section)])
        offset += len(section) + -len(section) % ALIGNMENT
    entries = {"release": __version__, **header, "sections": table}
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
    text = ("{\n" + ",\n".join(lines) + "\n}\n").encode()
    start = MAGIC + f"\n{FORMAT} {len(text)} {checksum(text)}\n".encode() + text
    for piece in (start, *sections):
        yield piece
        yield bytes(-len(piece) % ALIGNMENT)


def has_magic(data: Bytes) -> bool:
    """This holds even if a copy as text has changed the line ends, which counts as damage."""
    return data[: len(MAGIC)] == MAGIC


def check_magic(data: Bytes) -> None:
    if not data:
        raise EngineFileError("the engine is empty (0 bytes)", hint=_AGAIN)
    if not has_magic(data):
        refuse_other_formats(data, "a Tempra engine", EngineFileError)
        raise EngineFileError(
            "this is not a Tempra engine", hint="for an ONNX model, use tempra.build"
        )


def unpack(data: memoryview) -> tuple[dict[str, Any], list[memoryview]]:
    """The header and the sections, all checked. The sections are views of `data`."""
    check_magic(data)
    line = _SECOND_LINE.match(bytes(data[len(MAGIC) : len(MAGIC) + 64]))
    if not line:
        raise EngineFileError("the engine's header is damaged", hint=_AGAIN)
    start, length = len(MAGIC) + line.end(), int(line[2])
    header = json.loads(bytes(_checked(data, start, length, line[3].decode())))
    if int(line[1]) != FORMAT:
        raise EngineFileError(
            f"the engine has format {int(line[1])}, which Tempra {__version__} cannot read",
            hint=f"use Tempra {header['release']} or later",
        )
    first = start + length + -(start + length) % ALIGNMENT
    return header, [
        _checked(data, first + at, size, digest) for at, size, digest in header["sections"]
    ]


def _checked(data: memoryview, start: int, size: int, digest: str) -> memoryview:
    if start + size > len(data):
        raise EngineFileError(f"the engine is truncated, at {len(data):,} bytes", hint=_AGAIN)
    if checksum(section := data[start : start + size]) != digest:
        raise EngineFileError(
            f"the engine is damaged: bytes from {start:,} fail their checksum", hint=_AGAIN
        )
    return section
