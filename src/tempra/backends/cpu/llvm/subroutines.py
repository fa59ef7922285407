"""Code that many kernels of a program call, so that it is emitted and compiled only once."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from functools import lru_cache
from typing import Protocol

from tempra.backends.cpu.llvm.emitter import Emitter
from tempra.backends.cpu.llvm.ir import IrValue
from tempra.backends.cpu.machines import Machine
from tempra.symbolic import dims
from tempra.symbolic.buffer import Buffer
from tempra.symbolic.dims import Substitution


class Subroutine(Protocol):
    """Its parameters are the buffers and the symbols that its code uses. It has no scratch."""

    def __hash__(self) -> int: ...

    def emit(self, f: Emitter) -> None: ...


def call(
    f: Emitter, subroutine: Subroutine, addresses: Mapping[Buffer, IrValue], sizes: Substitution
) -> None:
    name, callee, definition = _emitted(subroutine, f.machine)
    arguments = (
        addresses[x] if isinstance(x, Buffer) else f.index(dims.substitute(x, sizes))
        for x in callee.parameters
    )
    f.declarations |= callee.declarations
    f.external(name, "void", *arguments)
    f.subroutines[next(x for x in f.declarations if f"@{name}(" in x)] = definition


@lru_cache(maxsize=256)
def _emitted(subroutine: Subroutine, machine: Machine) -> tuple[str, Emitter, str]:
    """It is named by its code, and weak, so that two exported models can be linked together."""
    f = Emitter(machine, [])
    subroutine.emit(f)
    text = f.definition("weak hidden void @shared", f.parameters.values(), "noinline")
    name = f"shared_{hashlib.sha256(f'{machine}{text}'.encode()).hexdigest()[:16]}"
    return name, f, text.replace("@shared", f"@{name}", 1)
