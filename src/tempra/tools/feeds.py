"""Seeded inputs, for running a model without real data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from tempra.api import Binding, Engine
from tempra.api.view import EngineView
from tempra.errors import InputError, ShapeError
from tempra.graph import primitives as p
from tempra.graph.reading import element_name
from tempra.importer.model import import_graph
from tempra.program.records import Profile
from tempra.runtime.tensors.feeds import host_input
from tempra.symbolic.dtypes import Array, is_float
from tempra.tools.models import Model

_FEW = 8  # Up to this many integers are more likely sizes or counts than data.


def completed_feeds(
    model: Model, sizes: Mapping[str, int], given: Mapping[str, Array], seed: int
) -> dict[str, Array]:
    """The feeds that were given, and seeded ones for the other inputs."""
    missing = [binding for name, binding in model.inputs.items() if name not in given]
    has_integers = any(binding.dtype.kind == "i" for binding in missing)
    tables = _table_sizes(model, sizes) if has_integers else {}
    random = np.random.default_rng(seed)
    made = {x.name: _values(x, sizes, tables.get(x.name), random).astype(x.dtype) for x in missing}
    return {name: made[name] if name in made else given[name] for name in model.inputs}


def as_declared(engine: Engine, feeds: Mapping[str, Array]) -> dict[str, Array]:
    """The feeds in the model's types, so that the engine and its reference get the same arrays."""
    ports = EngineView(engine).program.inputs
    return {x.buffer.name: host_input(x, feeds[x.buffer.name]) for x in ports}


def profiles_of(engine: Engine) -> Sequence[Profile]:
    """Unlike `engine.profiles`, these include the dimensions that they fix."""
    return EngineView(engine).settings.profiles


def optimum(profile: Profile) -> dict[str, int]:
    return {name: size for name, (_, size, _) in profile.items()}


def limited_values(profile: Profile, feeds: Mapping[str, Array]) -> dict[str, int]:
    """The elements of those integer inputs whose values the profile limits."""
    return {
        element_name(name, n): int(feed.flat[n])
        for name, feed in feeds.items()
        for n in range(min(feed.size, len(profile)))
        if feed.dtype.kind in "iu" and element_name(name, n) in profile
    }


def first_that_fits(profiles: Sequence[Profile], sizes: Mapping[str, int]) -> int:
    """The number of the first profile that holds the sizes, or else 0, which a run will refuse."""

    def fits(profile: Profile) -> bool:
        spans = ((size, *profile[name]) for name, size in sizes.items() if name in profile)
        return all(low <= size and (high is None or size <= high) for size, low, _, high in spans)

    return next((number for number, profile in enumerate(profiles) if fits(profile)), 0)


def bind_shape(sizes: dict[str, int], binding: Binding, shape: Sequence[int]) -> None:
    """Add what an input's shape says about the free dimensions. A size of -1 says nothing."""
    misfit = f"input {binding.name!r} cannot have the shape {list(shape)}"
    if len(shape) != len(binding.shape):
        raise ShapeError(misfit, hint=f"the model takes {list(binding.shape)}")
    for dim, size in zip(binding.shape, shape, strict=True):
        if size == -1:
            continue
        if size < 0 or (isinstance(dim, int) and size != dim):
            raise ShapeError(misfit, hint=f"the model takes {list(binding.shape)}")
        if isinstance(dim, str) and sizes.setdefault(dim, size) != size:
            raise ShapeError(misfit, hint=f"{dim} is also given as {sizes[dim]}")


def _table_sizes(model: Model, sizes: Mapping[str, int]) -> dict[str, int]:
    """For each input that indexes tables, the length of the shortest."""
    free = {name: sizes[name] for name in model.dimensions}
    lengths: dict[str, int] = {}
    for value in import_graph(model.onnx, model.weights, free):
        if isinstance(value.op, p.Gather):
            table, *indices = value.inputs
            for index, length in zip(indices, table.shape[value.op.axis :], strict=False):
                while isinstance(index.op, (*p.VIEWS, p.Cast)):
                    index = index.inputs[0]
                if isinstance(index.op, p.Input) and isinstance(length, int) and length:
                    lengths[index.op.name] = min(length, lengths.get(index.op.name, length))
    return lengths


def _values(
    binding: Binding, sizes: Mapping[str, int], table: int | None, random: np.random.Generator
) -> Array:
    shape = tuple(sizes[size] if isinstance(size, str) else size for size in binding.shape)
    name, count = binding.name, int(np.prod(shape, dtype=object))
    if count > 2**34:
        raise InputError(f"input {name!r} would have {count:,} elements", hint="ask for fewer")
    if element_name(name, 0) in sizes:  # A profile gives its values.
        return np.reshape([sizes[element_name(name, n)] for n in range(count)], shape)
    if "mask" in name.lower():
        return np.ones(shape)
    if is_float(binding.dtype):
        return random.random(shape)  # None is negative, so roots and logarithms stay real.
    if table is not None:
        return random.integers(0, min(table, np.iinfo(binding.dtype).max), shape)
    if "type" in name.lower() or "segment" in name.lower():  # Its table may have a single row.
        return np.zeros(shape)
    if binding.dtype in (np.int8, np.uint8):
        return random.integers(0, 256, shape)
    return np.ones(shape) if count <= _FEW else random.integers(0, 2, shape)
