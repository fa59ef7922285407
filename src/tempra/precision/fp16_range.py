"""Find what would leave the range of FP16, and record in the settings that it stays wider.

Only a first build looks. A rebuild follows the record, since its weights may be stripped.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from tempra.graph import primitives as p
from tempra.graph.graph import ancestors
from tempra.graph.value import Value
from tempra.passes.staging import Staged
from tempra.precision.formats import BYTES, INT4
from tempra.precision.half_precision import factors_of, read_by
from tempra.precision.magnitudes import estimate_magnitudes
from tempra.precision.operands import quantized_in
from tempra.precision.overrides import OVERRIDDEN, RequestedPrecisions
from tempra.precision.quantizer import products_of
from tempra.precision.weights import SMALLEST_FP16, overflows_fp16, underflows_fp16
from tempra.program.settings import BuildSettings, Layer
from tempra.symbolic.dtypes import F16, F32

# Trained transformers have outliers: the largest element of FLAN-T5's residual stream is over 2,000
# times its estimate. Storing a tensor in FP32 costs little, so its headroom is a factor of 4,096.
LARGEST_STORED = 2.0**4
# Multiplying in TF32 takes twice as long, so an operand's headroom is only a factor of 32.
LARGEST_OPERAND = 2.0**11
_ADDS_OR_PICKS = ("add", "sub", "min", "max", "select")


def kept_within_range(model: Staged, settings: BuildSettings) -> BuildSettings:
    """The settings, with the weights, results and products that FP16 is too narrow for."""
    requested = RequestedPrecisions.of_build(settings)
    products = [x for stage in model.stages for x in products_of(stage)]
    if not settings.has_fp16 and all(x.dtype != F16 for x in products):
        return settings
    sizes = {x: rms for stage in model.stages for x, rms in estimate_magnitudes(stage).items()}
    weights = {
        x: stage.weights[x.op.name]
        for stage in model.stages
        for x in stage
        if isinstance(x.op, p.Weight) and x.dtype == F32
    }
    large = [x for x, array in weights.items() if overflows_fp16(array)]
    small = [x for x, array in weights.items() if underflows_fp16(array)]
    layers = dict(settings.layers)
    for product in filter(lambda x: _multiplies_in_fp16(x, requested), products):
        recorded = (layers[node].reason for node in product.nodes if node in layers)
        is_overridden = any(reason.startswith(OVERRIDDEN) for reason in recorded)
        layer = _layer_for_weights(product, large, small)
        if not layer and not is_overridden:
            layer = _layer_for_operands(product, sizes)
        if layer:
            layers |= dict.fromkeys(product.nodes, layer)
    return replace(
        settings,
        layers=layers,
        wide_results=tuple(sorted({node for x in _wide_results(sizes) for node in x.nodes})),
        wide_weights=tuple(sorted({x.name for x in large})),
    )


def _multiplies_in_fp16(product: Value, requested: RequestedPrecisions) -> bool:
    dtype = product.inputs[0].dtype
    if quantized_in(product) or requested.of(product) in BYTES:
        return False
    if dtype == F16:
        return requested.of_nodes(product) in (None, "fp16", INT4)
    return dtype == F32 and requested.float_of(product) == "fp16"


def _layer_for_weights(
    product: Value, large: Collection[Value], small: Collection[Value]
) -> Layer | None:
    read = read_by([product])
    behind = {*read, *ancestors(x for x in factors_of(product) if x.is_constant)}
    if weight := next((x for x in large if x in behind), None):
        return Layer("fp32", f"its weight {weight.name!r} has values beyond the range of fp16")
    if weight := next((x for x in small if x in read), None):
        return Layer("tf32", f"its weight {weight.name!r} has values too small for fp16")
    return None


def _layer_for_operands(product: Value, sizes: Mapping[Value, float]) -> Layer | None:
    """Weights that are merely large are known exactly, and so need no headroom."""
    for x in (x for x in factors_of(product) if x in sizes):
        is_large = sizes[x] > LARGEST_OPERAND and not x.is_constant
        is_small = 0 < sizes[x] < SMALLEST_FP16 and not (x.is_constant and x.dtype == F16)
        if is_large or is_small:
            size = "large" if is_large else "small"
            return Layer("tf32", f"an operand is likely to be too {size} for fp16")
    return None


def _wide_results(sizes: Mapping[Value, float]) -> Iterator[Value]:
    computed = {x: rms for x, rms in sizes.items() if not x.is_constant and x.dtype in (F16, F32)}
    for value in (x for x, rms in computed.items() if rms > LARGEST_STORED):
        yield value
        if value.is_map("add"):  # Any branch of a residual stream may bring the outliers.
            yield from (x for x in value.inputs if isinstance(x.op, p.PRODUCTS))
    # A small value's digits do not matter if it only joins larger ones, as a class token does.
    needed: set[Value] = set()
    for value in reversed([x for x, rms in computed.items() if 0 < rms < SMALLEST_FP16]):
        if value.is_output or any(user in needed or not _keeps_scale(user) for user in value.users):
            needed.add(value)
    yield from needed


def _keeps_scale(x: Value) -> bool:
    """Whether it only moves, adds or picks elements, and so cannot magnify a rounding error."""
    is_move = isinstance(x.op, (*p.VIEWS, p.Concat, p.Pad, p.Update, p.Gather))
    return is_move or any(map(x.is_map, _ADDS_OR_PICKS))
