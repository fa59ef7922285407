"""A program as JSON and blobs, with no pickle: only the classes listed here can be built."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

import numpy as np

from tempra.program import control as c
from tempra.program import records as p
from tempra.program.plugin_call import Count, PluginCall, Recipe
from tempra.symbolic import dims
from tempra.symbolic.buffer import Buffer, Role
from tempra.symbolic.dtypes import named
from tempra.symbolic.scalar import Fault
from tempra.symbolic.types import Guard

_RECORDS = (
    *(dims.Symbol, dims.Call, dims.Expr, Buffer, Fault, Guard, p.Work, p.TensorLocation),
    *(p.Target, p.EntryPoint, p.TensorMap, p.Launch, p.Step, p.Code, p.Placement, p.Port, p.Stage),
    *(p.Cache, PluginCall, Recipe, Count),
    *(
        c.Block,
        c.Read,
        c.Measure,
        c.CheckGuards,
        c.Run,
        c.Repeat,
        c.Builtin,
        c.If,
        c.Loop,
        p.Program,
    ),
)
_CONSTRUCTORS: dict[str, Any] = {record.__name__: record for record in _RECORDS} | {
    "tuple": lambda *items: items,
    "dict": lambda *pairs: dict(pairs),
    "dtype": named,
    "role": Role,
    "array": lambda data, dtype, shape: np.frombuffer(data, dtype).reshape(shape),
}


def encode(program: p.Program) -> list[bytes]:
    """The first blob is a JSON table, whose rows are a constructor's name and its arguments.

    An argument `[n]` is row n, so whatever is shared is written once.
    """
    rows: dict[str, int] = {}
    blobs: list[bytes] = []

    seen: dict[Any, Any] = {}  # dimensions are interned, and share their parts many times over

    def argument(item: Any) -> Any:
        if not isinstance(item, (dims.Atom, dims.Expr)):
            return row_of(item)
        if (
            item not in seen
        ):  # Its parts come first, since they may be nested too deeply to recurse.
            for part in dims.walk(item, skip=seen.__contains__):
                seen[part] = row_of(part)
        return seen[item]

    def row_of(item: Any) -> Any:
        if item is None or isinstance(item, (str, int, float)):
            return item
        if isinstance(item, bytes):
            blobs.append(item)
            row = ["blob", len(blobs)]
        else:
            name, *parts = _taken_apart(item)
            row = [name, *map(argument, parts)]
        return [rows.setdefault(json.dumps(row, separators=(",", ":")), len(rows))]

    argument(program)
    return [f"[{','.join(rows)}]".encode(), *blobs]


def decode(blobs: Sequence[bytes]) -> p.Program:
    constructors = _CONSTRUCTORS | {"blob": blobs.__getitem__}
    built: list[Any] = []
    for name, *parts in json.loads(blobs[0]):
        built.append(constructors[name](*[built[x[0]] if type(x) is list else x for x in parts]))
    program: p.Program = built[-1]
    return program


def _taken_apart(item: Any) -> list[Any]:
    match item:
        case tuple():
            return ["tuple", *item]
        case Mapping():
            return ["dict", *item.items()]
        case np.dtype():
            return ["dtype", item.name]
        case Role():
            return ["role", item.value]
        case np.ndarray():
            return ["array", item.tobytes(), item.dtype, item.shape]
    return [type(item).__name__, *(getattr(item, field.name) for field in fields(item))]
