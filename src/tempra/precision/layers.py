"""The record of each node's precision and its reason, which `engine.layer_precisions` shows."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Mapping
from dataclasses import replace

from tempra.errors import listed
from tempra.graph.encoded import Decode
from tempra.graph.graph import Graph
from tempra.graph.value import Value
from tempra.precision.formats import BYTES, HALVES, INT4, TYPES
from tempra.precision.half_precision import HalfPrecisionChoice
from tempra.precision.interface import Hardware
from tempra.precision.operands import quantized_in
from tempra.precision.overrides import OVERRIDDEN, RequestedPrecisions
from tempra.precision.quantizer import products_of
from tempra.program.settings import BuildSettings, Layer
from tempra.symbolic.dtypes import is_float

log = logging.getLogger("tempra")

CAME_QUANTIZED = "the model has it quantized"


def layer_in(precision: str, hardware: Hardware) -> Layer:
    """The entry of a product that got the precision asked for, as far as the target has it."""
    reason = hardware.why_unsupported(precision)
    narrows_weights = reason and precision != "tf32"
    return Layer(precision, f"only its weights, since {reason}" if narrows_weights else reason)


def recorded(
    choices: Mapping[Graph, HalfPrecisionChoice], settings: BuildSettings, hardware: Hardware
) -> dict[str, Layer]:
    """`settings.layers`, completed with every product and with whatever stayed in FP32."""
    requested = RequestedPrecisions.of_build(settings)
    layers = _without_idle_overrides(settings.layers, choices, requested)
    for stage, chosen in choices.items():
        for product in products_of(stage):
            layers |= _corrections(layers, product, chosen, requested, hardware)
        for value, reason in chosen.reasons.items():
            fresh = (n for n in value.nodes if n not in layers)
            layers |= dict.fromkeys(fresh, Layer("fp32", reason))
    return layers


def _without_idle_overrides(
    layers: Mapping[str, Layer], stages: Iterable[Graph], requested: RequestedPrecisions
) -> dict[str, Layer]:
    """The only override that affects a node other than a product is fp32."""
    products = {node for stage in stages for x in products_of(stage) for node in x.nodes}
    kept = {
        node: layer
        for node, layer in layers.items()
        if node in products or layer.precision == "fp32" or not layer.reason.startswith(OVERRIDDEN)
    }
    useful = set(kept.values())  # A pattern that matches a product may also match other nodes.
    lowered = (node for node, layer in layers.items() if layer.precision != requested.otherwise)
    if idle := [node for node in lowered if layers[node] not in useful]:
        log.warning("overrides other than fp32 apply only to products, not to %s", listed(idle))
    return kept


def _corrections(
    layers: Mapping[str, Layer],
    product: Value,
    chosen: HalfPrecisionChoice,
    requested: RequestedPrecisions,
    hardware: Hardware,
) -> dict[str, Layer]:
    """The entries for a product's nodes, wherever `layers` does not yet say what it runs in."""
    actual = _actual_layer(product, chosen, requested, hardware)
    if not actual or requested.of(product) == INT4:
        return {}
    weights = product.inputs[1].op
    if isinstance(weights, Decode) and requested.of(product) not in BYTES:
        rounds = ", and lets its input be rounded to 8" * weights.format.int8_activations
        actual = replace(actual, reason=f"it keeps weights of {weights.format.bits} bits{rounds}")
    has_only_narrow_weights = requested.of(product) in BYTES and product in chosen.products
    if has_only_narrow_weights and not quantized_in(product):
        return {node: actual for node in product.nodes if node not in layers}
    asked = {node: layers[node].precision for node in product.nodes if node in layers}
    if product not in chosen.products and set(asked.values()) - {actual.precision}:
        log.warning("%s stays in %s: %s", next(iter(asked)), actual.precision, actual.reason)
    return {node: actual for node in product.nodes if asked.get(node) != actual.precision}


def _actual_layer(
    product: Value, chosen: HalfPrecisionChoice, requested: RequestedPrecisions, hardware: Hardware
) -> Layer | None:
    dtype = product.inputs[0].dtype
    if dtype.itemsize == 1:
        return Layer("fp8" if is_float(dtype) else "int8", CAME_QUANTIZED)
    if not (precision := chosen.products.get(product)):
        own = next((name for name in HALVES if TYPES[name] == dtype), None)
        return Layer(own, "the model has it so") if own else None
    if quantized := quantized_in(product):
        return Layer(precision, hardware.refusal_reason(product, quantized, requested.otherwise))
    return layer_in(precision, hardware)
