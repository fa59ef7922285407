"""Settle each layer's precision for a target, and narrow the weights to match.

A first build decides, and records what it decided in the settings. A rebuild follows that record.
"""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from types import ModuleType

from tempra.errors import EngineFileError, listed
from tempra.graph import primitives as p
from tempra.graph.graph import Graph
from tempra.graph.value import Value
from tempra.passes.rewrite import Rule
from tempra.passes.staging import Staged
from tempra.precision.choice import Precisions, RequestedPrecisions
from tempra.precision.formats import BYTES, HALVES, TYPES
from tempra.precision.narrowing import narrowed_to
from tempra.precision.quantizer import Candidate, Quantizer, candidate
from tempra.precision.rewrites import (
    RefusalReason,
    fold_scale,
    multiply_bytes,
    quantize_before_pooling,
    quantized_in,
    recentre,
    skip_round_trip,
)
from tempra.program.engine_file import Durable
from tempra.program.ranges import Scaling
from tempra.program.records import Target
from tempra.program.settings import BuildSettings, Layer
from tempra.symbolic.dtypes import DType, is_float

log = logging.getLogger("tempra")

CAME_QUANTIZED = "the model has it quantized"
OVERRIDDEN = "it matches the override"


@dataclass(frozen=True)
class Hardware:
    """What a target multiplies in, and where that pays."""

    backend: ModuleType
    target: Target

    def has(self, precision: str) -> bool:
        return precision in self.backend.precisions_of(self.target)

    def slower(self, product: Value, precision: str, requested: RequestedPrecisions) -> str:
        """Why a product would be slower in 8 bits, if it would."""
        if not self.has(precision):
            return ""
        return str(self.backend.why_slower(self.target, product, requested.otherwise))

    def lack(self, precision: str) -> str:
        return "" if self.has(precision) else f"{self.target.name} does not multiply in {precision}"

    def refusal_reason(self, product: Value, precision: str, requested: RequestedPrecisions) -> str:
        return self.lack(precision) or self.slower(product, precision, requested)

    def layer(self, precision: str) -> Layer:
        lack = self.lack(precision)
        narrows = lack and precision != "tf32"
        return Layer(precision, f"only its weights, since {lack}" if narrows else lack)


def requested_precisions(settings: BuildSettings) -> RequestedPrecisions:
    nodes = {node: layer.precision for node, layer in settings.layers.items()}
    if unknown := [x for x in (settings.precision, *nodes.values()) if str(x) not in TYPES]:
        raise EngineFileError(f"the engine has a precision that Tempra lacks: {unknown[0]!r}")
    return RequestedPrecisions(settings.precision, nodes)


def products_of(stage: Graph) -> Iterator[Value]:
    return (x for x in stage if isinstance(x.op, p.PRODUCTS) and not x.is_constant)


def byte_layers(model: Staged, requested: RequestedPrecisions) -> dict[Value, Candidate | str]:
    """Each float product that is wished in 8 bits, as a layer or with the reason against."""
    uses = Counter(x.op.name for stage in model.stages for x in stage if isinstance(x.op, p.Weight))

    def verdict(product: Value) -> Candidate | str:
        found = candidate(product)
        if isinstance(found, Candidate) and any(uses[x.name] > 1 for x in found.axes):
            return "its weights are also used elsewhere"
        return found

    return {
        product: verdict(product)
        for stage in model.stages
        for product in products_of(stage)
        if requested.of(product) in BYTES and product.inputs[0].dtype.itemsize > 1
        if is_float(product.dtype) and not quantized_in(product)
    }


def with_byte_weights(model: Staged, durable: Durable, hardware: Hardware) -> Durable:
    settings, requested = durable.settings, requested_precisions(durable.settings)
    layers, scalings, types = dict(settings.layers), {}, {}
    for product, layer in byte_layers(model, requested).items():
        precision = requested.of(product)
        if isinstance(layer, Candidate):
            layer = hardware.slower(product, precision, requested) or layer
        is_known = isinstance(layer, Candidate) and layer.source.name in settings.ranges
        if isinstance(layer, str) or (hardware.has(precision) and not is_known):
            reason = layer if isinstance(layer, str) else "the range of its input is not known"
            layers |= dict.fromkeys(product.nodes, Layer(requested.otherwise, reason))
            continue
        layers = dict.fromkeys(product.nodes, hardware.layer(precision)) | layers
        tensor = layer.source.name if is_known and layer.is_smoothable else ""
        for weight, axis in layer.axes.items():
            scalings[weight.name], types[weight.name] = Scaling(axis, tensor), TYPES[precision]
    return _narrowed(durable, types, replace(settings, layers=layers, scalings=scalings))


def quantizer(settings: BuildSettings, hardware: Hardware) -> Quantizer:
    native = [TYPES[precision] for precision in BYTES if hardware.has(precision)]
    return Quantizer(settings.ranges, settings.scalings, native.__contains__)


def quantizing_passes(refusal_reason: RefusalReason) -> dict[str, list[Rule]]:
    return {
        "narrow": [recentre],
        "quantize": [skip_round_trip, quantize_before_pooling, multiply_bytes(refusal_reason)],
        "rescale": [fold_scale],
    }


def with_half_weights(
    choices: Mapping[Graph, Precisions], durable: Durable, hardware: Hardware
) -> Durable:
    """A weight is narrowed only if all the stages that use it agree."""
    wanted: dict[str, set[DType]] = {}
    requested = requested_precisions(durable.settings)
    layers = _without_idle_overrides(durable.settings.layers, choices, requested)
    for stage, chosen in choices.items():
        for x in stage:
            if isinstance(x.op, p.Weight):
                wanted.setdefault(x.op.name, set()).add(chosen.weights.get(x.op.name, x.dtype))
        for product in products_of(stage):
            layers |= _corrections(layers, product, chosen, requested, hardware)
        for value, reason in chosen.reasons.items():
            fresh = (n for n in value.nodes if n not in layers or value in chosen.products)
            layers |= dict.fromkeys(fresh, Layer("fp32", reason))
    types = {
        name: dtype
        for name, (dtype, *others) in wanted.items()
        if not others and dtype.itemsize == 2 and durable.weights[name].dtype.itemsize > 2
    }
    return _narrowed(durable, types, replace(durable.settings, layers=layers))


def _without_idle_overrides(
    layers: Mapping[str, Layer], stages: Iterable[Graph], requested: RequestedPrecisions
) -> dict[str, Layer]:
    """A node that is no product can only be kept in FP32."""
    products = {node for stage in stages for x in products_of(stage) for node in x.nodes}
    kept = {
        node: layer
        for node, layer in layers.items()
        if node in products or layer.precision == "fp32" or not layer.reason.startswith(OVERRIDDEN)
    }
    useful = set(kept.values())  # a pattern may match other nodes beside products
    lowered = (node for node, layer in layers.items() if layer.precision != requested.otherwise)
    if idle := [node for node in lowered if layers[node] not in useful]:
        log.warning("overrides other than fp32 apply only to products, not to %s", listed(idle))
    return kept


def _corrections(
    layers: Mapping[str, Layer],
    product: Value,
    chosen: Precisions,
    requested: RequestedPrecisions,
    hardware: Hardware,
) -> dict[str, Layer]:
    """The record must say what a product runs in, even where an override could not change that."""
    if not (actual := _record(product, chosen, requested, hardware)):
        return {}
    has_only_narrow_weights = requested.of(product) in BYTES and product in chosen.products
    if has_only_narrow_weights and not quantized_in(product):
        return {node: actual for node in product.nodes if node not in layers}
    asked = {node: layers[node].precision for node in product.nodes if node in layers}
    if product not in chosen.products and set(asked.values()) - {actual.precision}:
        log.warning("%s stays in %s: %s", next(iter(asked)), actual.precision, actual.reason)
    return {node: actual for node in product.nodes if asked.get(node) != actual.precision}


def _record(
    product: Value, chosen: Precisions, requested: RequestedPrecisions, hardware: Hardware
) -> Layer | None:
    dtype = product.inputs[0].dtype
    if dtype.itemsize == 1:
        return Layer("fp8" if is_float(dtype) else "int8", CAME_QUANTIZED)
    if not (precision := chosen.products.get(product)):
        own = next((name for name in HALVES if TYPES[name] == dtype), None)
        return Layer(own, "the model has it so") if own else None
    if quantized := quantized_in(product):
        return Layer(precision, hardware.refusal_reason(product, quantized, requested))
    return hardware.layer(precision)


def _narrowed(durable: Durable, types: Mapping[str, DType], settings: BuildSettings) -> Durable:
    weights = {**durable.weights, **narrowed_to(types, durable.weights, settings)}
    return replace(durable, weights=weights, settings=settings)
