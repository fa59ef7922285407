"""Operators whose results have as many elements as the data decides."""

from __future__ import annotations

from tempra.errors import ShapeError
from tempra.graph import serial
from tempra.graph.value import Value
from tempra.importer.flow.loops import scan_rows
from tempra.importer.registry import importer
from tempra.importer.standard.math.ordering import running
from tempra.importer.standard.tensor.indexing import gather_elements
from tempra.symbolic import dims
from tempra.symbolic.dims import Dim
from tempra.symbolic.dtypes import BOOL, F32, I32, I64


@importer("NonZero", since=9)
def non_zero(x: Value) -> Value:
    found = where_true(x.cast(BOOL))
    if not x.rank:
        return found.like(0).broadcast_to(0, found.size)
    first, *others = _coordinates(found, x)
    return first.stacked(0, *others)


@importer("Compress", since=9)
def compress(x: Value, condition: Value, *, axis: int | None = None) -> Value:
    x, axis = (x.reshape(x.size), 0) if axis is None else (x, x.axis(axis))
    return x.gather(axis, where_true(condition))


@importer("Unique", since=11)
def unique(x: Value, *, axis: int | None = None, sorted: int = 1) -> list[Value]:
    """The distinct slices, their first indices, the inverse mapping, and their counts."""
    x, axis = (x.reshape(x.size), 0) if axis is None else (x, x.axis(axis))
    slices, count = x.moved(axis, 0), x.shape[axis]
    rows = slices.reshape(count, dims.product(slices.shape[1:]))
    order = _in_lexical_order(rows)
    ranks = x.graph.iota(count)
    here, before = (_at(rows, _at(order, at)) for at in (ranks, (ranks - 1).map("max", 0)))
    are_same = here.map("eq", before).map("or", ~here.map("eq", here) & ~before.map("eq", before))
    is_new = (~are_same).reduce("max", [1]).reshape(count).map("or", ranks.map("eq", 0))
    starts = where_true(is_new)
    ends = starts.concat(0, x.graph.dimensions((count,))).slice(0, 1, starts.size)
    first, counts = _at(order, starts), ends - starts
    which = _put(running(is_new.cast(I64), "add", 0) - 1, order, count)
    if not sorted:
        seen = _order(first)
        first, counts = _at(first, seen), _at(counts, seen)
        which = _at(_put(x.graph.iota(seen.size), seen, seen.size), which)
    return [x.gather(axis, first), first, which, counts]


@importer("NonMaxSuppression", since=10)
def non_max_suppression(
    boxes: Value,
    scores: Value,
    most: Value | None = None,
    overlap: Value | None = None,
    least_score: Value | None = None,
    *,
    center_point_box: int = 0,
) -> Value:
    """Each row of the result holds the index of an image, a class and a box."""
    limit = 0 if most is None else dims.maximum(boxes.graph.sizes(most.reshape())[0], 0)
    chosen = suppressed(corners(boxes, bool(center_point_box)), scores, limit, overlap, least_score)
    found = where_true(chosen > -1)
    image, kind, _ = _coordinates(found, chosen)
    return image.stacked(1, kind, _at(chosen.reshape(chosen.size), found))


def corners(boxes: Value, are_centred: bool) -> Value:
    """The low corner and the high one, from any two opposite ones or from centre and size."""
    if boxes.rank != 3:
        raise ShapeError(f"boxes must be [images, boxes, 4], not {boxes.type}")
    boxes = boxes.reshape(*boxes.shape[:2], 4).cast(F32)
    a, b = boxes.slice(2, 0, 2), boxes.slice(2, 2, 2)
    low, high = (a - b / 2, a + b / 2) if are_centred else (a.map("min", b), a.map("max", b))
    return low.concat(2, high)


def suppressed(
    boxes: Value, scores: Value, limit: Dim, overlap: Value | None, least_score: Value | None
) -> Value:
    """For each image and class, the numbers of the boxes that stay, best first and then -1."""
    graph, message = boxes.graph, "boxes of {} do not fit scores of {}"
    graph.require(int(scores.rank == 3), message, boxes.shape, scores.shape)
    images, classes, count = scores.shape
    graph.require_equal(boxes.shape[:2], (images, count), message, boxes.shape, scores.shape)
    candidates = count
    if least_score is not None:  # Few boxes pass the threshold, and only those need sorting.
        passes = scores > least_score.reshape().cast(scores.dtype)
        most = passes.cast(I64).reduce("add", [2]).reduce("max", [0, 1]).map("max", 0)
        candidates, scores = _count(most, count), passes.select(scores, -float("inf"))
    rows = scores.reshape(images * classes, count).apply(serial.Order(candidates, descending=True))
    order = rows.reshape(images, classes, candidates)
    if least_score is not None:
        order = gather_elements(passes, order, axis=2).select(order, -1)
    allowed = boxes.like(0) if overlap is None else overlap.reshape().cast(F32)
    return boxes.apply(serial.Suppress(dims.minimum(limit, candidates)), order, allowed)


def where_true(truths: Value) -> Value:
    """The places of the true elements, counted through the whole tensor."""
    flat = truths.reshape(truths.size)
    count = _count(flat.cast(I64).reduce("add", [0]), flat.size)
    ones = flat.cast(I32 if dims.at_most(flat.size, 2**31 - 1) else I64)
    places = flat.select(running(ones, "add", 0) - 1, -1).cast(I64)
    return _put(flat.graph.iota(flat.size), places, count)


def _count(number: Value, most: Dim) -> Dim:
    number.name = number.name or "count"
    usual = max(dims.typical(most) // 8, 1)
    return number.graph.sizes(number, 0, dims.bounds(most)[1], usual)[0]


def _coordinates(flat: Value, x: Value) -> list[Value]:
    """With one division for each axis but the first, since processors divide integers slowly."""
    later: list[Value] = []
    for size in reversed(x.shape[1:]):
        quotient = flat / dims.maximum(size, 1)
        flat, later = quotient, [flat - quotient * size, *later]
    return [flat, *later]


def _in_lexical_order(rows: Value) -> Value:
    """A stable sort by each column in turn, from the last."""
    if rows.shape[1] == 1:
        return _order(rows.reshape(rows.size))
    start, columns = rows.graph.iota(rows.shape[0]), rows.transpose(1, 0).flipped(0)
    return scan_rows([start], [columns], lambda at, column: [_at(at, _order(_at(column, at)))])[0]


def _order(vector: Value) -> Value:
    return vector.reshape(1, vector.size).apply(serial.Order(vector.size)).reshape(vector.size)


def _at(x: Value, indices: Value) -> Value:
    return x.gather(0, indices)


def _put(values: Value, places: Value, size: Dim) -> Value:
    zeros = values.like(0).broadcast_to(size, 1)
    return zeros.apply(serial.Scatter(), places, values.reshape(values.size, 1)).reshape(size)
