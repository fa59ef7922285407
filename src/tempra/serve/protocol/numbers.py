"""Tensors as lists of numbers, converted in slices of about a millisecond.

JSON libraries hold the GIL, so one call on a large tensor would stop the event loop even from
another thread. It would also make a Python object for every element at once.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from pydantic_core import from_json, to_json

from tempra.errors import InputError, ShapeError
from tempra.serve.protocol.signature import DATATYPES

SLICE_BYTES = 2**15
SLICE_NUMBERS = 2**13

_BRACKETS_TO_SPACES = bytes.maketrans(b"[]", b"  ")
_NOT_PUNCTUATION = bytes(set(range(256)) - set(b"[],"))
_ALLOWED_TYPES: dict[str, set[type]] = {"b": {bool}, "i": {int}, "u": {int}}


def check_json_length(name: str, text: memoryview, shape: Sequence[int]) -> None:
    """Refuse a shape that the text cannot fill, before memory is set aside for it."""
    if 2 * math.prod(shape) > len(text):
        raise ShapeError(f"input {name!r} has shape {shape}, but its data has too few numbers")


def read_json(name: str, text: memoryview, array: np.ndarray) -> Iterator[None]:
    """Fill the array from a list that is flat, or nested as its shape is. Yields between slices."""
    flat, filled, punctuation = array.reshape(-1), 0, bytearray()
    for number, piece in enumerate(_cut_at_commas(name, text)):
        if number:
            yield
            punctuation += b","
        punctuation += piece.translate(None, _NOT_PUNCTUATION)
        if not (spaced := piece.translate(_BRACKETS_TO_SPACES)).strip(b" \t\r\n,"):
            continue
        try:
            items = from_json(b"[%b]" % spaced)
        except ValueError as error:
            reason = str(error).partition(" at line")[0]
            raise InputError(
                f"the data of input {name!r} is not a list of numbers: {reason}"
            ) from None
        if filled + len(items) <= flat.size:
            flat[filled : filled + len(items)] = converted(name, items, array.dtype)
        filled += len(items)
    if filled != flat.size:
        raise ShapeError(f"input {name!r} has shape {[*array.shape]}, but its data has [{filled}]")
    if not any(_has_nesting(punctuation, shape) for shape in (flat.shape, array.shape)):
        raise ShapeError(
            f"input {name!r} has shape {[*array.shape]}, but its data has rows of unequal length "
            "or of another shape"
        )


def converted(name: str, items: list[Any], dtype: np.dtype) -> np.ndarray:
    """NumPy alone would cut 1.5 to 1, read "1" as a number, and null as NaN."""
    if wrong := set(map(type, items)) - _ALLOWED_TYPES.get(dtype.kind, {int, float}):
        raise InputError(
            f"input {name!r} is {DATATYPES[dtype]}, but its data has a {wrong.pop().__name__}"
        )
    try:
        with np.errstate(over="raise"):
            return np.array(items, dtype)
    except (OverflowError, FloatingPointError, ValueError, TypeError) as error:
        raise InputError(f"input {name!r} does not fit {DATATYPES[dtype]}: {error}") from None


def write_json(array: np.ndarray) -> Iterator[bytes]:
    """The elements with commas between them, and no brackets."""
    flat = array.ravel()
    for start in range(0, flat.size, SLICE_NUMBERS):
        text = to_json(flat[start : start + SLICE_NUMBERS].tolist(), inf_nan_mode="constants")
        yield b"," * bool(start) + text[1:-1]


def _cut_at_commas(name: str, text: memoryview) -> Iterator[bytes]:
    """The commas at the cuts are left out."""
    while len(text) > SLICE_BYTES:
        piece, comma, _ = bytes(text[:SLICE_BYTES]).rpartition(b",")
        if not comma:
            raise InputError(f"the data of input {name!r} has {SLICE_BYTES} bytes with no comma")
        yield piece
        text = text[len(piece) + 1 :]
    yield bytes(text)


def _has_nesting(punctuation: bytearray, shape: Sequence[int]) -> bool:
    """Whether these are the brackets and commas of nested lists of that shape."""
    expected = b""
    for size in reversed(shape):
        if size * (len(expected) + 1) > len(punctuation):
            return False
        expected = b"[%b%b]" % ((expected + b",") * (size - 1), expected) if size else b"[]"
    return expected == punctuation
