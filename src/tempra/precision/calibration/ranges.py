"""Find the ranges of the tensors that are to be in 8 bits, from sample data or from a cache."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir

from tempra.errors import InputError, listed, located
from tempra.importer.model import declared_inputs
from tempra.importer.source import ModelSource, flat_model, serialized
from tempra.precision.calibration import cache
from tempra.precision.calibration.batches import Batch
from tempra.precision.calibration.statistics import Statistics
from tempra.precision.interface import TrialBuilder
from tempra.precision.overrides import RequestedPrecisions
from tempra.precision.quantizer import Candidate, candidates_in, skip_connections
from tempra.precision.weights import digests_of
from tempra.program.engine_file import Durable
from tempra.program.ranges import Range
from tempra.program.settings import BuildSettings
from tempra.symbolic import dims
from tempra.symbolic.dtypes import Array


@dataclass(frozen=True)
class _Wanted:
    """The tensors to calibrate."""

    needed: list[str]  # the inputs of the layers that this target multiplies in 8 bits
    channels: dict[str, int]  # for all that any target could use; 0 unless it can be smoothed


def calibrated(
    durable: Durable,
    data: Iterable[Batch] | None,
    path: str | os.PathLike[str] | None,
    method: str | None,
    trials: TrialBuilder,
) -> Durable:
    """Data takes precedence over the cache at `path`, which is then written anew."""
    wanted, digests = _wanted(durable, trials), digests_of(durable.weights)
    cached = cache.read(path) if path else None  # A file that is no cache must not be replaced.
    if data is not None:
        # FP8 spends its digits evenly over a wide range, so clipping gains it nothing.
        method = method or ("minmax" if durable.settings.precision == "fp8" else "percentile")
        text = cache.as_text(_measured(durable, wanted, data, method, trials), method, digests)
        if path:
            cache.write(path, text)
        # Through the text, a later build from the cache gets the same ranges to the last bit.
        ranges = cache.from_text(text).ranges_of(wanted.channels)
    elif cached is not None:
        ranges = cached.ranges_of(wanted.channels)
        with located(str(path)):
            _check_cache(ranges, wanted, cached.stale_weights(digests))
    elif wanted.needed and not _came_quantized(durable):
        empty = f"{os.fspath(path)!r} is missing or empty, and " if path else ""
        raise InputError(
            f"{empty}8-bit layers need the ranges of their inputs, such as {wanted.needed[0]!r}",
            hint="give a few batches of real inputs as `calibration` (--calibration), "
            "or a `calibration_cache`",
        )
    else:
        ranges = {}
        if path and not wanted.channels:  # With nothing to measure, an empty cache is complete.
            cache.write(path, cache.as_text(ranges, "minmax", digests))
    # A tensor whose range is empty is left in floats, where it loses nothing.
    ranges = {name: range_ for name, range_ in ranges.items() if range_.peak}
    settings = replace(
        durable.settings,
        ranges=ranges,
        calibration_method=method or "",
        calibrated_weights=digests if ranges else {},
    )
    return replace(durable, settings=settings)


def _came_quantized(durable: Durable) -> bool:
    nodes = flat_model(ModelSource(durable.model, {})).graph.all_nodes()
    return any("quantize" in node.op_type.lower() or "QLinear" in node.op_type for node in nodes)


def _wanted(durable: Durable, trials: TrialBuilder) -> _Wanted:
    """Tensors inside loops and branches cannot be watched, so layers there stay as they are."""
    graph, model = flat_model(ModelSource(durable.model, {})).graph, trials.optimized(durable)
    visible = ir.convenience.create_value_mapping(graph, include_subgraphs=False)
    hardware, requested = trials.hardware, RequestedPrecisions.of_build(durable.settings)
    wanted = _Wanted([], {})
    found = candidates_in(model, requested)
    for product, layer in found.items():
        if isinstance(layer, Candidate) and (name := layer.source.name) in visible:
            channels = dims.typical(layer.source.shape[-1]) if layer.is_smoothable else 0
            wanted.channels[name] = wanted.channels.get(name) or channels
            if not hardware.refusal_reason(product, requested.of(product), requested.otherwise):
                wanted.needed.append(name)
    for stage in model.stages:
        for _, skip in skip_connections(stage, found):
            if skip.name in visible:
                wanted.channels.setdefault(skip.name, 0)
    return wanted


def _measured(
    durable: Durable,
    wanted: _Wanted,
    data: Iterable[Batch],
    method: str,
    trials: TrialBuilder,
) -> dict[str, Range]:
    if not wanted.channels:
        return {}
    inputs = list(declared_inputs(flat_model(ModelSource(durable.model, {}))))
    names = list(dict.fromkeys([*wanted.channels, *inputs]))
    run = trials.compiled(_watching(durable, names))
    watched = [Statistics(name, by_channel=bool(n)) for name, n in wanted.channels.items()]
    done, has_signal = 0, not inputs
    for done, (label, feeds) in enumerate(data, 1):
        with located(label):
            tensors = dict(zip(names, map(on_host, run(feeds).values()), strict=True))
            for statistics in watched:
                statistics.add(tensors[statistics.name])
        has_signal = has_signal or any(tensors[name].any() for name in inputs)
        trials.report("calibrating", done, done + 1)
    trials.report("calibrating", done, done)
    ranges = {statistics.name: statistics.range(method) for statistics in watched}
    # From inputs of zeros, later tensors get ranges that show only the model's biases.
    empty = [name for name in dict.fromkeys(wanted.needed) if not ranges[name].peak]
    if empty or not has_signal:
        raise InputError(
            f"calibration saw only zeros in {listed(empty or inputs)}, which gives no range",
            hint="calibrate on real inputs; if a tensor is zero in those too, "
            'give the nodes that read it "fp16" in `precision_overrides`',
        )
    return ranges


def on_host(values: Any) -> Array:
    result: Array = values.numpy() if hasattr(values, "numpy") else values
    return result


def in_fp32(durable: Durable) -> Durable:
    given = durable.settings
    return replace(
        durable, settings=BuildSettings("fp32", given.profiles, 0, given.skipped_rewrites)
    )


def _watching(durable: Durable, names: list[str]) -> Durable:
    """The model in FP32, with those tensors as its outputs."""
    model = flat_model(ModelSource(durable.model, {}))
    values = ir.convenience.create_value_mapping(model.graph, include_subgraphs=False)
    copies = [ir.node("Identity", [values[name]], name=name) for name in names]
    for name, copy in zip(names, copies, strict=True):
        copy.outputs[0].name = f"{name} (watched)"
    model.graph.extend(copies)
    model.graph.outputs[:] = [copy.outputs[0] for copy in copies]
    return replace(in_fp32(durable), model=serialized(model))


def _check_cache(ranges: Mapping[str, Range], wanted: _Wanted, stale: list[str]) -> None:
    hint = "it is from another model or export; build with `calibration` to write it again"
    if missing := [name for name in dict.fromkeys(wanted.needed) if name not in ranges]:
        raise InputError(f"the calibration cache lacks the tensors {listed(missing)}", hint=hint)
    if stale:
        raise InputError(
            f"the calibration cache was made for other values of the weights {listed(stale, 3)}",
            hint="build with `calibration` to write it again; or, if its ranges still hold, "
            "delete its lines that have '(weight)' in them",
        )
    for name, (peak, low, high, outliers) in ranges.items():
        fits = all(c < wanted.channels[name] and 0 < x < math.inf for c, x in outliers)
        if not (fits and 0 <= peak < math.inf and -math.inf < low <= 0 <= high < math.inf):
            raise InputError(
                f"the calibration cache has impossible numbers for {name!r}", hint=hint
            )
