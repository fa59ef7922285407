"""Find the ranges of the tensors that are to be in 8 bits, from sample data or from a cache."""

from __future__ import annotations

import logging
import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir

from tempra.errors import InputError, listed, located
from tempra.importer.source import ModelSource, flat_model, serialized
from tempra.precision import calibration_cache
from tempra.precision.batches import Batch
from tempra.precision.interface import TrialBuilder
from tempra.precision.overrides import RequestedPrecisions
from tempra.precision.quantizer import Candidate, candidates_in, skip_connections
from tempra.precision.statistics import Statistics
from tempra.program.engine_file import Durable
from tempra.program.ranges import Range
from tempra.program.settings import BuildSettings
from tempra.symbolic import dims
from tempra.symbolic.dtypes import Array

log = logging.getLogger("tempra")


@dataclass(frozen=True)
class _Wanted:
    needed: list[str]  # the inputs of the layers that this target multiplies in 8 bits
    channels: dict[str, int]  # all that any target could use; 0 unless they can be smoothed


def calibrated(
    durable: Durable,
    data: Iterable[Batch] | None,
    cache: str | os.PathLike[str] | None,
    method: str | None,
    trials: TrialBuilder,
) -> Durable:
    """Data goes before a cache, which is then written. So a stale one can never hide new data."""
    wanted, cached = _wanted(durable, trials), calibration_cache.read(cache) if cache else None
    if data is not None:
        # FP8 spends its digits evenly over a wide range, so clipping gains it nothing.
        method = method or ("minmax" if durable.settings.precision == "fp8" else "percentile")
        text = calibration_cache.as_text(_measured(durable, wanted, data, method, trials), method)
        if cache:
            calibration_cache.write(cache, text)
        cached = calibration_cache.from_text(text)  # the same to the last bit as a later build's
        ranges = calibration_cache.ranges_of(wanted.channels, cached)
    elif cached is not None:
        ranges = calibration_cache.ranges_of(wanted.channels, cached)
        with located(str(cache)):
            _check(ranges, wanted)
    elif wanted.needed and not _came_quantized(durable):
        empty = f"{os.fspath(cache)!r} is missing or empty, and " if cache else ""
        raise InputError(
            f"{empty}8-bit layers need the ranges of their inputs, such as {wanted.needed[0]!r}",
            hint="give `calibration`, a few batches of real inputs, or a `calibration_cache`",
        )
    else:
        ranges = {}
    if flat := [name for name, x in ranges.items() if name in wanted.needed and not x.peak]:
        log.warning(
            "calibration saw only zeros in %s, so in 8 bits any other value there is lost: "
            "calibrate on real inputs",
            listed(flat),
        )
    return replace(durable, settings=replace(durable.settings, ranges=ranges))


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
    run = trials.compiled(_watching(durable, list(wanted.channels)))
    watched = [Statistics(name, by_channel=bool(n)) for name, n in wanted.channels.items()]
    done = 0
    for done, (label, feeds) in enumerate(data, 1):
        with located(label):
            for statistics, values in zip(watched, run(feeds).values(), strict=True):
                statistics.add(on_host(values))
        trials.report("calibrating", done, done + 1)
    trials.report("calibrating", done, done)
    return {statistics.name: statistics.range(method) for statistics in watched}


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


def _check(ranges: Mapping[str, Range], wanted: _Wanted) -> None:
    hint = "it is from another model or export; build with `calibration` to write it again"
    if missing := [name for name in dict.fromkeys(wanted.needed) if name not in ranges]:
        raise InputError(f"the calibration cache lacks the tensors {listed(missing)}", hint=hint)
    for name, (peak, low, high, outliers) in ranges.items():
        fits = all(c < wanted.channels[name] and 0 < x < math.inf for c, x in outliers)
        if not (fits and 0 <= peak < math.inf and -math.inf < low <= 0 <= high < math.inf):
            raise InputError(
                f"the calibration cache has impossible numbers for {name!r}", hint=hint
            )
