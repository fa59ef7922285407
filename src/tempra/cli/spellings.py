"""Shapes, profiles and NAME=VALUE pairs, as the command line spells them.

A tensor's name may hold colons, commas and equals signs, so it is recognized, not split off.
"""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from tempra.errors import InputError, choose_from
from tempra.tools.feeds import bind_shape
from tempra.tools.models import Model

Shape = tuple[int | None, ...]

_SIZE = r"(?:-?\d{1,18}|any)"
_SHAPE = rf"(?:\[\s*(?:{_SIZE}\s*(?:,\s*{_SIZE}\s*)*)?\]|{_SIZE}(?:[xX×]{_SIZE})*|scalar)"  # noqa: RUF001
_VALUE = rf"\s*(?P<sign>[=:])\s*(?P<shapes>{_SHAPE}(?::{_SHAPE}:{_SHAPE})?)\s*(?:,\s*|$)"
_FORMS = {
    "--range": "write NAME=MIN:OPT:MAX for a dimension or NAME:MIN:OPT:MAX for an input, "
    "as in batch=1:8:64,x:1x3:8x3:64x3",
    "--shapes": "write NAME:SHAPE or NAME=SIZE, as in x:1x3x224x224,y:[1,8],batch=4",
}


def parse_range(text: str, model: Model) -> dict[str, Any]:
    """One profile, as `tempra.build` takes it."""
    profile: dict[str, Any] = {}
    for name, is_dimension, shapes in _entries(text, model, "--range"):
        if name in profile:
            raise InputError(
                f"{name!r} appears twice in one --range", hint="repeat --range for a second profile"
            )
        three = shapes * (3 // len(shapes))
        profile[name] = tuple(shape[0] for shape in three) if is_dimension else three
    return profile


def parse_shapes(texts: Sequence[str], model: Model) -> dict[str, int]:
    """The size of each free dimension that is mentioned."""
    sizes, shared = dict[str, int](), dict[str, int]()
    for text in texts:
        for name, is_dimension, (first, *others) in _entries(text, model, "--shapes"):
            if others:
                raise InputError(
                    f"--shapes takes one size of {name!r}", hint="use --range for three"
                )
            shape = [-1 if size is None else size for size in first]
            if is_dimension:
                shared |= dict.fromkeys(model.namesakes(name), shape[0])
            else:
                bind_shape(sizes, model.inputs[name], shape)
            if is_dimension and (shape[0] < 0 or sizes.setdefault(name, shape[0]) != shape[0]):
                raise InputError(
                    f"--shapes cannot give {name} the size {shape[0]}", hint=f"it has {sizes}"
                )
    return shared | sizes


def parse_tolerances(
    texts: Sequence[str], outputs: Collection[str], flag: str
) -> dict[str | None, float]:
    tolerances: dict[str | None, float] = {}
    for text in texts:
        name, sign, number = text.rpartition("=")
        if sign and name not in outputs:
            raise InputError(
                f"{flag}: there is no output {name!r}", hint=choose_from(name, outputs)
            )
        try:
            tolerances[name if sign else None] = value = float(number)
        except ValueError:
            value = math.nan
        if not 0 <= value < math.inf:
            raise InputError(f"cannot read {text!r} in {flag}", hint="write 1e-3 or NAME=1e-3")
    return tolerances


def parse_overrides(texts: Sequence[str]) -> dict[str, str]:
    pairs = [text.rpartition("=") for text in texts]
    if wrong := [precision for pattern, _, precision in pairs if not pattern]:
        raise InputError(
            f"cannot read {wrong[0]!r} in --override", hint="write PATTERN=TYPE, as in Conv=fp32"
        )
    return {pattern: precision for pattern, _, precision in pairs}


def parse_state(texts: Sequence[str]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for text in texts:
        name, _, output = map(str.strip, text.partition("="))
        if not name or not output:
            raise InputError(
                f"cannot read {text!r} in --state", hint="write INPUT=OUTPUT, as in h=h_next"
            )
        if pairs.setdefault(name, output) != output:
            raise InputError(f"--state gives input {name!r} twice")
    return pairs


def parse_input_shapes(texts: Sequence[str]) -> dict[str, list[int | str | None]]:
    """Each size is a number, the name of a dimension, or "any"."""
    shapes = {}
    for text in texts:
        if not (parts := re.fullmatch(r"(.+)[:=]\s*\[([^\[\]]*)\]\s*", text)):
            raise InputError(
                f"cannot read {text!r} in --input-shape", hint="write x:[batch,3,any,any]"
            )
        sizes = parts[2].replace(",", " ").split()
        shapes[parts[1]] = [
            None if x in ("any", "-1") else int(x) if x.isdecimal() else x for x in sizes
        ]
    return shapes


def named_file(text: str, names: Collection[str]) -> tuple[str | None, str]:
    """NAME=FILE, or a bare FILE."""
    for name in sorted(names, key=len, reverse=True):
        if text.startswith(f"{name}="):
            return name, text[len(name) + 1 :]
    return None, text


def _entries(text: str, model: Model, flag: str) -> Iterator[tuple[str, bool, list[Shape]]]:
    """Each name, whether it is a dimension's or else an input's, and its one or three shapes."""
    names = sorted({*model.dimensions, *model.inputs}, key=len, reverse=True)
    known = "|".join(map(re.escape, names)) or "(?!)"
    rest = text.strip()
    while rest:
        entry = re.match(rf"(?P<quote>['\"]?)(?P<name>{known})(?P=quote){_VALUE}", rest)
        if entry is None:
            other = re.match(rf"['\"]?(?P<name>[^,]+?)['\"]?{_VALUE}", rest)
            if other is None or re.match(rf"(?:{known})[=:]", rest):
                raise InputError(f"cannot read {rest!r} in {flag}", hint=_FORMS[flag])
            raise InputError(
                f"{flag}: the model has no free dimension or input {other['name']!r}",
                hint=choose_from(other["name"], names),
            )
        name, rest = entry["name"], rest[entry.end() :]
        shapes = [
            tuple(None if size == "any" else int(size) for size in re.findall(_SIZE, shape))
            for shape in entry["shapes"].split(":")
        ]
        is_dimension = name not in model.inputs or (
            name in model.dimensions and entry["sign"] == "="
        )
        if is_dimension and any(len(shape) != 1 for shape in shapes):
            raise InputError(f"{name} is a dimension, and takes no shape", hint=_FORMS[flag])
        yield name, is_dimension, shapes
