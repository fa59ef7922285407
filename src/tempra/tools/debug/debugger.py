"""Find where an engine goes wrong and why, cut that part out, and find the rewrite to blame.

The diagnosis compiles nothing. Cutting and blaming do, so they are separate steps.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, TypeAlias

import numpy as np

from tempra.api import Engine
from tempra.api.view import EngineView
from tempra.errors import Error
from tempra.precision.weights import LARGEST_FP16
from tempra.symbolic.dtypes import F16, Array, is_float
from tempra.tools.compare.comparison import (
    DEFAULT_RTOL,
    MASK_MAGNITUDE,
    Difference,
    Tolerances,
    compare,
    difference,
)
from tempra.tools.compare.reference import OnnxRuntime
from tempra.tools.debug.parts import ModelPart, PartCutter
from tempra.tools.debug.rebuilding import guilty_rewrites, rebuilt
from tempra.tools.debug.replay import Replayer
from tempra.tools.debug.tracing import ErrorStep, error_path, is_finite, relative_error
from tempra.tools.inspect.kernels import KernelInfo, kernels_of
from tempra.tools.models import Model
from tempra.tools.probing import stored_tensors

MOST_SUSPECTS = 4  # So many of the steps where the error grows most are replayed.
LEAST_MAGNIFICATION = 4  # A step whose error grows less than this does not stand out.
ROUNDING_SHARE = 0.01  # One step's rounding error is about this share of the default tolerance.

Cause: TypeAlias = Literal[
    "model",  # The reference has the infinity or NaN too.
    "overflow",  # FP16 cannot hold the tensor.
    "non-finite",  # Only the engine has an infinity or NaN.
    "divergence",  # The step computes something else than the reference does.
    "tie",  # Rounding tips a tie or a threshold.
    "sensitivity",  # The step is right, and magnifies the error of its inputs.
    "rounding",  # No step stands out, and small errors add up.
]


@dataclass(frozen=True)
class Finding:
    cause: Cause
    tensor: str
    node: str
    magnitude: float  # the tensor's largest finite one, in the reference
    step: ErrorStep | None = None  # where the error grows most
    first_stored: Difference | None = None  # of that step's tensor
    kernel: KernelInfo | None = None  # the one that stored it
    is_stale: bool = False  # whether a fresh build of the same model is right
    rewrites: tuple[str, ...] | None = None  # None if they were not bisected

    @property
    def is_a_fault(self) -> bool:
        """Whether the compiler is to blame, and not the model or the precision."""
        return self.cause in ("divergence", "non-finite")


@dataclass(frozen=True)
class Diagnosis:
    finding: Finding
    sources: Sequence[str]  # the tensors that a part which shows it starts from
    onward: Sequence[str]  # where such a part may end, nearest first


class Debugger:
    def __init__(
        self,
        engine: Engine,
        model: Model,
        feeds: Mapping[str, Array],
        tolerances: Tolerances,
        announce: Callable[[str], None],
    ) -> None:
        """`model` has the exported weights. `announce` is told of each step that may take long."""
        self.engine, self.model, self.feeds, self.tolerances = engine, model, feeds, tolerances
        self._announce = announce
        EngineView(engine).check_runnable()
        self.outputs, self._failure = dict[str, Array](), None
        try:
            self.outputs = engine.run(feeds)
        except Error as error:
            if not self._has_fp16:
                raise
            self._failure = error
        announce("computing every tensor with ONNX Runtime")
        names = model.choose([*model.tensors, *(x.name for x in engine.outputs)], ())
        self.expected = {**feeds, **OnnxRuntime(model, names).run(feeds)}
        self.differences = compare(self.outputs, self.expected, tolerances)
        self._cutter = PartCutter(engine, model, self.expected, tolerances, announce)
        self._replayer = Replayer(model, self.expected, tolerances)

    def diagnose(self) -> Diagnosis | None:
        """None if the outputs are right and finite."""
        if self._failure:
            return self._of_a_failed_run(self._failure)
        if not (wrong := [x.name for x in self.differences if not x.passed]):
            broken = [name for name, x in self.outputs.items() if not is_finite(x)]
            return self._in_the_model(broken[0]) if broken else None

        self._announce("following the error through the engine's tensors")
        stored = stored_tensors(self.engine, self.feeds, self.expected.keys() - self.feeds.keys())
        actual = {**self.feeds, **{name: x.array for name, x in stored.items()}}
        errors = {name: relative_error(x, self.expected[name]) for name, x in actual.items()}
        path = error_path(self.model, max(wrong, key=errors.__getitem__), errors)
        cause, tensor, step = self._cause_on(path, actual)
        if cause == "model":
            return self._in_the_model(tensor)
        finding = replace(
            self._finding(cause, tensor),
            step=step,
            first_stored=self._difference(step.tensor, actual, self.expected),
            kernel=self._kernel_of(step.tensor, stored[step.tensor].kernel),
        )
        return Diagnosis(finding, step.sources, [x.tensor for x in path[path.index(step) :]])

    def cut(self, diagnosis: Diagnosis) -> tuple[Finding, ModelPart]:
        """A small part that shows what was found, and for a fault, its first node that fails."""
        finding, sources = diagnosis.finding, diagnosis.sources
        if finding.cause == "model":
            return finding, self._cutter.cut(finding.tensor, sources)
        part = self._cutter.reproducing(diagnosis.onward, sources)
        if not (finding.is_a_fault and part.failing):
            return finding, part
        part = self._cutter.shortened(part, sources)
        (tensor,) = part.expected
        node, magnitude = self.model.node_of(tensor), _peak(self.expected[tensor])
        return replace(finding, tensor=tensor, node=node, magnitude=magnitude), part

    def blame(self, finding: Finding, part: ModelPart) -> Finding:
        """A part builds faster, but the verdict must hold for the whole."""
        is_right, announce = self._cutter.is_right, self._announce

        def whole_is_right(engine: Engine) -> bool:
            return is_right(engine, self.feeds)

        def rebuilt_is_right(skipped: Sequence[str]) -> bool:
            announce("building the whole model again")
            return whole_is_right(rebuilt(self.engine, skipped))

        if part.failing:
            guilty = guilty_rewrites(part.failing, lambda x: is_right(x, part.feeds), announce)
            if not guilty or rebuilt_is_right(guilty):
                return replace(finding, rewrites=tuple(guilty))
        elif rebuilt_is_right(()):
            return replace(finding, is_stale=True)
        guilty = guilty_rewrites(self.engine, whole_is_right, announce)
        return replace(finding, rewrites=tuple(guilty))

    # The cause

    def _cause_on(
        self, path: Sequence[ErrorStep], actual: Mapping[str, Array]
    ) -> tuple[Cause, str, ErrorStep]:
        """The cause, the tensor at which it begins, and the step that holds that tensor."""
        if step := next((x for x in path if x.error == math.inf), None):
            return *self._origin_of_non_finite(step, actual), step
        rounding = ROUNDING_SHARE * DEFAULT_RTOL[self.tolerances.precision]
        suspects = sorted(path, key=lambda x: -x.growth(rounding))[:MOST_SUSPECTS]
        worst = suspects[0]
        if is_finite(actual[worst.tensor]) and not is_finite(self.expected[worst.tensor]):
            return "model", worst.tensor, worst
        for step in suspects:  # A step that is wrong by itself comes before one that is sensitive.
            replayed = self._replayer.on_engine_values(step, actual) or self.expected
            if not (
                self._difference(step.tensor, actual, replayed).passed
                or self._replayer.tie_in(step)
                or self._replayer.magnifier_in(step, rounding)
            ):
                return "divergence", step.tensor, step
        if tie := self._replayer.tie_in(worst):
            return "tie", tie, worst
        if worst.growth(rounding) < LEAST_MAGNIFICATION:
            return "rounding", worst.tensor, worst
        return "sensitivity", self._replayer.magnifier_in(worst, rounding) or worst.tensor, worst

    def _origin_of_non_finite(
        self, step: ErrorStep, actual: Mapping[str, Array]
    ) -> tuple[Cause, str]:
        inner = self._replayer.inner_tensors(step)
        for name in inner:
            array = self.expected[name]
            if array.dtype == F16 and np.isposinf(array).any():
                return "model", name  # The reference went on from a wider copy of it.
        suspects = [*step.sources, *inner] if self._has_fp16 else []
        if large := next((x for x in suspects if _peak(self.expected[x]) > LARGEST_FP16), None):
            return "overflow", large
        replayed = self._replayer.on_engine_values(step, actual)
        errors = {name: relative_error(x, self.expected[name]) for name, x in replayed.items()}
        return "non-finite", next((x for x in errors if errors[x] == math.inf), step.tensor)

    def _of_a_failed_run(self, failure: Error) -> Diagnosis:
        """A run that overflows raises an error, which names the nodes of the kernel."""
        named = [x for x in self.model.producers if self.model.node_of(x) in failure.message]
        read = [x for name in named for x in self.model.operands_of(name)]
        for name in (x for x in (*named, *read) if x in self.expected and x not in self.feeds):
            array = self.expected[name]
            if _peak(array) > LARGEST_FP16 or (array.dtype == F16 and np.isinf(array).any()):
                known = [x for x in self.model.operands_of(name) if x in self.expected]
                # An output is not stored in FP16, so the part may need to go on to a reader.
                readers = [x for x in self.expected if name in self.model.operands_of(x)]
                return Diagnosis(self._finding("overflow", name), known, [name, *readers[:1]])
        raise failure

    def _in_the_model(self, name: str) -> Diagnosis:
        """Follow infinities and NaN back through the reference, to where they begin."""
        while True:
            operands = [x for x in self.model.operands_of(name) if x in self.expected]
            if not (broken := [x for x in operands if not is_finite(self.expected[x])]):
                return Diagnosis(self._finding("model", name), operands, [name])
            name = broken[0]

    # Helpers

    @cached_property
    def _kernels(self) -> list[KernelInfo]:
        return kernels_of(EngineView(self.engine).program, {})

    @property
    def _has_fp16(self) -> bool:
        return any(x.precision == "float16" for x in self._kernels)

    def _kernel_of(self, tensor: str, last: int) -> KernelInfo | None:
        """A piece of a Concat can only be read after kernel `last`, but an earlier one wrote it."""
        node, kernels = self.model.node_of(tensor), self._kernels[: last + 1][::-1]
        return next((x for x in kernels if node in x.nodes), kernels[0] if kernels else None)

    def _finding(self, cause: Cause, tensor: str) -> Finding:
        return Finding(cause, tensor, self.model.node_of(tensor), _peak(self.expected[tensor]))

    def _difference(
        self, name: str, actual: Mapping[str, Array], expected: Mapping[str, Array]
    ) -> Difference:
        return difference(name, actual[name], expected[name], self.tolerances)


def _peak(array: Array) -> float:
    magnitudes = np.abs(array.astype(np.float64)) if is_float(array.dtype) else np.zeros(0)
    return float(magnitudes[magnitudes < MASK_MAGNITUDE].max(initial=0))
