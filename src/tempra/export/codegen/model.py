"""All the generated files of an export: each target's program, and the model that lists them."""

from __future__ import annotations

from collections.abc import Sequence

from tempra._version import __version__
from tempra.backends.cpu.llvm.objects import compile_object
from tempra.backends.cpu.machines import BASELINES, machine_of
from tempra.backends.cpu.thread_pool import pool_module
from tempra.export.codegen.program import program_source, program_symbol
from tempra.export.codegen.syntax import CFile, string
from tempra.export.weights import WeightsFile
from tempra.program.engine_file import EngineFile
from tempra.program.records import Program, Target


def generated_files(
    model: str, engine: EngineFile, programs: Sequence[Program], weights: WeightsFile
) -> dict[str, bytes]:
    """By path. CMake builds the folder "cuda", and the one for its compiler's architecture."""
    files: dict[str, bytes] = {}
    for program in programs:
        folder, own = _folder_for(program.target), dict[str, bytes]()
        source = program_source(model, engine, program, weights, own)
        own[f"{program.target.name}.c"] = source.encode()
        if machine := BASELINES.get(folder):
            own["thread_pool.o"] = compile_object(pool_module(machine, "tempra_pool"), machine)
        files |= {f"{folder}/{name}": contents for name, contents in own.items()}
    return files | {"model.c": _model_source(model, programs, weights).encode()}


def _folder_for(target: Target) -> str:
    return machine_of(target).architecture if target.device == "cpu" else target.device


def _model_source(model: str, programs: Sequence[Program], weights: WeightsFile) -> str:
    file, rows = CFile(), []
    file.add(f'#include "{model}.h"')
    for program in sorted(programs, key=_preference, reverse=True):
        symbol, folder = program_symbol(model, program), _folder_for(program.target)
        file.add(f"extern const TempraProgram {symbol};")
        row = f"    &{symbol},"
        rows += [f"#ifdef __{folder}__", row, "#endif"] if folder in BASELINES else [row]
    file.add(
        "\n".join(["static const TempraProgram *const programs[] = {", *rows, "    NULL,\n};"])
    )
    fields = {
        "release": string(__version__),
        "weights_bytes": weights.size,
        "weights_checksum": f"{weights.checksum():#x}u",
        "programs": "programs",
    }
    file.structure("static const TempraModel model", fields)
    file.add(f"const TempraModel *{model}(void) {{ return &model; }}")
    return str(file)


def _preference(program: Program) -> tuple[bool, int]:
    """A GPU comes first, and then the processor's target that asks the most of it."""
    return program.target.device == "cuda", len(program.target.features)
