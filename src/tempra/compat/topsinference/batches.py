"""Running any number of samples on an engine whose batch is fixed."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

import tempra
from tempra.errors import InputError, ShapeError


def run_in_batches(engine: tempra.Engine, feeds: Mapping[str, Any], samples: int) -> dict[str, Any]:
    """The last batch is filled up with copies of the last sample, whose results are dropped."""
    if samples < 1:
        raise InputError(f"sample_nums must be 1 or more, not {samples}")
    for name, feed in feeds.items():
        if (shape := np.shape(feed))[:1] != (samples,):
            raise ShapeError(f"input {name!r} has the shape {shape}, and not {samples} samples")
    fixed = [x.shape[0] for x in engine.inputs if x.shape and isinstance(x.shape[0], int)]
    if not fixed or (batch := fixed[0]) == samples:
        return engine.run(feeds)
    for x in engine.outputs:
        if x.shape[:1] != (batch,):
            raise ShapeError(
                f"output {x.name!r} has the shape {x.shape}, so the {batch} samples of a batch "
                "cannot be told apart in it"
            )
    arrays = {k: x.numpy() if isinstance(x, tempra.Tensor) else x for k, x in feeds.items()}
    parts = [
        engine.run(
            {name: np.take(x, range(n, n + batch), 0, mode="clip") for name, x in arrays.items()}
        )
        for n in range(0, samples, batch)
    ]
    return {name: np.concatenate([part[name] for part in parts])[:samples] for name in parts[0]}
