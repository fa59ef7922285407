"""Make each kernel report a finite value that becomes infinite as it is stored in float16."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tempra.lowering.kernel_graph import KernelGraph
from tempra.lowering.kernels import AttentionKernel, Kernel, OverflowCheck, Store
from tempra.lowering.matvec import MatvecKernel
from tempra.scheduling.context import PassContext
from tempra.symbolic import scalar
from tempra.symbolic.buffer import Buffer, Role
from tempra.symbolic.dtypes import F16
from tempra.symbolic.scalar import Apply, Fault


def check_overflow(graph: KernelGraph, context: PassContext) -> KernelGraph:
    return graph.in_each_case(_all_checked) if context.constraints.checks_overflow else graph


def _all_checked(unchecked: Sequence[Kernel]) -> list[Kernel]:
    logits: set[Buffer] = set()
    kernels: list[Kernel] = []
    user: tuple[str, ...] = ()
    for kernel in reversed(unchecked):
        # A bare copy has no node of its own, and is made for the product that follows it.
        nodes = kernel.nodes or user
        stores = [_checked(store, nodes, store.buffer in logits) for store in kernel.results]
        kernels.append(kernel.with_results(stores))
        logits.update(_logits_read_by(kernel, logits))
        user = kernel.nodes[:1] or user
    return kernels[::-1]


def overflow_fault(nodes: tuple[str, ...]) -> Fault:
    return Fault(
        ", ".join(nodes) or "an input",
        "a value is beyond the range of float16, which ends at 65504: give these nodes and the "
        'products that use their result "fp32" in `precision_overrides`, or use precision="bf16"',
    )


def _checked(store: Store, nodes: tuple[str, ...], is_logit: bool) -> Store:
    """A mask or a score may fall to -inf, since a softmax gives either no weight."""
    if store.buffer.dtype != F16 or store.buffer.role is Role.PREPARED:
        return store
    if not can_overflow(store.values.value):
        return store
    fault = overflow_fault(store.values.nodes or nodes)
    return replace(store, overflow=OverflowCheck(fault, allows_minus_infinity=is_logit))


def can_overflow(value: scalar.Scalar) -> bool:
    """False for a value that is picked from float16 ones, or that has a small range."""
    if (number := scalar.known(value)) is not None:
        return 65520 <= abs(float(number)) < float("inf")
    if isinstance(value, scalar.Reduction) and value.function in ("max", "min"):
        return can_overflow(value.body)
    if not isinstance(value, Apply):
        return True
    match value.function, value.arguments:
        case "cast", (x,):
            return x.dtype != F16 and x.dtype.itemsize > 1
        case "sigmoid" | "tanh" | "erf" | "sin" | "cos", _:
            return False
        case "select", (_, *choices):
            return any(map(can_overflow, choices))
        case "min", (Apply(function="max", arguments=(_, low)), high) if (
            scalar.known(low) is not None and scalar.known(high) is not None
        ):
            return can_overflow(low) or can_overflow(high)
        case "max" | "min" | "neg" | "abs", choices:
            return any(map(can_overflow, choices))
    return True


def _logits_read_by(kernel: Kernel, logits: set[Buffer]) -> list[Buffer]:
    """The buffers that go into a softmax here, or that this kernel passes on towards one."""
    if isinstance(kernel, AttentionKernel):
        return [load.buffer for load in kernel.scores.loads]
    is_loop = not isinstance(kernel, MatvecKernel)  # Its sums are products, and no softmax.
    exponents = (
        part
        for formula in kernel.formulas
        for part in formula.parts
        if isinstance(part, Apply) and part.function == "exp" and formula.reductions and is_loop
    )
    found = [x.buffer for x in scalar.walk(*exponents) if isinstance(x, scalar.Load)]
    passes_on = is_loop and not kernel.operands and logits.issuperset(kernel.writes)
    return [*kernel.reads] if passes_on else found
