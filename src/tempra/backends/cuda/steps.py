"""From scheduled kernels to a GPU's code: tuning, variants, binaries."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tempra.backends.cuda.generation import (
    NO_HINTS,
    CacheHints,
    Generator,
    PendingLaunch,
    Point,
    kind_of,
    size_at,
)
from tempra.backends.cuda.kernels.loops import loop_form
from tempra.backends.cuda.kernels.tactic import Tactic
from tempra.backends.cuda.targets import architecture_of
from tempra.backends.cuda.triton.compiler import Compiler
from tempra.backends.cuda.triton.writer import NARROW_LIMIT
from tempra.backends.cuda.tuning.tuner import Tuner, cache_hints_for
from tempra.backends.cuda.tuning.variants import Variant, variants_of
from tempra.backends.interface import Dump, Request
from tempra.errors import DeviceError
from tempra.lowering.accounts import work_of
from tempra.lowering.kernel_graph import KernelGraph
from tempra.lowering.kernels import Kernel
from tempra.program.records import CAPACITY, Code, Launch, Step
from tempra.symbolic import dims
from tempra.symbolic.dims import Expr
from tempra.symbolic.types import Guard

MOST_TRIES = 6  # tactics that may fail to compile before a kernel does
_TOO_LARGE = "at these sizes it needs 64-bit indices; give the profile a maximum that covers them"


def compile_stages(graphs: Sequence[KernelGraph], request: Request) -> Code:
    gpu = architecture_of(request.target.name)
    generator = Generator(gpu)
    at_load: list[_Plan] = []
    stages: list[list[_Plan]] = []
    with Compiler(gpu, request.progress) as compiler:
        for graph in graphs:
            at_load += [
                _Plan(kernel, NO_HINTS, [Variant(generator.tactics(kernel, {}), {}, 1)], generator)
                for kernel in map(loop_form, (x for x in graph.kernels if x.runs_at_load))
            ]
            stages.append(
                _plans(graph, replace(generator, lengths=graph.lengths), compiler, request)
            )
        unsettled = [*at_load, *(plan for stage in stages for plan in stage)]
        while unsettled:
            compiler.compile(draft for plan in unsettled for draft in plan.drafts)
            unsettled = [plan for plan in unsettled if plan.replace_failures(compiler)]
        numbers: dict[int, int] = {}
        prepare, *steps = (
            tuple(plan.step(compiler, numbers, request.dump) for plan in group)
            for group in (at_load, *stages)
        )
    return Code(
        binaries=tuple(compiler.binaries[number] for number in numbers),
        prepare=prepare,
        stages=tuple(steps),
        faults=tuple(generator.faults),
        guards=tuple(tuple(_index_guards(stage)) for stage in stages),
    )


def _plans(
    graph: KernelGraph, generator: Generator, compiler: Compiler, request: Request
) -> list[_Plan]:
    """Those of a stage's own kernels, and then those of its special case."""
    tuned = functools.partial(_tuned, graph.guards, generator, compiler)
    kernels = [loop_form(x) for x in graph.kernels if not x.runs_at_load]
    if not (special := graph.special_case):
        return tuned(kernels, request)
    never_run_at_optima = all(size_at(special.applies, point) for point in request.optima)
    usual = tuned(kernels, replace(request, bench=None) if never_run_at_optima else request)
    optimum = {**request.optima[0], **special.sizes, CAPACITY: 1}
    others = tuned([*map(loop_form, special.kernels)], replace(request, optima=[optimum]))
    for plans, applies in ((usual, 1 - special.applies), (others, special.applies)):
        for plan in plans:
            plan.applies *= applies
    return usual + others


def _tuned(
    guards: Sequence[Guard],
    generator: Generator,
    compiler: Compiler,
    kernels: Sequence[Kernel],
    request: Request,
) -> list[_Plan]:
    def ranking(point: Point) -> list[Sequence[Tactic]]:
        """Nothing is timed at sizes that the model refuses, where kernels could overrun."""
        is_safe = all(size_at(guard.holds, point) for guard in guards)
        asked = request if is_safe else replace(request, bench=None)
        return Tuner(kernels, point, generator, compiler, asked).rank()

    rankings, plans = map(ranking, request.optima), []
    places = cache_hints_for(kernels, request.optima[0])
    for kernel, place, *ranked in zip(kernels, places, *rankings, strict=True):
        tuned = list(zip(request.optima, ranked, strict=True))
        variants = variants_of(kernel, tuned, generator, request.optimization_level > 0)
        plans.append(_Plan(kernel, place, variants, generator))
    return plans


class _Plan:
    """A kernel's variants, each with the best of its tactics that has not failed to compile."""

    def __init__(
        self,
        kernel: Kernel,
        place: CacheHints,
        variants: Sequence[Variant],
        generator: Generator,
    ) -> None:
        def drafts(variant: Variant) -> Iterator[PendingLaunch]:
            # Where Gluon finds no layout for a formula, it does so under any tactic.
            first, *others = variant.tactics
            for tactic in [first, *(x for x in others if not x.is_gluon)][:MOST_TRIES]:
                yield generator.draft(kernel, tactic, variant.fixed, place).only(variant.when)

        self.kernel, self.label = kernel, ", ".join(kernel.nodes)
        self.applies = kernel.when  # where this is 0, it has no blocks
        # Later kernels load the lengths before they wait, so this one must not overlap with them.
        self._is_barrier = bool(generator.lengths and generator.lengths.buffer in kernel.writes)
        self._untried = [drafts(variant) for variant in variants]
        self.drafts = [next(untried) for untried in self._untried]

    def replace_failures(self, compiler: Compiler) -> bool:
        failed = [n for n, draft in enumerate(self.drafts) if draft.source in compiler.failures]
        for n in failed:
            if (draft := next(self._untried[n], None)) is None:
                reason = compiler.failures[self.drafts[n].source]
                raise DeviceError(f"{self.label}: Triton cannot compile this kernel: {reason}")
            self.drafts[n] = draft
        return bool(failed)

    def step(self, compiler: Compiler, numbers: dict[int, int], dump: Dump) -> Step:
        """`numbers` renumbers the binaries, to leave out those that only tuning used."""

        def renumbered(draft: PendingLaunch) -> Launch:
            launch = compiler.launch(draft)
            binary = numbers.setdefault(launch.function.binary, len(numbers))
            dump(f"kernel{binary}.py", draft.source.text)
            overlaps = launch.function.is_dependent_launch and not self._is_barrier
            function = replace(launch.function, binary=binary, is_dependent_launch=overlaps)
            return replace(launch, function=function, blocks=launch.blocks * self.applies)

        launches = (renumbered(draft) for draft in self.drafts if draft.when != 0)
        return Step(kind_of(self.kernel), self.kernel.nodes, tuple(launches), work_of(self.kernel))


def _index_guards(plans: Sequence[_Plan]) -> Iterator[Guard]:
    """Refuse sizes that 32-bit indices cannot reach, which only unbounded dimensions allow."""
    labels = {
        size: plan.label
        for plan in reversed(plans)
        for draft in plan.drafts
        for size in draft.magnitudes
    }
    unbounded = (x for x in labels if isinstance(x, Expr) and not dims.at_most(x, NARROW_LIMIT))
    guarded: list[Expr] = []
    # A size needs no guard if a larger one has one. Samples spare most of the attempts at a proof.
    for size in sorted(unbounded, key=lambda x: x.samples[::-1], reverse=True):
        larger = (x for x in guarded if all(map(operator.le, size.samples[1:], x.samples[1:])))
        if not any(dims.at_most(size, other) for other in larger):
            guarded.append(size)
            yield Guard(dims.is_at_most(size, NARROW_LIMIT), labels[size], _TOO_LARGE, ())
