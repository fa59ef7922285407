"""What an engine remembers of its network, in the metadata of its ONNX model."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field, fields

import onnx

from tempra.compat.tensorrt.foundation.enums import ProfilingVerbosity, TacticSource

KEY = "tempra.tensorrt"
DEFAULT_TACTIC_SOURCES = (
    1 << TacticSource.EDGE_MASK_CONVOLUTIONS | 1 << TacticSource.JIT_CONVOLUTIONS
)


@dataclass(frozen=True)
class EngineMetadata:
    """The defaults are for an engine that `tempra.build` made."""

    verbosity: int = ProfilingVerbosity.DETAILED
    debug: list[str] = field(default_factory=list)
    # The model's outputs that only a debug listener gets.
    hidden: list[str] = field(default_factory=list)
    # For each shape input and each profile, the least, the usual and the greatest values.
    shape_inputs: dict[str, list[list[list[int]]]] = field(default_factory=dict)
    # For refitting by role: a layer's name, a role and the weight's name.
    roles: list[tuple[str, str, str]] = field(default_factory=list)
    # The inputs and outputs whose format is not LINEAR.
    formats: dict[str, int] = field(default_factory=dict)
    # For each output that updates a cache, the input that it should share an address with.
    aliases: dict[str, str] = field(default_factory=dict)
    debugs_unfused: bool = False
    tactic_sources: int = DEFAULT_TACTIC_SOURCES
    hardware_compatibility: int = 0

    def as_metadata(self) -> dict[str, str]:
        return {KEY: json.dumps(asdict(self))}

    @staticmethod
    def of(model: onnx.ModelProto) -> EngineMetadata:
        stored = json.loads(next((x.value for x in model.metadata_props if x.key == KEY), "{}"))
        return EngineMetadata(
            **{x.name: stored[x.name] for x in fields(EngineMetadata) if x.name in stored}
        )
