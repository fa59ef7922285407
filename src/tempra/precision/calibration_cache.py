"""Calibration caches, in TensorRT's text format.

    TRT-<version>-<algorithm>
    <tensor>: <the bits of its float32 scale, in hexadecimal>

A scale is a 127th of the tensor's peak. What else Tempra knows goes in lines of the same form,
under names that no tensor has, so that TensorRT can still read the file.
"""

from __future__ import annotations

import codecs
import os
import re
import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from tempra.errors import EngineFileError, located
from tempra.program.files import write_atomically
from tempra.program.ranges import Range

_ALGORITHMS = {"entropy": "Entropy", "minmax": "MinMax", "percentile": "Legacy"}
_LINE = re.compile(r"(.*):\s*(?:0x)?([0-9a-f]{1,8})", re.IGNORECASE)
_DETAIL = re.compile(r"(.*) \((lowest|highest|channel \d{1,9})\)")
_AGAIN = "delete the file, and build with `calibration` to write it again"


def as_text(ranges: Mapping[str, Range], method: str) -> str:
    def entries() -> Iterator[tuple[str, float]]:
        for name, (peak, low, high, outliers) in ranges.items():
            yield name, peak / 127
            if peak:  # as fractions of it, so that they follow a scale that someone edits
                yield from ((f"{name} (lowest)", -low / peak), (f"{name} (highest)", high / peak))
            yield from ((f"{name} (channel {channel})", divisor) for channel, divisor in outliers)

    header = f"TRT-101600-{_ALGORITHMS[method]}Calibration{'2' * (method == 'entropy')}\n"
    return header + "".join(
        f"{_on_one_line(name)}: {struct.pack('>f', abs(x)).hex()}\n" for name, x in entries()
    )


def from_text(text: str) -> dict[str, Range]:
    lines = [(n, line) for n, line in enumerate(re.split(r"\r\n?|\n", text), 1) if line.strip()]
    if lines and not lines[0][1].strip().upper().startswith("TRT-"):
        raise EngineFileError(
            "this is not a calibration cache, whose first line starts with 'TRT-'",
            hint="give the path of one, or of a new file",
        )
    numbers: dict[str, float] = {}
    for number, line in lines[1:]:
        if not (entry := _LINE.fullmatch(line.rstrip())):
            raise EngineFileError(f"line {number} is not 'name: hex digits'", hint=_AGAIN)
        name, (value,) = entry[1], struct.unpack(">f", bytes.fromhex(entry[2].zfill(8)))
        if value and len(entry[2]) < 8 and number == lines[-1][0]:
            raise EngineFileError(f"the file is cut short, in line {number}", hint=_AGAIN)
        numbers[name] = value
    scales: dict[str, float] = {}
    details: dict[str, dict[str, float]] = defaultdict(dict)
    for name, value in numbers.items():
        if (detail := _DETAIL.fullmatch(name)) and detail[1] in numbers:
            details[detail[1]][detail[2]] = value
        else:
            scales[name] = value

    def range_of(name: str) -> Range:
        peak, known = 127 * scales[name], details[name]
        low, high = -peak * known.pop("lowest", 1), peak * known.pop("highest", 1)
        outliers = sorted((int(key.split()[1]), x) for key, x in known.items())
        return Range(peak, low, high, tuple(outliers))

    return {name: range_of(name) for name in scales}


def ranges_of(tensors: Iterable[str], cached: Mapping[str, Range]) -> dict[str, Range]:
    return {name: cached[key] for name in tensors if (key := _on_one_line(name)) in cached}


def read(path: str | os.PathLike[str]) -> dict[str, Range] | None:
    """None if the file does not exist or is empty."""
    with located(str(path)):
        try:
            data = Path(path).read_bytes()
        except FileNotFoundError:
            return None
        except OSError as error:
            raise EngineFileError(f"cannot read the calibration cache: {error.strerror}") from error
        is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if is_wide else "utf-8-sig", "replace").rstrip("\0")
        return from_text(text) if text.strip() else None


def write(path: str | os.PathLike[str], text: str) -> None:
    write_atomically(path, [text.encode()])


def _on_one_line(name: str) -> str:
    return name.replace("\n", r"\n").replace("\r", r"\r")
