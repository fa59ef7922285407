"""Calibrate a built model again, for new weights."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from tempra.importer.model import declared_inputs
from tempra.importer.source import ModelSource, flat_model
from tempra.precision.calibration.batches import Data, batches
from tempra.precision.calibration.ranges import calibrated
from tempra.precision.interface import TrialBuilder
from tempra.precision.weights import (
    converted_weights,
    dequantized,
    digests_of,
    is_scales,
    unpacked_weight,
)
from tempra.program.engine_file import Durable
from tempra.symbolic.dtypes import Array


def recalibrated(
    durable: Durable, new: Mapping[str, Array], data: Data, trials: TrialBuilder
) -> Durable:
    """Every layer keeps its precision. Weights that are not `new` come from their stored form."""
    old, stored = durable.settings, durable.weights
    floats = {name: x for name, x in stored.items() if not is_scales(name)}
    floats |= {name: dequantized(name, stored, old) for name in old.scalings if name not in new}
    packings = old.packings.items()
    floats |= {name: unpacked_weight(name, stored, x) for name, x in packings if name not in new}
    floats |= new
    inputs = list(declared_inputs(flat_model(ModelSource(durable.model, {}))))
    method = old.calibration_method or None
    measured = calibrated(
        replace(durable, weights=floats), batches(data, inputs), None, method, trials
    ).settings
    scalings = {
        name: x if x.tensor in measured.ranges else x._replace(tensor="")
        for name, x in old.scalings.items()
    }
    digests = {**old.calibrated_weights, **digests_of(new)}
    settings = replace(measured, scalings=scalings, calibrated_weights=digests)
    # Smoothing depends on the ranges, so even the weights that stay are quantized again.
    types = {name: stored[name].dtype for name in (*new, *scalings)}
    weights = {**stored, **converted_weights(types, floats, settings)}
    return replace(durable, weights=weights, settings=settings)
