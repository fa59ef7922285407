"""Products that make angles of positions, as in rotary embeddings and Fourier features.

An angle of hundreds of radians keeps no digit after the point in 16 bits, so they stay in FP32.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tempra.graph import primitives as p
from tempra.graph.graph import Graph
from tempra.graph.value import Value
from tempra.passes.staging import Staged
from tempra.program.settings import BuildSettings, Layer
from tempra.symbolic.dtypes import F32

_PASSES_ON = (*p.POINTWISE, *p.VIEWS, p.Concat, p.Pad, p.Gather)
_LAYER = Layer("fp32", "its results are angles, which need the digits")


def with_exact_angles(model: Staged, settings: BuildSettings) -> BuildSettings:
    """An override of such a product still holds."""
    if settings.precision == "fp32":
        return settings
    nodes = (node for stage in model.stages for x in _angle_products(stage) for node in x.nodes)
    return replace(settings, layers={**dict.fromkeys(nodes, _LAYER), **settings.layers})


def _angle_products(graph: Graph) -> Iterator[Value]:
    """Those between the inputs and a sine. After other products, a sine is just an activation."""
    values, angles, features = list(graph), set[Value](), set[Value]()
    for x in reversed(values):
        passes_on = x in angles and isinstance(x.op, _PASSES_ON)
        if passes_on or any(map(x.is_map, ("sin", "cos", "tan"))):
            angles.update(x.inputs)
    for x in values:
        is_product = isinstance(x.op, p.PRODUCTS) and not x.is_constant
        if not features.isdisjoint(x.inputs):
            features.add(x)
        elif is_product and x in angles and x.dtype == F32:
            yield x
        elif is_product:
            features.add(x)
