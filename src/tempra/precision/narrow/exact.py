"""Keep float32 weights in 16 bits where that changes no value.

Most language models are trained in 16 bits and exported in 32. A product of a few rows takes as
long as reading its weights, so it then takes half the time.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from tempra.graph import primitives as p
from tempra.graph.graph import Graph, ancestors
from tempra.precision.formats import BF16
from tempra.precision.quantizer import products_of
from tempra.program.engine_file import Durable
from tempra.symbolic import dims
from tempra.symbolic.dtypes import F16, F32, Array, DType

FEW_ROWS = 4
LEAST_ELEMENTS = 2**16  # A smaller matrix gains little, and may be exact only as a placeholder.
_SAMPLE = 256  # elements, which are enough to turn down most weights
_REARRANGES = (*p.VIEWS, p.Concat)


def exact_types(
    stages: Iterable[Graph], weights: Mapping[str, Array], is_decoder: bool
) -> dict[str, DType]:
    """For the weights of products of a few rows, a type of 16 bits that holds them exactly.

    A decoder's products have few rows in most runs, even if it is tuned for its prompts.
    All get the same type, since weights that are joined are stored in one of theirs.
    """
    found, pinned = dict[str, None](), set[str]()
    for stage in stages:
        pinned |= stage.pinned
        for product in (x for x in products_of(stage) if isinstance(x.op, p.MatMul)):
            if is_decoder or dims.typical(dims.product(product.shape[:-1])) <= FEW_ROWS:
                parts = ancestors(
                    product.inputs[1:], lambda x: not isinstance(x.op, (p.Weight, *_REARRANGES))
                )
                found |= {x.op.name: None for x in parts if isinstance(x.op, p.Weight)}
    wide = {name: weights[name] for name in found if name not in pinned}
    wide = {name: x for name, x in wide.items() if x.dtype == F32 and x.size >= LEAST_ELEMENTS}
    choices = (
        {name: dtype for name, x in wide.items() if _fits(x, dtype)} for dtype in (BF16, F16)
    )
    return max(choices, key=lambda types: sum(wide[name].size for name in types))


def widened_for(durable: Durable, new: Mapping[str, Array]) -> Durable:
    """The same, or if 16 bits cannot hold some new weight, with all such weights in float32."""
    exact, weights = durable.settings.exact_weights, durable.weights
    if all(_fits(new[name], weights[name].dtype) for name in exact if name in new):
        return durable
    wide = {name: weights[name].astype(F32) for name in exact}
    settings = replace(durable.settings, exact_weights=())
    return replace(durable, weights={**weights, **wide}, settings=settings)


def _fits(weight: Array, dtype: DType) -> bool:
    flat = weight.reshape(-1)
    with np.errstate(over="ignore", invalid="ignore"):
        return all(np.array_equal(x.astype(dtype).astype(F32), x) for x in (flat[:_SAMPLE], flat))
