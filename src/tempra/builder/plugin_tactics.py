"""Time a class plugin's tactics, at the profile's optimum and on made-up data."""

from __future__ import annotations

import functools
import logging
import operator
import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tempra.backends.interface import Request
from tempra.importer.plugins.classes import ClassDraft
from tempra.plugins.classes import DynamicDescs
from tempra.plugins.failures import PluginError, blaming, tell
from tempra.plugins.tensors import PluginTensorDesc
from tempra.runtime.devices import CPU, Device
from tempra.runtime.tensors.tensor import Tensor, copy
from tempra.symbolic.dtypes import U8, is_float

log = logging.getLogger("tempra")

ROUNDS = 5  # after one that warms up; the fastest counts
DEFAULT_TACTIC = 0  # of a plugin that offers none


def fastest_tactic(
    draft: ClassDraft,
    inputs: DynamicDescs,
    outputs: DynamicDescs,
    device: Device | None,
    request: Request,
) -> int:
    """With no device, or at optimization level 0, it is the first."""
    plugin, recipe = draft.instance.build, draft.recipe
    with blaming("the plugin's get_valid_tactics"):
        tactics = [*map(operator.index, plugin.get_valid_tactics() or [DEFAULT_TACTIC])]
    if len(tactics) == 1 or device is None or request.optimization_level == 0:
        return tactics[0]
    takes = [replace(x.desc, dims=x.opt) for x in inputs]
    gives = [replace(x.desc, dims=shape) for x, shape in zip(outputs, draft.room, strict=True)]
    timings = request.timings if plugin.timing_cache_id else {}
    machine = request.target.name if device == CPU else device.driver.model
    whose = f"plugin {recipe.name} {recipe.version} {recipe.namespace} {plugin.timing_cache_id}"
    tensors = " ".join(f"{x.type.name}{list(x.dims)}" for x in takes + gives)
    keys = {tactic: f"{whose} {machine} {tensors} {tactic}" for tactic in tactics}
    failure: PluginError | None = None
    with device.driver:
        trial = functools.cache(lambda: _trial(draft, takes, gives, device))
        for tactic in (x for x in tactics if keys[x] not in timings):
            try:
                timings[keys[tactic]] = trial()(tactic)
            except PluginError as error:
                log.warning("plugin %r: tactic %d is left out: %s", recipe.name, tactic, error)
                failure = error
    working = [tactic for tactic in tactics if keys[tactic] in timings]
    if failure and not working:
        raise failure
    return min(working, key=lambda tactic: timings[keys[tactic]])


def _trial(
    draft: ClassDraft, takes: list[PluginTensorDesc], gives: list[PluginTensorDesc], device: Device
) -> Callable[[int], float]:
    tensors = [[_filled(desc, device) for desc in side] for side in (takes, gives)]
    for output, source in draft.recipe.aliases:
        tensors[0][source] = tensors[1][output]
    workspace = Tensor(draft.instance.exact_workspace_size(takes, gives), U8, str(device))
    stream = device.driver.copy_stream

    def once(plugin: object) -> float:
        inputs, outputs = ([x.address for x in side] for side in tensors)
        began = time.perf_counter()
        tell(plugin, "enqueue", takes, gives, inputs, outputs, workspace.address, stream)
        device.driver.record(stream).synchronize()
        return time.perf_counter() - began

    def seconds(tactic: int) -> float:
        clone = draft.instance.attached(str(device))
        tell(plugin := clone.runtime, "set_tactic", tactic)
        tell(plugin, "on_shape_change", takes, gives)
        return min([once(plugin) for _ in range(1 + ROUNDS)][1:])

    return seconds


def _filled(desc: PluginTensorDesc, device: Device) -> Tensor:
    """Integers are 0, which is the likeliest to be a valid index."""
    dtype = desc.type.dtype
    values = np.random.default_rng(0).random(desc.dims, np.float32) * is_float(dtype)
    tensor = Tensor(desc.dims, dtype, str(device))
    copy(tensor, np.asarray(values).astype(dtype))
    return tensor
