"""Seeded inputs, for running an engine without real data."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from tempra.errors import InputError

if TYPE_CHECKING:
    from tempra.api import Binding, Engine


def seeded_feeds(engine: Engine, *, profile: int = 0, seed: int = 0) -> dict[str, np.ndarray]:
    """Valid inputs with each free dimension at the profile's optimum, the same on every call."""
    sizes = {name: optimum for name, (_, optimum, _) in engine.profiles[profile].items()}
    random = np.random.default_rng(seed)
    return {
        binding.name: _values(binding, _shape(binding, sizes), random).astype(binding.dtype)
        for binding in engine.inputs
    }


def _shape(binding: Binding, sizes: Mapping[str, int]) -> tuple[int, ...]:
    for dimension in binding.shape:
        if isinstance(dimension, str) and dimension not in sizes:
            raise InputError(
                f"cannot make up input {binding.name!r}: the profile has no size for {dimension!r}",
                hint="give the inputs yourself",
            )
    return tuple(sizes[size] if isinstance(size, str) else size for size in binding.shape)


def _values(binding: Binding, shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
    name = binding.name.lower()
    if "mask" in name:
        return np.ones(shape)
    if binding.dtype.kind not in "biu":
        # Not negative, so roots and logarithms of an input stay real.
        return random.random(shape)
    if "type" in name or "segment" in name:
        # A table of token types may have a single row, as RoBERTa's does.
        return np.zeros(shape)
    return random.integers(0, 2, shape)
