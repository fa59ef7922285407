"""From LLVM IR to object code."""

from __future__ import annotations

from functools import cache, lru_cache

import llvmlite.binding as llvm

from tempra.backends.cpu.machines import Machine


@cache
def _target(triple: str) -> llvm.Target:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(triple)
    if triple.startswith("x86"):
        # This pass splits vector copies. It aborts the process on one whose load was once masked.
        llvm.set_option("tempra", "--x86-disable-avoid-SFB")
    return target


@lru_cache(maxsize=512)
def compile_object(source: str, machine: Machine) -> bytes:
    triple = f"{machine.architecture}-unknown-linux-gnu"
    processor = "generic" if machine.is_arm else "x86-64"
    features = ",".join(f"+{feature}" for feature in machine.features)
    generator = _target(triple).create_target_machine(
        processor, features, reloc="pic", codemodel="small"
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


def compile_objects(sources: list[str], machine: Machine) -> list[bytes]:
    return [compile_object(source, machine) for source in sources]
