"""The parts of TensorRT's interface that Tempra refuses, each with its reason.

A refusal is an `AttributeError`, since that is how clients test for a feature.
"""

from __future__ import annotations

from typing import Any

NO_DLA = "Tempra runs on CPUs and GPUs, and has no DLA"
ONE_DEVICE = "an engine runs on one device"
NO_EXPERTS = "write the experts in ONNX, and parse them"
NO_TACTIC_EDITING = "a timing cache is keyed by Tempra's own kernels, and its bytes are JSON"
_PLUGIN_INTERNALS = "it is internal to TensorRT's `tensorrt.plugin`, so use that module instead"

REFUSED_NAMES = {
    name: reason
    for reason, names in {
        NO_EXPERTS: "IMoELayer MoEActType",
        ONE_DEVICE: "IDistCollectiveLayer CollectiveOperation",
        NO_TACTIC_EDITING: "TimingCacheKey TimingCacheValue",
        _PLUGIN_INTERNALS: """IPluginV3QuickCore IPluginV3QuickBuild IPluginV3QuickAOTBuild
            IPluginV3QuickRuntime IPluginCreatorV3Quick QuickPluginCreationRequest ISymExpr
            ISymExprs PluginArgType PluginArgDataType""",
    }.items()
    for name in names.split()
}


def refusal(name: str, reason: str) -> AttributeError:
    return AttributeError(f"{name} is not supported: {reason}")


class Unsupported:
    """A method or a setting that raises its reason when it is read or set."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = f"{owner.__name__}.{name}"

    def __get__(self, instance: object, owner: type) -> Any:
        if instance is None:
            return self
        raise refusal(self._name, self._reason)

    def __set__(self, instance: object, value: object) -> None:
        raise refusal(self._name, self._reason)
