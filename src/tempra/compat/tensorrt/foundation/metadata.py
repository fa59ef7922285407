"""What an engine remembers of its network, in the metadata of its ONNX model."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field, fields

import onnx

from tempra.compat.tensorrt.foundation.enums import ProfilingVerbosity

KEY = "tempra.tensorrt"


@dataclass(frozen=True)
class EngineMetadata:
    """The defaults are for an engine that `tempra.build` made."""

    verbosity: int = ProfilingVerbosity.DETAILED
    debug: list[str] = field(default_factory=list)
    hidden: list[str] = field(default_factory=list)  # outputs that only a debug listener gets
    shape_inputs: dict[str, list[list[list[int]]]] = field(default_factory=dict)  # by profile
    roles: list[tuple[str, str, str]] = field(default_factory=list)  # a layer, a role, a weight

    def as_metadata(self) -> dict[str, str]:
        return {KEY: json.dumps(asdict(self))}

    @staticmethod
    def of(model: onnx.ModelProto) -> EngineMetadata:
        stored = json.loads(next((x.value for x in model.metadata_props if x.key == KEY), "{}"))
        return EngineMetadata(
            **{x.name: stored[x.name] for x in fields(EngineMetadata) if x.name in stored}
        )
