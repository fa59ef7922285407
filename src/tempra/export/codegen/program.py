"""One target's program as a C file that defines a `TempraProgram`."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Collection, MutableMapping, Sequence
from typing import Any

from tempra.api.summary import summarize
from tempra.export.codegen.buffers import BufferLayout
from tempra.export.codegen.function import CFunction, Numbering, applied
from tempra.export.codegen.kernels import write_kernels
from tempra.export.codegen.script import ScriptWriter
from tempra.export.codegen.stages import ProgramNumbers, has_fixed_rank, port_fields, write_stage
from tempra.export.codegen.state import state_fields
from tempra.export.codegen.syntax import INT64_MAX, CFile, string
from tempra.export.weights import WeightsFile
from tempra.program.control import symbols_in
from tempra.program.engine_file import EngineFile
from tempra.program.records import Port, Program


def program_symbol(model: str, program: Program) -> str:
    return f"{model}_for_{program.target.name}"


def program_source(
    model: str,
    engine: EngineFile,
    program: Program,
    weights: WeightsFile,
    binaries: MutableMapping[str, bytes],
) -> str:
    """The program's constants are added to `weights`, and its kernels' files to `binaries`."""
    file, layout = CFile(), BufferLayout(program)
    symbols = Numbering[str]({name: n for n, name in enumerate(program.profiles[0])})
    numbers = ProgramNumbers(symbols, Numbering(), Numbering())
    stages = [
        write_stage(file, f"stage{number}", stage, numbers)
        for number, stage in enumerate((*program.stages, *layout.preparing))
    ]
    file_offset = functools.partial(weights.offset_of, program)
    buffers = [layout.fields(buffer, file_offset) for buffer in numbers.buffers]
    fields = {
        "target": string(program.target.name),
        "driver": f"&tempra_{program.target.device}_driver",
        "features": file.table(
            "const char *", "features", [*map(string, program.target.features), "NULL"]
        ),
        **_ports(file, program, symbols),
        **_profiles(file, engine, program),
        **_faults(file, program, symbols),
        **_script(file, program, symbols),
        **state_fields(file, program, symbols),
        "kernel_count": len(numbers.kernels),
        "kernels": write_kernels(file, program, numbers.kernels, model, binaries),
        "buffer_count": len(buffers),
        "buffers": file.table("TempraBuffer", "buffers", buffers),
        "resident_bytes": layout.resident_bytes,
        "persistent_bytes": layout.persistent_bytes,
        "stage_count": len(stages),
        "preparing_count": len(layout.preparing),
        "stages": file.table("TempraStage", "stages", stages),
        "symbol_count": len(symbols),
        "symbol_names": file.table("const char *", "symbol_names", map(string, symbols)),
    }
    file.structure(f"const TempraProgram {program_symbol(model, program)}", fields)
    return str(file)


def _ports(file: CFile, program: Program, symbols: Numbering[str]) -> dict[str, Any]:
    f = CFunction("output_shapes", symbols, "int64_t *shapes")
    if not program.script:
        f.line("TRY(stage0_guards(context));")
    known = symbols_in(*(port.shape for port in program.inputs))
    ranked = filter(has_fixed_rank, program.outputs)
    for number, dim in enumerate(dim for port in ranked for dim in port.shape):
        f.line(f"shapes[{number}] = {f.word(dim) if symbols_in(dim) <= known else -1};")
    file.add(str(f))

    axes = (dim for port in program.inputs for dim in port.shape)
    input_symbols = (-1 if isinstance(dim, int) else symbols[str(dim)] for dim in axes)
    labels = (string(repr(port.buffer.name)) for port in (*program.inputs, *program.outputs))

    def table(name: str, ports: Sequence[Port], kept: Collection[str]) -> str:
        rows = (port_fields(x) | {"is_state": x.buffer.name in kept} for x in ports)
        return file.table("TempraPort", name, rows)

    return {
        "input_count": len(program.inputs),
        "output_count": len(program.outputs),
        "inputs": table("inputs", program.inputs, program.state),
        "outputs": table("outputs", program.outputs, program.state.values()),
        "labels": file.table("const char *", "labels", labels),
        "input_symbols": file.table("int32_t", "input_symbols", input_symbols),
        "output_shapes": f.name,
    }


def _profiles(file: CFile, engine: EngineFile, program: Program) -> dict[str, Any]:
    spans = (profile[name] for profile in program.profiles for name in program.profiles[0])
    ranges = [(low, INT64_MAX if high is None else min(high, INT64_MAX)) for low, _, high in spans]
    summaries, per_thread = [], []
    for number in range(len(program.profiles)):
        one, two = (summarize(engine, program, number, threads=threads) for threads in (1, 2))
        changed = {"engine_name": string(one.engine_name), "is_refittable": False}
        summaries.append(dataclasses.asdict(one) | changed)
        per_thread.append(
            two.profile_device_memory_size_in_bytes - one.profile_device_memory_size_in_bytes
        )
    return {
        "ranged_count": len(program.profiles[0]),
        "profile_count": len(program.profiles),
        "ranges": file.table("TempraRange", "ranges", ranges),
        "summaries": file.table("TempraSummary", "summaries", summaries),
        "bytes_per_thread": file.table("int64_t", "bytes_per_thread", per_thread),
    }


def _faults(file: CFile, program: Program, symbols: Numbering[str]) -> dict[str, Any]:
    f = CFunction("report_fault", symbols, "int64_t code", "int64_t value")
    for code, fault in enumerate(program.code.faults, 1):
        with f.block(f"if (code == {code})"):
            values = {"value": "value", "limit": f.size(fault.limit)}
            message = f.message(fault.node, fault.message, values)
            f.line(f"return {applied('report', 'TEMPRA_ERROR_INPUT', *message)};")
    file.add(str(f))
    return {"fault_count": len(program.code.faults), "report_fault": f.name}


def _script(file: CFile, program: Program, symbols: Numbering[str]) -> dict[str, Any]:
    if not (script := program.script):
        return {}
    writer = ScriptWriter(program, symbols)
    writer.block(script)
    file.add(str(writer.function))
    port_slots = [writer.slots[slot] for slot in (*script.parameters, *script.results)]
    return {
        "script": writer.function.name,
        "slot_count": len(writer.slots),
        "port_slots": file.table("int32_t", "port_slots", port_slots),
        "plugin_count": len(writer.plugins),
        "plugins": file.table("TempraPluginNode", "plugins", writer.plugins),
        "generator_count": len(writer.generators),
        "generators": file.table("TempraGenerator", "generators", writer.generators),
    }
