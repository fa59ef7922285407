"""Give every product and tensor of a model its precision on one target.

A first build decides, converts the weights and records its decisions in the settings. A rebuild
follows that record and leaves the weights alone, since programs for several targets share them.
"""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from tempra.graph import primitives as p
from tempra.graph.graph import Graph
from tempra.graph.value import Value
from tempra.passes.staging import Staged
from tempra.precision import layers
from tempra.precision.angles import with_exact_angles
from tempra.precision.formats import BYTES, TYPES
from tempra.precision.fp16_range import kept_within_range
from tempra.precision.half_precision import HalfPrecisionChoice, choose_half_precision, widened
from tempra.precision.interface import Hardware, Passes
from tempra.precision.narrow.encoded import keep_activations_in_floats
from tempra.precision.narrow.exact import exact_types
from tempra.precision.narrow.packed import read_packed_weights, with_packings
from tempra.precision.overrides import RequestedPrecisions
from tempra.precision.quantizer import Candidate, Quantizer, candidates_in
from tempra.precision.rewrites import quantizing_passes_for
from tempra.precision.weights import converted_weights
from tempra.program.engine_file import Durable
from tempra.program.ranges import Scaling
from tempra.program.settings import BuildSettings, Layer
from tempra.symbolic.dtypes import U8, DType

log = logging.getLogger("tempra")


@dataclass(frozen=True)
class StagePrecisions:
    """A stage, with what lowering must know beyond the types in its graph."""

    graph: Graph
    stored: Mapping[Value, DType]  # the type in memory, narrower or wider than the value's own
    products: Mapping[Value, str]  # the precision that a product multiplies in


def plan_precisions(
    model: Staged,
    durable: Durable,
    hardware: Hardware,
    rewrite: Callable[[Passes], None],
    *,
    narrows: bool,
) -> tuple[Durable, list[StagePrecisions]]:
    """Quantize `model` in place, and give the weights and the precisions that its stages use.

    `rewrite` applies passes to the model. `narrows` is true in a first build.
    """
    if narrows:
        durable = replace(durable, settings=with_exact_angles(model, durable.settings))
        durable = _with_byte_weights(model, durable, hardware)
        durable = replace(durable, settings=kept_within_range(model, durable.settings))
        durable = _with_packed_weights(model, durable)
    else:
        warn_if_emulated(durable.settings, hardware)
    settings, requested = durable.settings, RequestedPrecisions.of_build(durable.settings)
    byte_types = [TYPES[precision] for precision in BYTES if hardware.has(precision)]
    for stage in model.stages:
        stage.weights = durable.weights
        read_packed_weights(stage, settings.packings)
        Quantizer(settings.ranges, settings.scalings, byte_types).apply(stage)
    refusal_reason = functools.partial(hardware.refusal_reason, otherwise=requested.otherwise)
    rewrite(quantizing_passes_for(refusal_reason))
    for stage in model.stages:
        keep_activations_in_floats(stage, settings.layers)
    choices = {stage: choose_half_precision(stage, settings) for stage in model.stages}
    if narrows:
        durable = _with_half_weights(choices, durable, hardware)
        durable = _with_exact_weights(model, durable, hardware)
    for stage in model.stages:
        stage.weights = durable.weights
    return durable, [_on_hardware(stage, chosen, hardware) for stage, chosen in choices.items()]


def warn_if_emulated(settings: BuildSettings, hardware: Hardware) -> None:
    precision, otherwise = settings.precision, RequestedPrecisions.of_build(settings).otherwise
    if reason := hardware.why_unsupported(precision):
        log.warning(
            "%s, so %sarithmetic is in %s",
            reason,
            "" if precision == "tf32" else f"{precision} narrows the stored weights, and all ",
            otherwise if hardware.has(otherwise) else "fp32",
        )


def _with_byte_weights(model: Staged, durable: Durable, hardware: Hardware) -> Durable:
    settings, requested = durable.settings, RequestedPrecisions.of_build(durable.settings)
    record, scalings, types = dict(settings.layers), {}, {}
    for product, layer in candidates_in(model, requested).items():
        precision = requested.of(product)
        if isinstance(layer, Candidate):
            layer = hardware.why_slower(product, precision, requested.otherwise) or layer
        has_range = isinstance(layer, Candidate) and layer.source.name in settings.ranges
        if isinstance(layer, str) or (hardware.has(precision) and not has_range):
            reason = layer if isinstance(layer, str) else "the range of its input is not known"
            record |= dict.fromkeys(product.nodes, Layer(requested.otherwise, reason))
            continue
        record = dict.fromkeys(product.nodes, layers.layer_in(precision, hardware)) | record
        tensor = layer.source.name if has_range and layer.is_smoothable else ""
        for weight, axis in layer.axes.items():
            scalings[weight.name], types[weight.name] = Scaling(axis, tensor), TYPES[precision]
    return _converted(durable, types, replace(settings, layers=record, scalings=scalings))


def _with_packed_weights(model: Staged, durable: Durable) -> Durable:
    settings = with_packings(model, durable.settings)
    return _converted(durable, dict.fromkeys(settings.packings, U8), settings)


def _with_half_weights(
    choices: Mapping[Graph, HalfPrecisionChoice], durable: Durable, hardware: Hardware
) -> Durable:
    """A weight is narrowed only if all the stages that use it agree."""
    wanted: dict[str, set[DType]] = {}
    for stage, chosen in choices.items():
        for x in stage:
            if isinstance(x.op, p.Weight):
                wanted.setdefault(x.op.name, set()).add(chosen.weights.get(x.op.name, x.dtype))
    types = {
        name: dtype
        for name, (dtype, *others) in wanted.items()
        if not others and dtype.itemsize == 2 and durable.weights[name].dtype.itemsize > 2
    }
    record = layers.recorded(choices, durable.settings, hardware)
    return _converted(durable, types, replace(durable.settings, layers=record))


def _with_exact_weights(model: Staged, durable: Durable, hardware: Hardware) -> Durable:
    settings = durable.settings
    if hardware.target.device != "cpu" or settings.precision != "fp32" or settings.ranges:
        return durable
    is_decoder = bool(settings.state) or any(x.startswith("past") for x in model.whole.inputs)
    types = exact_types(model.stages, durable.weights, is_decoder)
    names = (*settings.exact_weights, *types)
    return _converted(durable, types, replace(settings, exact_weights=names))


def _converted(durable: Durable, types: Mapping[str, DType], settings: BuildSettings) -> Durable:
    weights = {**durable.weights, **converted_weights(types, durable.weights, settings)}
    return replace(durable, weights=weights, settings=settings)


def _on_hardware(stage: Graph, chosen: HalfPrecisionChoice, hardware: Hardware) -> StagePrecisions:
    """A precision that the target lacks falls back to FP32."""
    native = [dtype for precision, dtype in TYPES.items() if hardware.has(precision)]
    stored = {x: dtype for x, dtype in chosen.stored.items() if dtype in native}
    if not hardware.has("fp16"):  # Rounding between products would only cost range and time.
        stored |= widened(stage, lambda value: True)
    products = {x: name for x, name in chosen.products.items() if hardware.has(name)}
    return StagePrecisions(stage, stored, products)
