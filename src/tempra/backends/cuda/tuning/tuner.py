"""Choose each kernel's tactic at one profile's optimum, by timing.

Equal kernels are tuned once. Candidates first run alone, and must agree with most others before
they may win. The closest rivals then run inside the whole network, where caches are as they really
are and neighbours overlap. Every timing goes through the cache, so a full cache repeats itself.
"""

from __future__ import annotations

import functools
import itertools
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from xxhash import xxh3_128_hexdigest

from tempra.backends.cuda.generation import (
    CacheHints,
    Generator,
    KernelSource,
    PendingLaunch,
    Point,
    kind_of,
    size_at,
    weights_of,
)
from tempra.backends.cuda.kernels.split_keys import SplitKeys
from tempra.backends.cuda.kernels.tactic import Release, Tactic
from tempra.backends.cuda.triton.compiler import Compiler
from tempra.backends.interface import Request
from tempra.lowering.accounts import work_of
from tempra.lowering.kernels import Kernel
from tempra.program.records import Step
from tempra.scheduling.memory import place_activations
from tempra.symbolic import dims
from tempra.symbolic.dtypes import Array

log = logging.getLogger("tempra")

CANDIDATES = (1, 3, 6, 10, 24, 48)  # by optimization level
LARGE = 2**14  # results of a product that gets them all, as a token's do; other kernels get half
RIVALS, CLOSE = 4, 1.25  # how many, and how near the best, are tried in the network
GAIN = 0.999  # a rival must beat the network's time by more than noise
LAUNCH_SECONDS = 1e-6  # the most that an earlier release of a kernel's dependents saves
TOLERANCE = 1e-2  # relative L2 error, far above any difference in rounding
MOST_NETWORK_SECONDS = 4.0  # for one pass through the network with each rival
# A kernel gets a warning if it is this many times its floor, by this much, and this share of a run.
FAR_FROM_FLOOR, NOTICEABLE_SECONDS, LARGE_SHARE = 10, 1e-4, 0.2


@dataclass
class _Group:
    """Kernels that have the same source."""

    members: list[int] = field(default_factory=list)
    # The candidates, each with its launch of the first member.
    drafts: dict[Tactic, PendingLaunch] = field(default_factory=dict)
    best: list[Tactic] = field(default_factory=list)  # those that are close to the best, in order
    seconds: float = math.inf  # of the best candidate, alone
    # A decoder's kernels for one token share the processors with their neighbours. A time alone
    # then says little, so all their candidates are rivals.
    is_of_token: bool = False


class Tuner:
    def __init__(
        self,
        kernels: Sequence[Kernel],
        point: Point,
        generator: Generator,
        compiler: Compiler,
        request: Request,
    ) -> None:
        self.kernels, self.point, self.generator = kernels, point, generator
        self.compiler, self.request = compiler, request
        self.sizes = {symbol.name: size for symbol, size in point.items()}
        self.places = cache_hints_for(kernels, point)
        # Those with no work at this point, such as the copy of a cache in place, are not timed.
        sizes = (size_at(dims.product([x.when, *x.result.shape]), point) for x in kernels)
        self._working = [number for number, size in enumerate(sizes) if size > 0]
        self._rounds = itertools.count()
        self._placed: dict[tuple[int, Tactic], PendingLaunch] = {}

    def rank(self) -> list[Sequence[Tactic]]:
        """For each kernel, its tactics from the best down."""
        ranked = [self.generator.tactics(kernel, self.point) for kernel in self.kernels]
        if self.request.bench is None or self.request.optimization_level == 0:
            return ranked
        groups = self._groups(ranked)
        drafts = [draft for group in groups for draft in group.drafts.values()]
        self.compiler.compile(
            d for d in drafts if self._key(d.source.key) not in self.request.timings
        )
        for done, group in enumerate(groups, 1):
            self._time_alone(group)
            self.request.progress("timing", done, len(groups))
        total = sum(group.seconds * len(group.members) for group in groups)
        for group in groups:
            self._warn_if_slow(group, total)
        trials = sum(len(group.best) + len(Release) for group in groups)
        is_affordable = total * trials <= MOST_NETWORK_SECONDS
        if self.request.optimization_level >= 3 and is_affordable:
            self._time_together(groups, noise=(1 - GAIN) * total)
        for group in groups:
            for member in group.members:
                ranked[member] = [*group.best, *ranked[member]]
        return ranked

    def _groups(self, ranked: list[Sequence[Tactic]]) -> list[_Group]:
        groups: dict[KernelSource, _Group] = {}
        for number in self._working:
            kernel, tactics = self.kernels[number], ranked[number]
            group = groups.setdefault(self._in_place(number, tactics[0]).source, _Group())
            group.members.append(number)
            if not group.drafts:
                count = CANDIDATES[self.request.optimization_level]
                is_large = dims.typical(dims.product(kernel.result.shape)) >= LARGE
                gets_all = {"matmul": is_large, "matvec": True}.get(kind_of(kernel))
                chosen = tactics[: count if gets_all else count // 2 + 1]
                group.drafts = {t: self.generator.draft(kernel, t, self.point) for t in chosen}
        return list(groups.values())

    def _time_alone(self, group: _Group) -> None:
        kernel = self.kernels[group.members[0]]
        right = functools.cache(lambda: self._majority(kernel, list(group.drafts.values())))

        def measure(draft: PendingLaunch) -> float:
            return self._seconds([draft]) if draft in right() else math.inf

        seconds = {
            tactic: self._cached(draft.source.key, functools.partial(measure, draft))
            for tactic, draft in group.drafts.items()
        }
        microseconds = {tactic: round(time * 1e6, 2) for tactic, time in seconds.items()}
        timed = {"timed": (kernel, self.point, self.generator.gpu, microseconds)}
        log.debug("%s: %s", kernel.nodes[:1], microseconds, extra=timed)
        best = sorted((t for t in seconds if seconds[t] < math.inf), key=seconds.__getitem__)
        group.seconds = min(seconds.values())
        close = [t for t in best[:RIVALS] if seconds[t] <= CLOSE * group.seconds]
        group.is_of_token = kind_of(kernel) == "matvec" or SplitKeys in map(type, best)
        group.best = best if group.is_of_token else close

    def _warn_if_slow(self, group: _Group, total: float) -> None:
        kernel, seconds = self.kernels[group.members[0]], group.seconds
        work, share = work_of(kernel), seconds * len(group.members) / total
        flops, moved = (size_at(amount, self.point) for amount in (work.flops, work.bytes))
        floor = self.generator.gpu.least_seconds(flops, moved, work.precision)
        if share >= LARGE_SHARE and seconds > FAR_FROM_FLOOR * floor + NOTICEABLE_SECONDS:
            log.warning(
                "%s: this %s kernel takes %.0f us, where its arithmetic and memory traffic need "
                "%.0f us, and kernels like it are %.0f%% of a run",
                ", ".join(kernel.nodes),
                *(kind_of(kernel), seconds * 1e6, floor * 1e6, share * 100),
            )

    def _majority(self, kernel: Kernel, drafts: list[PendingLaunch]) -> list[PendingLaunch]:
        """The candidates that run, and whose results agree with most of the others'."""
        assert self.request.bench is not None
        self.compiler.compile(drafts)
        samples = {
            draft: self.request.bench.sample(
                self.compiler.launch(draft),
                self.compiler.binaries,
                self.sizes,
                kernel.result.buffer,
            )
            for draft in drafts
            if draft.source not in self.compiler.failures and 0 not in (draft.when, draft.blocks)
        }
        for reference in samples.values():
            agreeing = [draft for draft, sample in samples.items() if _agree(reference, sample)]
            if 2 * len(agreeing) > len(samples):
                break
        else:
            agreeing = []
        if outvoted := len(samples) - len(agreeing):
            log.warning(
                "%s: %d tactic(s) gave other results, and are left out",
                ", ".join(kernel.nodes),
                outvoted,
            )
        return agreeing

    def _time_together(self, groups: list[_Group], noise: float) -> None:
        """Improve the network one choice at a time: all releases, then each group's tactic."""
        releases = [*Release] if self.generator.gpu.is_hopper_or_later else [Release.USUAL]
        chosen = {member: group.best[0] for group in groups for member in group.members}
        if releases[1:]:
            networks = [{n: replace(x, release=r) for n, x in chosen.items()} for r in releases]
            chosen = networks[self._fastest_first(networks)[0]]
        # The best tactic for one of a token's kernels depends on those of its neighbours.
        turns = [*groups, *(group for group in groups if group.is_of_token)]
        for done, group in enumerate(turns, 1):
            release, count = chosen[group.members[0]].release, len(group.members)
            group.best = [replace(x, release=release) for x in group.best]
            if (CLOSE - 1) * group.seconds * count > noise:
                self._challenge(group, group.best[1:], chosen)
            if LAUNCH_SECONDS * count > noise:
                rivals = [replace(group.best[0], release=x) for x in releases if x != release]
                self._challenge(group, rivals, chosen)
            self.request.progress("timing the network", done, len(turns))

    def _challenge(self, group: _Group, rivals: list[Tactic], chosen: dict[int, Tactic]) -> None:
        """Put whichever of a group's best and its rivals suits the network in `chosen`."""
        if rivals:
            entrants = [group.best[0], *rivals]
            networks = [chosen | dict.fromkeys(group.members, x) for x in entrants]
            ranked = [entrants[n] for n in self._fastest_first(networks)]
            group.best = [*dict.fromkeys([*ranked, *group.best])]
            chosen.update(dict.fromkeys(group.members, ranked[0]))

    def _fastest_first(self, networks: Sequence[Mapping[int, Tactic]]) -> list[int]:
        """The first is the holder. It is timed in each round, since clocks drift with heat."""
        round_ = next(self._rounds)
        times = [self._network_seconds(x, round_) for x in networks]
        times[0] *= GAIN
        return sorted(range(len(times)), key=times.__getitem__)

    def _network_seconds(self, tactics: Mapping[int, Tactic], round_: int) -> float:
        drafts = [self._in_place(number, tactics[number]) for number in self._working]
        releases = [tactics[number].release for number in self._working]
        key = f"{round_} {[draft.source.key for draft in drafts]} {releases}"
        return self._cached(key, lambda: self._seconds(drafts))

    def _in_place(self, number: int, tactic: Tactic) -> PendingLaunch:
        if (number, tactic) not in self._placed:
            draft = self.generator.draft(
                self.kernels[number], tactic, self.point, self.places[number]
            )
            self._placed[number, tactic] = draft
        return self._placed[number, tactic]

    def _seconds(self, drafts: Sequence[PendingLaunch]) -> float:
        assert self.request.bench is not None
        self.compiler.compile(drafts)
        steps = [Step("", (), (self.compiler.launch(draft),)) for draft in drafts]
        return self.request.bench.seconds(
            steps, place_activations(steps), self.compiler.binaries, self.sizes
        )

    def _cached(self, what: str, measure: Callable[[], float]) -> float:
        if (key := self._key(what)) not in self.request.timings:
            self.request.timings[key] = measure()
        return self.request.timings[key]

    def _key(self, what: str) -> str:
        assert self.request.bench is not None
        return xxh3_128_hexdigest(
            f"{self.request.bench.name} {self.compiler.version} {what}".encode()
        )


def cache_hints_for(kernels: Sequence[Kernel], point: Point) -> list[CacheHints]:
    """A kernel's neighbours are those that run at this point."""
    hints, ahead = list[CacheHints](), None
    turn = sum(size_at(kernel.when, point) for kernel in kernels)
    for kernel in reversed(kernels):
        turn -= (runs := size_at(kernel.when, point))
        hints.append(CacheHints(ahead, backwards=turn % 2 == 1))
        ahead = weights_of(kernel) if runs else ahead
    return hints[::-1]


def _agree(expected: Array, actual: Array) -> bool:
    expected, actual = expected.astype(np.float64), actual.astype(np.float64)
    finite = np.isfinite(expected)
    if not np.array_equal(finite, np.isfinite(actual)):
        return False
    return bool(
        np.linalg.norm(actual[finite] - expected[finite])
        <= TOLERANCE * np.linalg.norm(expected[finite])
    )
