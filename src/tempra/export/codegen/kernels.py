"""A program's kernels as files for the linker, and the table through which C finds them."""

from __future__ import annotations

from collections.abc import Iterable, MutableMapping
from typing import Any

import xxhash

from tempra.export.codegen.syntax import CFile, string
from tempra.program.records import EntryPoint, Program


def write_kernels(
    file: CFile,
    program: Program,
    entries: Iterable[EntryPoint],
    model: str,
    binaries: MutableMapping[str, bytes],
) -> str:
    """Define the table of kernels, and add their files to `binaries` by name."""
    declarations: dict[str, None] = {}
    rows: list[dict[str, Any]] = []
    for entry in entries:
        binary = program.code.binaries[entry.binary]
        # Kernels for two targets may have one name, and two models may be linked together.
        digest = xxhash.xxh3_128_hexdigest(model.encode() + binary)
        if program.target.device == "cpu":
            # A name of the same length can replace the old one in the object file's string table.
            symbol = f"kernel_{digest}"[: len(entry.name)]
            binaries[f"{symbol}.o"] = binary.replace(entry.name.encode(), symbol.encode())
            declarations[f"TempraCpuKernel {symbol};"] = None
            rows.append({"function": symbol})
        else:
            symbol = f"kernel_{digest[:16]}"
            binaries[f"{symbol}.cubin"] = binary
            declarations[f"TEMPRA_EMBED({symbol});"] = None
            rows.append(
                {
                    "name": string(entry.name),
                    "binary": symbol,
                    "threads": entry.threads,
                    "shared_bytes": entry.shared_bytes,
                    "is_dependent_launch": entry.is_dependent_launch,
                }
            )
    file.add("\n".join(declarations))
    return file.table("TempraKernel", "kernels", rows)
