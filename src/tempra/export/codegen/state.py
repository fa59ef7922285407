"""The inputs and outputs that a `TempraState` keeps, and their shapes before its first run."""

from __future__ import annotations

from typing import Any

from tempra.errors import InputError, ShapeError
from tempra.export.codegen.function import CFunction, Numbering, applied
from tempra.export.codegen.syntax import CFile, string
from tempra.program.records import CAPACITY, Program
from tempra.runtime.state.groups import groups_of


def state_fields(file: CFile, program: Program, symbols: Numbering[str]) -> dict[str, Any]:
    """Those of the `TempraProgram`. A model that can have no state is exported with the reason."""
    fields: dict[str, Any] = {"capacity_symbol": symbols[CAPACITY.name]}
    try:
        groups = groups_of(program, ())
    except InputError as error:
        return fields | {"why_no_state": string(str(error))}
    except ShapeError as error:
        hint = "build the engine with a fixed size for it in input_shapes"
        return fields | {"why_no_state": string(f"{error.message}\n  {hint}")}

    members = [(x, *ports) for x in groups for ports in zip(x.inputs, x.outputs, strict=True)]
    f = CFunction("first_state_shapes", symbols, "int64_t *shapes")
    for number, dim in enumerate(dim for group, _, _ in members for dim in group.first_shape):
        size = dim if isinstance(dim, int) else applied("symbol", symbols[dim or CAPACITY.name])
        f.line(f"shapes[{number}] = (int64_t){size};")
    file.add(str(f))
    pairs = [
        {
            "input": past,
            "output": present,
            "axis": -1 if group.axis is None else group.axis,
            "updated_axis": -1 if group.updated_axis is None else group.updated_axis,
            "is_cache": group.is_cache,
            "needs_capacity": group.is_cache or None in group.first_shape,
        }
        for group, past, present in members
    ]
    return fields | {
        "pair_count": len(pairs),
        "pairs": file.table("TempraPair", "pairs", pairs),
        "first_state_shapes": f.name,
    }
