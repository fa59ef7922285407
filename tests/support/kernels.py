"""The scheduled kernels of a model, for tests of what lowering and scheduling decide."""

from tempra.backends import backend_for
from tempra.builder import pipeline
from tempra.importer.source import read_source
from tempra.lowering.kernel_graph import SharedBuffers

TARGETS = {"cpu": "avx2", "cuda": "sm_90"}


def scheduled(case, device, precision="fp32", symbolic=False, skip=()):
    """The kernels that each run launches, stage after stage."""
    profiles = [{name: (0, size, None) for name, size in case.sizes[0].items()}]
    free = {dim for x in case.inputs.values() for dim in x.shape} if symbolic else ()
    profiles = [{name: span for name, span in profiles[0].items() if name in free}]
    durable = pipeline.durable_half(read_source(case.model(symbolic)), precision, profiles, 0, skip)
    target = backend_for(device).find_target(TARGETS[device])
    model = pipeline.optimized_model(durable)
    _, stages = pipeline.kernel_graphs(model, durable, target, SharedBuffers(), narrows=True)
    return [kernel for stage in stages for kernel in stage.kernels if not kernel.runs_at_load]
