"""Runs of an unchanged engine under a probe, and the model's tensors as its kernels store them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tempra.api import Engine
from tempra.api.view import EngineView
from tempra.errors import InputError
from tempra.program.records import Stage, Step, TensorLocation
from tempra.runtime.execution.probe import Finished, Probe
from tempra.runtime.execution.shapes import Sizes
from tempra.symbolic.dtypes import Array


@dataclass(frozen=True)
class Stored:
    array: Array
    kernel: int


def kernel_number(stages: Sequence[Stage], step: Finished) -> int:
    return sum(len(stage.steps) for stage in stages[: step.stage]) + step.number


def views_by_step(stage: Stage, runs: Callable[[Step], object]) -> dict[int, list[TensorLocation]]:
    """A tensor is whole after the last step that writes its buffer, of those that run."""
    works = ((n, step.work) for n, step in enumerate(stage.steps) if step.work and runs(step))
    writers = {result: n for n, work in works for result in work.results}
    views: dict[int, list[TensorLocation]] = {}
    for view in stage.views:
        if view.buffer in writers:
            views.setdefault(writers[view.buffer], []).append(view)
    return views


def stored_tensors(
    engine: Engine, feeds: Mapping[str, Array], names: Collection[str]
) -> dict[str, Stored]:
    """Those of the named tensors that reach memory, in the order that they are computed."""
    inside = EngineView(engine)
    stages, found = inside.program.stages, dict[str, Stored]()

    @functools.lru_cache(1)
    def views(stage: int, sizes: Sizes) -> dict[int, list[TensorLocation]]:
        return views_by_step(stages[stage], sizes.launch)

    def after_step(step: Finished) -> None:
        wanted = [x for x in views(step.stage, step.sizes).get(step.number, ()) if x.name in names]
        memory = {buffer: step.read(buffer) for buffer in {view.buffer for view in wanted}}
        for view in wanted:
            whole, size = memory[view.buffer], step.sizes
            strides = [stride * whole.itemsize for stride in size.shape(view.strides)]
            start = whole[size(view.offset) :].view(f"V{whole.itemsize}")
            array = np.lib.stride_tricks.as_strided(start, size.shape(view.shape), strides)
            found[view.name] = Stored(array.view(whole.dtype), kernel_number(stages, step))

    outputs = inside.probed(Probe(after_step))(feeds)
    last = len(inside.program.code.steps) - 1
    for name, array in outputs.items():
        if name in names:
            found[name] = Stored(array, found[name].kernel if name in found else last)
    return found


def read_tensors(
    engine: Engine, feeds: Mapping[str, Array], names: Sequence[str], required: Sequence[str]
) -> dict[str, Array]:
    """Tensors that are fused away are left out, unless they are required or there are no others."""
    stored = stored_tensors(engine, feeds, set(names))
    if fused := [name for name in (required if stored else names) if name not in stored]:
        raise InputError(
            f"the engine does not store {fused[0]!r}, which is fused into a kernel",
            hint="give the model instead, or a tensor that `tempra inspect --tensors` lists",
        )
    return {name: stored[name].array for name in names if name in stored}
