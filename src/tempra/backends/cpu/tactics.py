"""Which of the CPU's kernels does each kernel of a schedule."""

from __future__ import annotations

from tempra.backends.cpu.attention import add_attention
from tempra.backends.cpu.chains import chained
from tempra.backends.cpu.convolution import add_convolution
from tempra.backends.cpu.depthwise import add_depthwise
from tempra.backends.cpu.loops import Loops
from tempra.backends.cpu.machines import Machine
from tempra.backends.cpu.matmul import add_matmul
from tempra.backends.cpu.routine import Task
from tempra.backends.cpu.winograd import add_winograd, winograd_size
from tempra.lowering.kernels import Attention, Convolution, Matmul
from tempra.lowering.schedule import Schedule


def choose_tasks(schedule: Schedule, machine: Machine) -> list[Task]:
    for kernel in schedule.restart():
        match kernel:
            case Matmul():
                add_matmul(schedule, machine, kernel)
            case Convolution(is_depthwise=True):
                add_depthwise(schedule, machine, kernel)
            case Convolution() if size := winograd_size(kernel):
                add_winograd(schedule, machine, kernel, size)
            case Convolution():
                add_convolution(schedule, machine, kernel)
            case Attention():
                add_attention(schedule, kernel)
            case _:
                schedule.add(kernel)
    tasks = [k if isinstance(k, Task) else Loops(k.result) for k in schedule.kernels]
    at_load = [task for task in tasks if task.runs_at_load]
    return [*at_load, *chained([task for task in tasks if not task.runs_at_load], machine)]
