"""Meet an accuracy budget with as few layers as possible in a higher precision.

Every figure comes from a real engine run on the samples. Layers are ranked by the error that each
causes alone. The search keeps the shortest head of that ranking that is enough, and then gives back
every layer of it that can be spared.
"""

from __future__ import annotations

import bisect
import functools
import logging
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from tempra.errors import InputError, ModelError, located
from tempra.graph import primitives as p
from tempra.graph.value import Value
from tempra.precision import layers
from tempra.precision.calibration.batches import Batch
from tempra.precision.calibration.ranges import in_fp32, on_host
from tempra.precision.formats import QUANTIZED
from tempra.precision.interface import Run, TrialBuilder
from tempra.precision.quantizer import products_of
from tempra.program.engine_file import Durable
from tempra.program.settings import Layer
from tempra.symbolic import dims
from tempra.symbolic.dtypes import Array, is_float

log = logging.getLogger("tempra")

MOST_BATCHES = 16  # They are held in memory, and run once or twice for each layer.

Nodes = tuple[str, ...]  # the ONNX nodes of one layer


def within_budget(
    durable: Durable,
    samples: Sequence[Batch],
    max_error: float,
    trials: TrialBuilder,
) -> Durable:
    settings = durable.settings
    reduced, higher = settings.precision, "fp16" if settings.precision in QUANTIZED else "fp32"
    gains = _gains(durable, trials)
    expected = _outputs(trials.compiled(in_fp32(durable)), samples)

    @functools.cache
    def error_keeping(kept: frozenset[Nodes]) -> float:
        requested = {node: Layer(higher) for nodes in kept for node in nodes}
        trial = replace(
            durable, settings=replace(settings, layers={**settings.layers, **requested})
        )
        run = trials.compiled(trial)
        try:
            return _error(_outputs(run, samples), expected)
        except InputError:  # The samples ran in FP32, so the precision is at fault: it overflowed.
            return math.inf

    def meets(kept: Collection[Nodes]) -> bool:
        return error_keeping(frozenset(kept)) <= max_error

    errors = {}
    for done, nodes in enumerate(gains, 1):
        errors[nodes] = error_keeping(frozenset(gains.keys() - {nodes}))
        trials.report("measuring layers", done, len(gains))
    ranked = sorted(gains, key=lambda nodes: (-errors[nodes], gains[nodes]))
    kept: list[Nodes] = []
    if not meets(kept):
        if not meets(ranked[:-1]):
            alone = f", with only {ranked[-1][0]} in {reduced}" if ranked else ""
            raise ModelError(
                f"no {reduced} engine meets max_error = {max_error:g}: "
                f"the closest has an error of {error_keeping(frozenset(ranked[:-1])):.3g}{alone}",
                hint=f"allow more, or build in {higher}",
            )
        enough = bisect.bisect(range(len(ranked) - 1), False, key=lambda n: meets(ranked[:n]))
        kept = ranked[:enough]
        for done, nodes in enumerate(reversed(head := kept), 1):
            kept = fewer if meets(fewer := [other for other in kept if other != nodes]) else kept
            trials.report("choosing layers", done, len(head))
    error = error_keeping(frozenset(kept))
    log.info("the error is %.3g, with %d of %d layers in %s", error, len(kept), len(gains), higher)
    why_emulated = layers.layer_in(reduced, trials.hardware).reason
    record = dict(settings.layers)
    for nodes, gain in gains.items():
        verdict = (
            (higher, f"max_error = {max_error:g} needs it")
            if nodes in kept
            else (reduced, why_emulated)
        )
        record |= dict.fromkeys(nodes, Layer(*verdict, errors[nodes], gain))
    return replace(durable, settings=replace(settings, layers=record))


def copied(batch: Batch) -> Batch:
    """The batch with its own arrays, since a loader may fill the same ones again."""
    label, feeds = batch
    if not isinstance(feeds, Mapping):
        return batch
    return label, {name: x.copy() if isinstance(x, np.ndarray) else x for name, x in feeds.items()}


def _gains(durable: Durable, trials: TrialBuilder) -> dict[Nodes, float]:
    """The layers that are free to choose, each with its share of all multiplications."""
    model, settings = trials.optimized(durable), durable.settings
    work: dict[Nodes, int] = {}
    for product in (x for stage in model.stages for x in products_of(stage)):
        work[product.nodes] = work.get(product.nodes, 0) + _multiplications(product)
    record = trials.planned(durable).settings.layers
    return {
        nodes: count / max(sum(work.values()), 1)
        for nodes, count in work.items()
        if nodes and settings.layers.keys().isdisjoint(nodes) and nodes[0] in record
        if (layer := record[nodes[0]]).precision == settings.precision
        if layer.reason != layers.CAME_QUANTIZED
    }


def _multiplications(product: Value) -> int:
    a, b = product.inputs[:2]
    if isinstance(product.op, p.Attention):
        return dims.typical((a.size + product.size) * b.shape[-2])
    depth = dims.product(b.shape[1:]) if isinstance(product.op, p.Conv) else a.shape[-1]
    return dims.typical(product.size * depth)


def _outputs(run: Run, samples: Sequence[Batch]) -> dict[str, Array]:
    """Each output, over all the samples."""
    found: dict[str, list[Array]] = {}
    for label, feeds in samples:
        with located(label):
            for name, values in run(feeds).items():
                found.setdefault(name, []).append(np.ravel(on_host(values)))
    return {name: np.concatenate(parts) for name, parts in found.items()}


def _error(actual: Mapping[str, Array], expected: Mapping[str, Array]) -> float:
    """The worst output's relative L2 error, or for integers, the share of them that differ."""

    def of(got: Array, want: Array) -> float:
        if got.shape != want.shape:
            return math.inf
        if not is_float(want.dtype):
            return float((got != want).sum() / max(want.size, 1))
        finite = np.isfinite(want)
        got, want = got[finite].astype(np.float64), want[finite].astype(np.float64)
        distance = np.linalg.norm(got - want) / max(float(np.linalg.norm(want)), 1e-300)
        return float(distance) if np.isfinite(distance) else math.inf

    return max(of(actual[name], want) for name, want in expected.items())


def check_budget(max_error: object, precision: str, has_data: bool, runs_here: bool) -> None:
    if not isinstance(max_error, (int, float, np.floating)) or not 0 < max_error < math.inf:
        raise InputError(f"max_error must be a positive number, not {max_error!r}")
    if precision == "fp32":
        raise InputError("max_error is measured against fp32, so it needs a lower `precision`")
    if not has_data:
        raise InputError("max_error needs sample data", hint="give it as `calibration`")
    if not runs_here:
        raise InputError(
            "max_error is measured by running engines, and this machine cannot run the target",
            hint="build on a machine of that kind",
        )
