"""Calibration caches, in TensorRT's text format.

    TRT-<version>-<algorithm>
    <tensor>: <the bits of its float32 scale, in hexadecimal>

A scale is a 127th of the tensor's peak. What else Tempra knows goes in lines of the same form,
under names that no tensor has, so that TensorRT can still read the file.
"""

from __future__ import annotations

import os
import re
import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

from tempra.errors import EngineFileError, located
from tempra.program.files import write_atomically
from tempra.program.ranges import Range

_ALGORITHMS = {"entropy": "Entropy", "minmax": "MinMax", "percentile": "Legacy"}
_LINE = re.compile(r"(.*):\s*(?:0x)?([0-9a-f]{1,8})", re.IGNORECASE)
_DETAIL = re.compile(r"(.*) \((lowest|highest|channel \d{1,9})\)")
_WEIGHT = " (weight)"
_AGAIN = "delete the file, and build with `calibration` to write it again"


class CalibrationCache(NamedTuple):
    ranges: dict[str, Range]
    weights: dict[str, int]  # the digests of those that it was made for; none if TensorRT wrote it

    def ranges_of(self, tensors: Iterable[str]) -> dict[str, Range]:
        keys = {name: _on_one_line(name) for name in tensors}
        return {name: self.ranges[key] for name, key in keys.items() if key in self.ranges}

    def stale_weights(self, digests: Mapping[str, int]) -> list[str]:
        """The weights, of those with these digests, that the cache was not made for."""
        changed = (name for name, x in digests.items() if self.weights.get(_on_one_line(name)) != x)
        return list(changed) if self.weights else []


def as_text(
    ranges: Mapping[str, Range], method: str, digests: Mapping[str, int] = MappingProxyType({})
) -> str:
    def entries() -> Iterator[tuple[str, float]]:
        for name, (peak, low, high, outliers) in ranges.items():
            yield name, peak / 127
            if peak:  # They are fractions of the peak, so that they follow an edited scale.
                yield from ((f"{name} (lowest)", -low / peak), (f"{name} (highest)", high / peak))
            yield from ((f"{name} (channel {channel})", divisor) for channel, divisor in outliers)

    header = f"TRT-101600-{_ALGORITHMS[method]}Calibration{'2' * (method == 'entropy')}\n"
    words = {name: struct.pack(">f", abs(x)).hex() for name, x in entries()}
    words |= {name + _WEIGHT: f"{digest:08x}" for name, digest in digests.items()}
    return header + "".join(f"{_on_one_line(name)}: {word}\n" for name, word in words.items())


def from_text(text: str) -> CalibrationCache:
    lines = [(n, line) for n, line in enumerate(re.split(r"\r\n?|\n", text), 1) if line.strip()]
    if lines and not lines[0][1].strip().upper().startswith("TRT-"):
        raise EngineFileError(
            "this is not a calibration cache, whose first line starts with 'TRT-'",
            hint="give the path of one, saved as UTF-8, or of a new file",
        )
    numbers: dict[str, float] = {}
    weights: dict[str, int] = {}
    for number, line in lines[1:]:
        if not (entry := _LINE.fullmatch(line.rstrip())):
            raise EngineFileError(f"line {number} is not 'name: hex digits'", hint=_AGAIN)
        name, (value,) = entry[1], struct.unpack(">f", bytes.fromhex(entry[2].zfill(8)))
        if value and len(entry[2]) < 8 and number == lines[-1][0]:
            raise EngineFileError(f"the file is cut short, in line {number}", hint=_AGAIN)
        if name.endswith(_WEIGHT):
            weights[name.removesuffix(_WEIGHT)] = int(entry[2], 16)
        else:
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

    return CalibrationCache({name: range_of(name) for name in scales}, weights)


def read(path: str | os.PathLike[str]) -> CalibrationCache | None:
    """None if the file does not exist or is empty."""
    with located(str(path)):
        try:
            text = Path(path).read_text("utf-8-sig", "replace").rstrip("\0")
        except FileNotFoundError:
            return None
        except OSError as error:
            raise EngineFileError(f"cannot read the calibration cache: {error.strerror}") from error
        return from_text(text) if text.strip() else None


def write(path: str | os.PathLike[str], text: str) -> None:
    write_atomically(path, [text.encode()])


def _on_one_line(name: str) -> str:
    return name.replace("\n", r"\n").replace("\r", r"\r")
