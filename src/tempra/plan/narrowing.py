"""Give new weights the form in which an engine stores its own."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from tempra.errors import InputError
from tempra.graph.dtypes import Array
from tempra.plan.engine_file import Durable


def narrowed(durable: Durable, new: Mapping[str, Array]) -> dict[str, Array]:
    """The entries of the durable weights that new ones replace."""
    with np.errstate(over="ignore"):
        stored = {
            name: x.astype(durable.weights[name].dtype, copy=False) for name, x in new.items()
        }
    for name, x in stored.items():
        if x is not new[name] and np.isinf(x).sum() > np.isinf(new[name]).sum():
            raise InputError(
                f"weight {name!r} is too large for {x.dtype}, in which the engine stores it",
                hint="build a new engine from the new weights",
            )
    return stored
