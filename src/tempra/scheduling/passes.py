"""The passes that take a kernel graph from lowering to a back end, in order."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from tempra.lowering.kernel_graph import KernelGraph, SharedBuffers
from tempra.scheduling.context import PassContext, Templates
from tempra.scheduling.decoding import decode_for_many_rows
from tempra.scheduling.gates import fuse_gates
from tempra.scheduling.in_place import write_in_place
from tempra.scheduling.layouts import choose_layouts
from tempra.scheduling.lengths import store_lengths
from tempra.scheduling.masks import bound_keys, copy_shared_masks
from tempra.scheduling.normalizations import fold_normalizations
from tempra.scheduling.one_token import specialize_for_one_token
from tempra.scheduling.overflow import check_overflow
from tempra.scheduling.siblings import merge_siblings
from tempra.scheduling.side_by_side import launch_side_by_side
from tempra.scheduling.staging import stage_operands, store_costly_operands

Pass = Callable[[KernelGraph, PassContext], KernelGraph]


def chain_kernels(graph: KernelGraph, context: PassContext) -> KernelGraph:
    """Join neighbours that a back end can run as one, keeping what lies between them on chip."""
    return graph.with_kernels(context.templates.chained(graph))


PASSES: tuple[Pass, ...] = (
    write_in_place,
    bound_keys,
    copy_shared_masks,
    store_costly_operands,
    merge_siblings,
    fuse_gates,
    fold_normalizations,
    choose_layouts,
    stage_operands,
    chain_kernels,
    specialize_for_one_token,
    decode_for_many_rows,
    check_overflow,
    launch_side_by_side,
    store_lengths,
)
# The others are only for speed, so `skip_rewrites` can leave them out.
REQUIRED = (stage_operands, check_overflow)
OPTIONAL = tuple(each.__name__ for each in PASSES if each not in REQUIRED)


def schedule(
    stages: Sequence[KernelGraph],
    templates: Templates,
    buffers: SharedBuffers,
    skipped: Collection[str],
    report: Callable[[str, Sequence[KernelGraph]], None],
) -> Sequence[KernelGraph]:
    """Run the passes over a program's stages. `report` gets each one's name and its result."""
    for each in PASSES:
        if each.__name__ not in skipped:
            context = PassContext(templates, buffers.for_next_pass())
            stages = [each(graph, context) for graph in stages]
            report(each.__name__, stages)
    return stages
