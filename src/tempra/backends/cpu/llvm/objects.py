"""From LLVM IR to object code. Workers import little else, so that they start quickly."""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING

import llvmlite.binding as llvm

if TYPE_CHECKING:
    from tempra.backends.cpu.machines import Machine


def compile_object(source: str, machine: Machine) -> bytes:
    return _compiled(source, machine.architecture, machine.features)


def compile_objects(
    sources: list[str], architecture: str, features: tuple[str, ...]
) -> list[bytes]:
    """A worker's job. It takes no `Machine`, whose module would import NumPy."""
    return [_compiled(source, architecture, features) for source in sources]


@cache
def _target(triple: str) -> llvm.Target:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(triple)
    if triple.startswith("x86"):
        # This pass splits vector copies. It aborts the process on one whose load was once masked.
        llvm.set_option("tempra", "--x86-disable-avoid-SFB")
    return target


def _compiled(source: str, architecture: str, features: tuple[str, ...]) -> bytes:
    triple = f"{architecture}-unknown-linux-gnu"
    processor = "x86-64" if architecture == "x86_64" else "generic"
    generator = _target(triple).create_target_machine(
        processor, ",".join(f"+{x}" for x in features), reloc="pic", codemodel="small"
    )
    # Each module has its own context, since the global one keeps every type and constant for good.
    with llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
        module.triple, module.data_layout = triple, str(generator.target_data)
        module.verify()
        options = llvm.create_pipeline_tuning_options(speed_level=2)
        # The code is already vectorized and unrolled as far as the registers allow.
        options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
        # Nothing is to be inlined either, so the passes over single functions are all that help.
        for function in module.functions:
            if not function.is_declaration:
                with llvm.create_pass_builder(generator, options) as passes:
                    passes.getFunctionPassManager().run(function, passes)
        return bytes(generator.emit_object(module))
