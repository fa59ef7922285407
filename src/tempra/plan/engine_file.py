"""What an engine file holds: a durable half that any release can rebuild from, and programs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from tempra.graph.dtypes import Array
from tempra.plan import container
from tempra.plan.container import Bytes
from tempra.plan.encoding import decode, encode
from tempra.plan.program import ABI, Program, Target
from tempra.plan.settings import Settings


@dataclass(frozen=True)
class Durable:
    model: bytes  # ONNX, without the contents of its initializers
    weights: Mapping[str, Array]  # under their ONNX names, at the precision that they are used in
    settings: Settings


@dataclass(frozen=True)
class StoredProgram:
    """A compiled program, which only a release with the same ABI looks into."""

    abi: int
    target: Target
    blobs: tuple[Bytes, ...]

    @staticmethod
    def of(program: Program) -> StoredProgram:
        return StoredProgram(ABI, program.target, tuple(encode(program)))

    def decoded(self) -> Program:
        return decode([bytes(blob) for blob in self.blobs])


@dataclass(frozen=True)
class EngineFile:
    durable: Durable
    programs: tuple[StoredProgram, ...]

    def pieces(self) -> Iterator[Bytes]:
        sections: list[Bytes] = []

        def section(data: Bytes) -> int:
            sections.append(data)
            return len(sections) - 1

        def weight(array: Array) -> dict[str, Any]:
            data = section(array.reshape(-1).view(np.uint8).data)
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
            "weights": {name: weight(array) for name, array in self.durable.weights.items()},
        }
        return container.pack(header, sections)

    @staticmethod
    def read(data: memoryview) -> EngineFile:
        header, sections = container.unpack(data)
        weights = {
            name: np.frombuffer(sections[entry["data"]], entry["type"]).reshape(entry["shape"])
            for name, entry in header["weights"].items()
        }
        programs = tuple(
            StoredProgram(
                entry["abi"],
                Target(entry["device"], entry["name"], tuple(entry["features"])),
                tuple(sections[number] for number in entry["data"]),
            )
            for entry in header["programs"]
        )
        settings = Settings.from_json(header["settings"])
        return EngineFile(Durable(bytes(sections[header["model"]]), weights, settings), programs)
