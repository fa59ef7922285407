"""What an engine file holds: a durable half that any release can rebuild from, and programs."""

from __future__ import annotations

import operator
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from tempra._version import __version__
from tempra.errors import EngineFileError
from tempra.program import container
from tempra.program.container import Bytes
from tempra.program.encoding import decode, encode
from tempra.program.records import ABI, Profile, Program, Target
from tempra.program.settings import BuildSettings
from tempra.symbolic.dtypes import Array, named


@dataclass(frozen=True)
class Durable:
    model: bytes  # ONNX, without the contents of its initializers
    weights: Mapping[str, Array]  # under their ONNX names, at the precision that they are used in
    settings: BuildSettings
    missing: frozenset[str] = frozenset()  # stripped weights, which have only a type and a shape


@dataclass(frozen=True)
class StoredProgram:
    """A compiled program, which only a release with the same ABI looks into."""

    abi: int
    target: Target
    blobs: tuple[Bytes, ...]

    @staticmethod
    def of(program: Program) -> StoredProgram:
        return StoredProgram(ABI, program.target, tuple(map(zlib.compress, encode(program))))

    def decoded(self) -> Program:
        return decode([zlib.decompress(blob) for blob in self.blobs])


@dataclass(frozen=True)
class EngineFile:
    durable: Durable
    programs: tuple[StoredProgram, ...]
    release: str = __version__  # that wrote it

    def pieces(self) -> Iterator[Bytes]:
        sections: list[Bytes] = []

        def section(data: Bytes) -> int:
            sections.append(data)
            return len(sections) - 1

        def weight(name: str, array: Array) -> dict[str, Any]:
            is_missing = name in self.durable.missing
            data = None if is_missing else section(array.reshape(-1).view(np.uint8).data)
            return {"type": array.dtype.name, "shape": array.shape, "data": data}

        def program(stored: StoredProgram) -> dict[str, Any]:
            return {
                "abi": stored.abi,
                **asdict(stored.target),
                "data": [*map(section, stored.blobs)],
            }

        header = {
            "settings": self.durable.settings.as_json(),
            "programs": [program(stored) for stored in self.programs],
            "model": section(self.durable.model),
            "weights": {name: weight(name, x) for name, x in self.durable.weights.items()},
        }
        return container.pack(header, sections)

    @staticmethod
    def read(data: memoryview) -> EngineFile:
        try:
            return EngineFile._from_header(*container.unpack(data))
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise EngineFileError(
                f"the engine's header is not one that Tempra wrote ({error!r})",
                hint="rebuild it from the model",
            ) from error

    @staticmethod
    def _from_header(header: dict[str, Any], sections: list[memoryview]) -> EngineFile:
        def weight(entry: dict[str, Any]) -> Array:
            dtype, shape = named(entry["type"]), entry["shape"]
            if entry["data"] is None:
                return np.broadcast_to(np.zeros((), dtype), shape)
            return np.frombuffer(sections[entry["data"]], dtype).reshape(shape)

        weights = {name: weight(entry) for name, entry in header["weights"].items()}
        missing = frozenset(name for name, x in header["weights"].items() if x["data"] is None)
        programs = tuple(
            StoredProgram(
                entry["abi"],
                Target(
                    entry["device"],
                    entry["name"],
                    tuple(entry["features"]),
                    entry.get("system", "linux"),
                ),
                tuple(sections[number] for number in entry["data"]),
            )
            for entry in header["programs"]
        )
        settings = BuildSettings.from_json(header["settings"])
        if not programs or not _are_profiles(settings.profiles):
            raise ValueError("its programs or its profiles are missing or malformed")
        durable = Durable(bytes(sections[header["model"]]), weights, settings, missing)
        return EngineFile(durable, programs, header["release"])


def _are_profiles(profiles: Sequence[Profile]) -> bool:
    spans = (span for profile in profiles for span in profile.values())
    return len({frozenset(profile) for profile in profiles}) == 1 and all(
        operator.index(low)
        <= operator.index(usual)
        <= operator.index(usual if high is None else high)
        for low, usual, high in spans
    )
