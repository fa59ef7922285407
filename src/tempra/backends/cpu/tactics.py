"""Which of the CPU's kernels does each kernel of a schedule."""

from __future__ import annotations

from dataclasses import replace

from tempra.backends.cpu.kernels.attention import add_attention
from tempra.backends.cpu.kernels.chains import chained
from tempra.backends.cpu.kernels.convolution import add_convolution
from tempra.backends.cpu.kernels.depthwise import add_depthwise
from tempra.backends.cpu.kernels.loops import Loops
from tempra.backends.cpu.kernels.matmul import add_matmul
from tempra.backends.cpu.kernels.serial import SERIAL_TASKS
from tempra.backends.cpu.kernels.winograd import add_winograd, quickest_filter
from tempra.backends.cpu.llvm.routine import Task
from tempra.backends.cpu.machines import Machine
from tempra.lowering.kernels import (
    AttentionKernel,
    ConvKernel,
    Kernel,
    LoopKernel,
    MatmulKernel,
    Store,
)
from tempra.lowering.lazy import stored_in, strides_of
from tempra.lowering.products import as_matmul, is_pointwise
from tempra.lowering.schedule import Schedule
from tempra.symbolic import dims

_FEW_COLUMNS = 8  # as many lines as a set of the first-level cache holds


def choose_tasks(schedule: Schedule, machine: Machine) -> list[Task]:
    for kernel in (part for whole in schedule.restart() for part in _parts(schedule, whole)):
        match kernel:
            case MatmulKernel():
                add_matmul(schedule, machine, kernel)
            case ConvKernel() if is_pointwise(kernel):
                add_matmul(schedule, machine, as_matmul(kernel))
            case ConvKernel(is_depthwise=True):
                add_depthwise(schedule, machine, kernel)
            case ConvKernel() if method := quickest_filter(machine, kernel):
                add_winograd(schedule, machine, kernel, method)
            case ConvKernel():
                add_convolution(schedule, machine, kernel)
            case AttentionKernel():
                add_attention(schedule, kernel)
            case _ if task := SERIAL_TASKS.get(type(kernel)):
                schedule.add(task(**vars(kernel)))
            case _:
                schedule.add(kernel)
    tasks = [k if isinstance(k, Task) else Loops(k.result) for k in schedule.kernels]
    at_load = [task for task in tasks if task.runs_at_load]
    return [*at_load, *chained([task for task in tasks if not task.runs_at_load], machine)]


def _parts(schedule: Schedule, kernel: Kernel) -> list[Kernel]:
    """A product that would scatter each row over many cache lines is transposed afterwards."""
    result = kernel.result
    is_narrow = dims.at_most(result.shape[-1], _FEW_COLUMNS) if kernel.operands else True
    if is_narrow or result.stride(len(result.shape) - 1) == 1:
        return [kernel]
    size = dims.product(result.shape)
    buffer = schedule.buffer(result.buffer.dtype, size, constant=kernel.runs_at_load)
    dense = Store.strided(buffer, strides_of(result.shape), result.values)
    copied = replace(stored_in(buffer, result.shape), nodes=result.values.nodes)
    return [replace(kernel, result=dense), LoopKernel(replace(result, values=copied))]
