"""TensorRT's standard plugins for non-maximum suppression, as Tempra's own operations.

Each gives a count, and then boxes, scores and classes, best first and padded to a fixed length.
"""

# ruff: noqa: N803 - parameters are named as the attributes are

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from tempra.errors import ModelError, ShapeError
from tempra.graph import serial
from tempra.graph.value import Value
from tempra.importer.plugins.lookup import standard_plugin
from tempra.importer.registry import one_of
from tempra.importer.standard.math.ordering import along_rows
from tempra.importer.standard.tensor.indexing import gather_elements, positions
from tempra.importer.standard.tensor.selection import corners
from tempra.symbolic import dims
from tempra.symbolic.dims import Dim
from tempra.symbolic.dtypes import F32, I32, I64

# On a desktop or server GPU, EfficientNMS_TRT considers this many scores of each image.
MOST_CANDIDATES = 5000


@standard_plugin("EfficientNMS_TRT")
def efficient_nms(
    boxes: Value,
    scores: Value,
    anchors: Value | None = None,
    *,
    score_threshold: float,
    iou_threshold: float,
    max_output_boxes: int,
    background_class: int = -1,
    score_activation: int = 0,
    class_agnostic: int = 0,
    box_coding: int = 0,
) -> list[Value]:
    """A score that equals its threshold passes, and an overlap that equals its own suppresses."""
    are_centred = one_of("box_coding", box_coding, {0: False, 1: True})
    boxes, scores = _checked(boxes, scores, max_output_boxes)
    graph, (images, count, classes) = boxes.graph, scores.shape
    least = _logit(score_threshold) if score_activation else score_threshold
    passes = (scores >= least) & ~positions(scores, 2).map("eq", background_class)
    flat = images, count * classes
    order, is_candidate = _best(scores.reshape(*flat), passes.reshape(*flat), MOST_CANDIDATES)
    image, box, kind = positions(order, 0), order / classes, order.map("rem", classes)
    found = _boxes_at(boxes, image, box, kind).cast(F32)
    if anchors is not None:
        priors = anchors.stretched(images, count, 4).gather(0, image, box).cast(F32)
        found = _decoded(found, priors, are_centred)
    if are_centred:
        found = corners(found, are_centred)

    groups = 1 if class_agnostic else classes
    is_member = is_candidate.unflattened(0, images, 1)
    if not class_agnostic:
        is_member &= kind.unflattened(0, images, 1).map("eq", graph.iota(classes).along(0, 2))
    ranks, most = is_member.select(positions(order, 1), -1), order.shape[1]
    allowed = graph.constant(np.nextafter(np.float32(iou_threshold), np.float32(-1)))
    limit = dims.minimum(max_output_boxes, most)
    stay = corners(found, False).apply(serial.Suppress(limit), ranks, allowed)
    stay = stay.reshape(images, groups * limit)
    rank, is_kept = _first(stay, -stay, stay >= 0, max_output_boxes)

    score = gather_elements(scores.gather(0, image, box, kind), rank, axis=1)
    score = score.map("sigmoid") if score_activation else score
    kept = found.gather(0, image, rank).cast(boxes.dtype)
    return _padded(is_kept, kept, score, gather_elements(kind, rank, axis=1).cast(I32), 0)


@standard_plugin("BatchedNMSDynamic_TRT")
def batched_nms(
    boxes: Value,
    scores: Value,
    *,
    shareLocation: int,
    backgroundLabelId: int,
    numClasses: int,
    topK: int,
    keepTopK: int,
    scoreThreshold: float,
    iouThreshold: float,
    isNormalized: int,
    clipBoxes: int = 1,
    scoreBits: int = 16,  # It lets TensorRT sort approximately. This sort is always exact.
    caffeSemantics: int = 1,
) -> list[Value]:
    """Boxes that are not normalized include their last pixel in areas, and Caffe's in overlaps."""
    boxes, scores = _checked(boxes, scores, min(topK, keepTopK))
    graph, (images, _, classes) = boxes.graph, scores.shape
    fits = dims.is_equal(classes, numClasses)
    fits *= dims.is_equal(boxes.shape[2], 1 if shareLocation else numClasses)
    message = "boxes of {} and scores of {} do not fit numClasses and shareLocation"
    graph.require(fits, message, boxes.shape, scores.shape)
    scores = scores.transpose(0, 2, 1)
    passes = (scores > scoreThreshold) & ~positions(scores, 1).map("eq", backgroundLabelId)
    order, is_candidate = _best(scores, passes, topK)
    rows, most = images * classes, order.shape[2]
    found = _boxes_at(boxes, positions(order, 0), order, positions(order, 1))
    outlines = corners(found.reshape(rows, most, 4), False)
    if not isNormalized and caffeSemantics:
        outlines += graph.constant([0, 0, 1, 1], F32)
    margin = int(not isNormalized and not caffeSemantics)
    ranks = is_candidate.select(positions(order, 2), -1).reshape(rows, 1, most)
    limit = dims.minimum(keepTopK, most)
    stay = outlines.apply(serial.Suppress(limit, margin), ranks, outlines.like(iouThreshold))
    stay = stay.reshape(images, classes, limit)
    numbers = gather_elements(order, stay.map("max", 0), axis=2)
    their_scores = gather_elements(scores, numbers, axis=2)
    flat = (x.reshape(images, classes * limit) for x in (numbers, their_scores, stay >= 0))
    numbers, their_scores, stays = flat
    place, is_kept = _first(
        positions(stays, 1).stretched(*stays.shape), their_scores, stays, keepTopK
    )

    image, box, kind = positions(place, 0), gather_elements(numbers, place, axis=1), place / limit
    kept, score = _boxes_at(boxes, image, box, kind), gather_elements(their_scores, place, axis=1)
    return _padded(
        is_kept, kept.clip(0, 1) if clipBoxes else kept, score, kind.cast(boxes.dtype), -1
    )


@standard_plugin("BatchedNMS_TRT")
@functools.wraps(batched_nms)
def batched_nms_static(*inputs: Value, **attributes: Any) -> list[Value]:
    """The count is a vector, not a column."""
    count, *others = batched_nms(*inputs, **attributes)
    return [count.without([1]), *others]


def _checked(boxes: Value, scores: Value, wanted: int) -> tuple[Value, Value]:
    """As [images, boxes, 1 or classes, 4] and [images, boxes, classes]."""
    if wanted < 1:
        raise ModelError(f"the number of boxes to keep must be positive, not {wanted}")
    if boxes.rank not in (3, 4) or scores.rank not in (3, 4):
        raise ShapeError(f"boxes of {boxes.type} and scores of {scores.type} must have rank 3 or 4")
    scores = scores.reshape(*scores.shape[:3])
    boxes = boxes.unflattened(2, 1, boxes.shape[2]) if boxes.rank == 3 else boxes
    (images, count, classes), shared = scores.shape, boxes.shape[2]
    fits = dims.product(map(dims.is_equal, boxes.shape, (images, count, shared, 4)))
    fits *= dims.is_equal(shared, 1) + dims.is_equal(shared, classes)
    fits *= dims.is_at_most(1, count * classes)
    message = "boxes of {} do not fit scores of {}, or there are none"
    boxes.graph.require(fits, message, boxes.shape, scores.shape)
    return boxes, scores


def _best(scores: Value, passes: Value, most: int) -> tuple[Value, Value]:
    """Where each row's highest scores lie, and which of those pass. Only so many are sorted."""
    number = passes.cast(I64).reduce("add", [-1]).reduce("max", range(passes.rank)).clip(1, most)
    number.name = "candidates"
    (count,) = scores.graph.sizes(number.reshape(1), 1, most, min(most, 256))
    keys = passes.select(scores, -math.inf)
    order = along_rows(keys, -1, lambda rows: rows.apply(serial.Order(count, descending=True)))
    return order, gather_elements(passes, order, axis=-1)


def _first(items: Value, keys: Value, is_valid: Value, wanted: int) -> tuple[Value, Value]:
    """From each row, the valid items with the highest keys and then zeros, and which are which."""
    count: Dim = dims.minimum(wanted, items.shape[1])
    order = is_valid.select(keys.cast(F32), -math.inf).apply(serial.Order(count, descending=True))
    valid = gather_elements(is_valid, order, axis=1)
    picked = valid.select(gather_elements(items, order, axis=1), 0)
    chosen, is_chosen = (
        x.padded(1, 0, wanted - count).reshape(items.shape[0], wanted) for x in (picked, valid)
    )
    return chosen, is_chosen


def _boxes_at(boxes: Value, image: Value, box: Value, kind: Value) -> Value:
    return boxes.gather(0, image, box, kind.map("min", boxes.shape[2] - 1))


def _decoded(deltas: Value, anchors: Value, are_centred: bool) -> Value:
    if not are_centred:
        return corners(deltas, False) + corners(anchors, False)
    centres, sizes = anchors.slice(2, 0, 2), anchors.slice(2, 2, 2)
    shifted = deltas.slice(2, 0, 2) * sizes + centres
    return shifted.concat(2, deltas.slice(2, 2, 2).map("exp") * sizes)


def _padded(is_kept: Value, boxes: Value, scores: Value, kinds: Value, no_kind: int) -> list[Value]:
    return [
        is_kept.cast(I32).reduce("add", [1]),
        is_kept.reshape(*is_kept.shape, 1).select(boxes, 0),
        is_kept.select(scores, 0),
        is_kept.select(kinds, no_kind),
    ]


def _logit(share: float) -> float:
    return -math.inf if share <= 0 else math.inf if share >= 1 else math.log(share / (1 - share))
