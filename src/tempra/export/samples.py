"""Inputs, and the outputs that Python computes from them, for an export's own test.

`template/check.c` reads the file. It holds 64-bit words: the number of passes and of samples, then
for each sample its inputs and its outputs. A tensor is its tolerance as a double, its rank, its
sizes, the number of its bytes, and those bytes, padded to a whole word.
"""

from __future__ import annotations

import logging
import math
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tempra.api import Engine, load
from tempra.api.view import EngineView
from tempra.errors import Error
from tempra.program.control import Block, Builtin
from tempra.symbolic.dtypes import Array, is_float
from tempra.tools import feeds as seeding
from tempra.tools.compare.comparison import DEFAULT_RTOL, loosest
from tempra.tools.models import Model

log = logging.getLogger("tempra")

# A GPU launches kernel by kernel in the first pass, builds its graphs in the second, and reuses
# them in the third.
_PASSES = 3


@dataclass(frozen=True)
class Sample:
    """An element may be off by its tolerance times the sum of its size and the tensor's RMS."""

    inputs: Mapping[str, Array]
    outputs: Mapping[str, Array]
    tolerances: Mapping[str, float]


def computed_samples(engine: Engine, feeds: Sequence[Mapping[str, Any]] | None) -> list[Sample]:
    """Without `feeds`, one sample of seeded values for each profile, if the model takes those."""
    if feeds is not None:
        return _computed(engine, feeds)
    model, optima = Model.inside(engine), map(seeding.optimum, seeding.profiles_of(engine))
    try:
        return _computed(engine, [seeding.completed_feeds(model, x, {}, 0) for x in optima])
    except Error as error:
        log.warning("the export's test has no samples, since seeded inputs fail: %s", error.message)
        return []


def samples_file(engine: Engine, samples: Sequence[Sample]) -> Iterator[bytes]:
    is_random = any(_draws(EngineView(engine).program.script))
    yield struct.pack("<2q", 1 if is_random else _PASSES, len(samples))
    for sample in samples:
        for port in engine.inputs:
            yield from _tensor(sample.inputs[port.name], 0)
        for port in engine.outputs:
            yield from _tensor(sample.outputs[port.name], sample.tolerances[port.name])


def _computed(engine: Engine, feeds: Sequence[Mapping[str, Any]]) -> list[Sample]:
    view = EngineView(engine)
    draws = list(_draws(view.program.script))
    if not view.device.runs(view.program.target):
        name = view.program.target.name
        log.warning("this machine cannot run %s, so its CPU computes the test's samples", name)
        engine = load(engine.to_bytes(), device="cpu")
    elif draws:  # A new engine starts its random numbers where a new C context does.
        engine = view.with_program(view.durable, view.program)
    precision = loosest([engine])
    is_unseeded = any(not draw.arguments for draw in draws)

    def tolerance(output: Array) -> float:
        if is_unseeded:
            return math.inf
        if is_float(output.dtype):
            return max(DEFAULT_RTOL[precision], DEFAULT_RTOL["fp16"] * (output.itemsize < 4))
        return 0 if precision == "fp32" else DEFAULT_RTOL[precision]

    samples = []
    for given in feeds:
        outputs = {name: np.asarray(x) for name, x in engine.run(given).items()}
        tolerances = {name: tolerance(output) for name, output in outputs.items()}
        samples.append(Sample(seeding.as_declared(engine, given), outputs, tolerances))
    return samples


def _draws(block: Block[int] | None) -> Iterator[Builtin[int]]:
    for action in block.actions if block else ():
        if isinstance(action, Builtin) and action.function == "draw":
            yield action
        for inner in action.blocks:
            yield from _draws(inner)


def _tensor(array: Array, tolerance: float) -> Iterator[bytes]:
    yield struct.pack(f"<d{array.ndim + 2}q", tolerance, array.ndim, *array.shape, array.nbytes)
    yield array.tobytes() + bytes(-array.nbytes % 8)
