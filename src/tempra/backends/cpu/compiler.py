"""From scheduled kernels to object code and the steps that call it."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tempra.backends.cpu.kernels.loops import Loops
from tempra.backends.cpu.llvm.routine import ENTRY, Routine, Task
from tempra.backends.cpu.llvm.workers import ModuleCompiler
from tempra.backends.cpu.machines import Machine, machine_of
from tempra.backends.cpu.thread_pool import pool_module
from tempra.backends.interface import Dump, Request
from tempra.lowering.accounts import work_of
from tempra.lowering.formulas.lazy import Lazy
from tempra.lowering.kernel_graph import KernelGraph
from tempra.lowering.kernels import Store
from tempra.program.records import Code, EntryPoint, Launch, Step
from tempra.symbolic import scalar
from tempra.symbolic.buffer import Buffer, Role
from tempra.symbolic.scalar import Check, Fault, Load, Scalar


def compile_stages(graphs: Sequence[KernelGraph], request: Request) -> Code:
    """Binary 0 is the thread pool, and each other one is a kernel."""
    machine = machine_of(request.target)
    stages: list[list[Step]] = [[] for _ in graphs]
    tasks = [
        (kernel if isinstance(kernel, Task) else Loops(kernel.result), steps)
        for graph, steps in zip(graphs, stages, strict=True)
        for kernel in graph.kernels
    ]
    prepare: list[Step] = []
    total = 2 * len(tasks)  # Emitting the modules counts as one half, and LLVM as the other.
    with ModuleCompiler(machine) as modules:
        compiler = _KernelCompiler(machine, modules, request.dump)
        for done, (task, steps) in enumerate(tasks):
            request.progress("compiling", done, total)
            (prepare if task.runs_at_load else steps).append(compiler.step(task))

        def report(done: int) -> None:
            share = len(tasks) * done // len(modules.sources)
            request.progress("compiling", len(tasks) + share, total)

        binaries = tuple(modules.objects(report))
    request.progress("compiling", total, total)
    faults, no_guards = tuple(compiler.faults), ((),) * len(stages)
    return Code(binaries, tuple(prepare), tuple(map(tuple, stages)), faults, no_guards)


class _KernelCompiler:
    """Kernels that differ only in names are emitted once, and equal code is compiled once."""

    def __init__(self, machine: Machine, modules: ModuleCompiler, dump: Dump) -> None:
        self.machine, self._modules, self._dump = machine, modules, dump
        modules.add(pool_module(machine))
        self.faults: dict[Fault, int] = {}  # Each has a code, from 1 up.
        self._launches: dict[Task, tuple[Launch, list[Fault]]] = {}
        self._functions: dict[str, EntryPoint] = {}
        self._defined: set[str] = set()

    def step(self, task: Task) -> Step:
        form, originals = _anonymous(task)
        if form not in self._launches:
            self._launches[form] = self._launch(form)
        launch, faults = self._launches[form]

        def argument(x: Any) -> Any:
            if isinstance(x, int):  # The only constants that a kernel takes are its faults' codes.
                fault = originals.get(faults[x - 1], faults[x - 1])
                return self.faults.setdefault(fault, len(self.faults) + 1)
            return originals.get(x, x)

        arguments = tuple(map(argument, launch.arguments))
        launch = replace(launch, arguments=arguments, tactic=task.tactic)
        return Step(task.kind, task.nodes, (launch,), work_of(task))

    def _launch(self, task: Task) -> tuple[Launch, list[Fault]]:
        f = Routine(self.machine, [])
        f.fuses = task.is_product
        task.emit(f)
        function = self._function(f.module(flushes=task.is_product), f.subroutines)
        launch = Launch(function, tuple(f.parameters), f.blocks, workspace=4 * f.scratch_size)
        return launch, f.faults

    def _function(self, source: str, subroutines: Mapping[str, str]) -> EntryPoint:
        """A subroutine is defined in the module of the first kernel that calls it."""
        name = f"kernel_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
        if name not in self._functions:
            for declaration in subroutines.keys() - self._defined:
                source = source.replace(declaration, subroutines[declaration])
                self._defined.add(declaration)
            number = len(self._modules.sources)
            self._dump(f"kernel{number}.ll", source)
            self._functions[name] = EntryPoint(number, name)
            self._modules.add(source.replace(ENTRY, f"@{name}"))
        return self._functions[name]


def _anonymous(task: Task) -> tuple[Task, dict[Any, Any]]:
    """A form shared by kernels that differ only in names, and what its names stand for."""
    stand_ins: dict[Any, Any] = {}  # For buffers, and for faults, which name their nodes.

    def stand_in(buffer: Buffer) -> Buffer:
        numbered = Buffer(Role.INPUT, str(len(stand_ins)), buffer.dtype, 0)
        found: Buffer = stand_ins.setdefault(buffer, numbered)
        return found

    def renamed(x: Scalar) -> Scalar:
        if isinstance(x, Check):
            fault = stand_ins.setdefault(x.fault, Fault(str(len(stand_ins)), ""))
            return scalar.check(fault, x.value, x.failed)
        return scalar.load(stand_in(x.buffer), x.offset, x.mask) if isinstance(x, Load) else x

    def formula(lazy: Lazy) -> Lazy:
        return replace(lazy, value=scalar.transform(lazy.value, renamed), nodes=())

    def store(result: Store) -> Store:
        return replace(result, buffer=stand_in(result.buffer))

    form = task.mapped(formula, store)
    return form, {new: old for old, new in stand_ins.items()}
