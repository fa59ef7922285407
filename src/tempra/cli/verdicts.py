"""Comparing outputs with the reference that the options name, and saying how it went."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import tempra
from tempra.api import is_engine
from tempra.cli.inputs import Tensors, read_set
from tempra.cli.options import Judging
from tempra.cli.session import Session
from tempra.cli.spellings import parse_tolerances
from tempra.cli.terminal import describe_shape, say
from tempra.errors import InputError, choose_from
from tempra.tools.compare.comparison import Difference, Tolerances, compare, loosest
from tempra.tools.compare.reference import OnnxRuntime, original_model
from tempra.tools.models import Model
from tempra.tools.probing import read_tensors

MISMATCH = 1  # as an exit status
PEER = "onnxruntime"


@dataclass(frozen=True)
class Verdict:
    against: str
    passed: bool
    outputs: list[Difference]


class Judge:
    def __init__(self, session: Session, judging: Judging) -> None:
        self._session, against = session, judging.against or PEER
        self.file = None if against.lower() == PEER else Path(against)
        if self.file and not self.file.exists():
            raise InputError(
                f"--against: there is no file {against}", hint=choose_from(against, [PEER])
            )
        names = session.output_names
        self._rtol = parse_tolerances(judging.rtol or (), names, "--rtol")
        self._atol = parse_tolerances(judging.atol or (), names, "--atol")

    @property
    def is_a_model(self) -> bool:
        return self.file is None or self.file.suffix.lower() == ".onnx"

    def model(self) -> Model:
        if self.file:
            return Model.read(self.file)
        if self._session.is_engine or self._session.loading.weights:
            return original_model(self._session.engine)
        has_plugins_in_place = self._session.building.plugin_override
        return Model.read(self._session.source) if has_plugins_in_place else self._session.model

    def other_engine(self) -> tempra.Engine | None:
        if self.file and is_engine(self.file):
            loading = self._session.loading
            return tempra.load(
                self.file, threads=loading.threads, trust_code=not loading.distrust_code
            )
        return None

    def tolerances(self, *others: tempra.Engine) -> Tolerances:
        return Tolerances(loosest([self._session.engine, *others]), self._rtol, self._atol)

    def verdict(self) -> Verdict:
        outputs, feeds = self._session.run(), self._session.feeds
        name, tolerances = str(self.file), self.tolerances()
        if self.is_a_model:
            model = self.model()
            peer = OnnxRuntime(model, model.choose([*outputs], ()))
            name, expected = peer.name, peer.run(feeds)
        elif other := self.other_engine():
            is_plain = outputs.keys() <= {x.name for x in other.outputs}
            expected = other.run(feeds) if is_plain else read_tensors(other, feeds, [*outputs], ())
            tolerances = self.tolerances(other)
        else:
            assert self.file
            expected = read_set(self.file, [*outputs], "output", self._session.feeding.iteration)
        return judged(name, outputs, expected, tolerances)


def judged(against: str, outputs: Tensors, expected: Tensors, tolerances: Tolerances) -> Verdict:
    differences = compare(outputs, expected, tolerances)
    return Verdict(against, all(x.passed for x in differences), differences)


def show_verdict(verdict: Verdict) -> None:
    show_differences(verdict.outputs)
    failed, count = sum(not x.passed for x in verdict.outputs), len(verdict.outputs)
    outcome = f"FAILED: {failed} of {count} output(s) differ from" if failed else "Passed against"
    say(f"{outcome} {verdict.against}")


def show_differences(differences: Sequence[Difference]) -> None:
    for x in differences:
        if x.worst is None:
            say(f"{'ok  ' if x.passed else 'FAIL'} {x.name}: {x.problem or 'empty'}")
            continue
        limits = f"atol {x.atol:.3g} + rtol {x.rtol:.3g}"
        if x.passed:
            say(f"ok   {x.name}: the largest error is {x.largest_error:.3g}, within {limits}")
        else:
            worst = x.worst
            say(f"FAIL {x.name}: {x.mismatches} of {x.elements} elements are outside {limits}")
            values = (
                f"{v:.7g}" if isinstance(v, float) else v for v in (worst.actual, worst.expected)
            )
            say("     the worst is at {}: {}, not {}".format(describe_shape(worst.index), *values))
            ways = {"--atol": x.passing_atol, "--rtol": x.passing_rtol}
            passing = [f"{flag} {value:g}" for flag, value in ways.items() if math.isfinite(value)]
            say(f"     it would pass with {' or '.join(passing) or 'no tolerance'}")
        for what, (own, theirs) in [("NaN", x.nans), ("infinite", x.infinities)]:
            if own or theirs:
                say(f"     {own} elements are {what}, and {theirs} in the reference")
