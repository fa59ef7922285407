"""The back end behind `torch.compile(model, backend="tempra")`, for inference.

Each graph that Dynamo captures goes through PyTorch's ONNX exporter, and then `tempra.build`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tempra.errors import InputError, choose_from
from tempra.tools.extras import require

__all__ = ["backend"]

OPTIONS = ("precision", "precision_overrides", "optimization_level", "threads", "timing_cache")
# The optimization level of each mode. Every engine is a CUDA graph, as "reduce-overhead" asks.
MODES = {"default": 3, "reduce-overhead": 3, "max-autotune": 5, "max-autotune-no-cudagraphs": 5}


def backend(
    graph: Any,
    example_inputs: Sequence[Any],
    *,
    mode: str = "default",
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Sequence[Any]]:
    """`options` are keywords of `tempra.build`. The graph is built at its first call."""
    require("torch", "onnxscript")
    from tempra.compat.torch.captured import CapturedGraph
    from tempra.compat.torch.compiled import CompiledGraph

    if mode not in MODES:
        raise InputError(f"there is no mode {mode!r}", hint=choose_from(mode, MODES))
    for name in options or ():
        if name not in OPTIONS:
            raise InputError(f"Tempra has no option {name!r}", hint=choose_from(name, OPTIONS))
    settings = {"optimization_level": MODES[mode], **(options or {})}
    return CompiledGraph(CapturedGraph(graph, example_inputs), settings).run
