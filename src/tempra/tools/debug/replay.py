"""Run one step again on the reference, to tell a fault from a step that magnifies rounding."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tempra.errors import Error
from tempra.importer.source import serialized
from tempra.symbolic.dtypes import Array, is_float
from tempra.tools.compare.comparison import Tolerances
from tempra.tools.compare.reference import OnnxRuntime
from tempra.tools.debug.tracing import ErrorStep, relative_error, tensors_behind
from tempra.tools.models import Model

# Operators whose result jumps where two numbers are equal, or where one passes a threshold.
JUMPING_OPERATORS = {
    *("ArgMax", "ArgMin", "Hardmax", "NonMaxSuppression", "TopK", "NonZero", "Unique"),
    *("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Sign", "ThresholdedRelu"),
    *("Cast", "Ceil", "Floor", "Round", "Mod", "DynamicQuantizeLinear", "QuantizeLinear"),
}
NOISE_TRIALS = 4  # Each is run with both signs, so that one of the two tips a given tie.
NOISE_SHARE = 0.25  # of the tolerance


@dataclass(frozen=True)
class Replayer:
    model: Model
    expected: Mapping[str, Array]  # all of the reference's tensors, in order
    tolerances: Tolerances

    def inner_tensors(self, step: ErrorStep) -> list[str]:
        """What a step computes, in order, ending with its own tensor."""
        inside = tensors_behind(self.model, [step.tensor], step.sources) - {*step.sources}
        return [*(name for name in self.expected if name in inside), step.tensor]

    def on_engine_values(self, step: ErrorStep, actual: Mapping[str, Array]) -> dict[str, Array]:
        """The step's tensors, from the engine's sources. It is empty if it cannot run alone."""
        feeds = {name: actual[name].astype(self.expected[name].dtype) for name in step.sources}
        try:
            return self._session(self.inner_tensors(step), feeds).run(feeds)
        except Error:
            return {}

    def tie_in(self, step: ErrorStep) -> str | None:
        """The result of a node at which harmless noise causes about as much error as was seen."""
        for name in self.inner_tensors(step):
            node = self.model.producers[name]
            is_smooth = node.op_type == "Cast" and is_float(self.expected[name].dtype)
            if node.op_type not in JUMPING_OPERATORS or is_smooth:
                continue
            operands = [x for x in self.model.operands_of(name) if x in self.expected]
            if noisy := [x for x in operands if is_float(self.expected[x].dtype)]:
                try:
                    if self._error_from_noise(step, noisy) > step.error / 4:
                        return name
                except Error:  # The step cannot run alone.
                    continue
        return None

    def magnifier_in(self, step: ErrorStep, rounding: float) -> str | None:
        """The result of a node that makes about as much error as was seen, out of rounding alone.

        Rounding inside a fused step is not stored, so noise in the step's sources stands for it.
        """
        random, inner = np.random.default_rng(0), self.inner_tensors(step)
        shaken = {name: self.expected[name] for name in step.sources}
        for name, x in shaken.items():
            if is_float(x.dtype):
                shaken[name] = (x * (1 + rounding * random.uniform(-1, 1, x.shape))).astype(x.dtype)
        results = self.on_engine_values(step, shaken)
        errors = {name: relative_error(x, self.expected[name]) for name, x in results.items()}
        if not step.error / 4 < errors.get(step.tensor, 0) < math.inf:
            return None

        def growth(name: str) -> float:
            inherited = (errors.get(x, 0) for x in self.model.operands_of(name))
            return errors.get(name, 0) / max([rounding, *inherited])

        return max(inner, key=growth)

    def _error_from_noise(self, step: ErrorStep, noisy: Sequence[str]) -> float:
        feeds = {name: self.expected[name] for name in (*step.sources, *noisy)}
        session, random = self._session([step.tensor], feeds), np.random.default_rng(0)
        errors = []
        for _ in range(NOISE_TRIALS):
            noise = {name: self._noise(name, random) for name in noisy}
            for sign in (1, -1):
                shaken = feeds | {name: feeds[name] + sign * x for name, x in noise.items()}
                result = session.run(shaken)[step.tensor]
                errors.append(relative_error(result, self.expected[step.tensor]))
        return max(errors)

    def _noise(self, name: str, random: np.random.Generator) -> Array:
        dtype, exact = self.expected[name].dtype, self.expected[name].astype(np.float64)
        rtol, atol = Tolerances(self.tolerances.precision).of(name, dtype, exact)
        allowed = atol + rtol * np.abs(np.nan_to_num(exact, posinf=0, neginf=0))
        return np.asarray(NOISE_SHARE * allowed * random.uniform(-1, 1, exact.shape))

    def _session(self, outputs: Sequence[str], feeds: Mapping[str, Array]) -> OnnxRuntime:
        return OnnxRuntime(Model.parse(serialized(self.model.part(outputs, feeds)), None), outputs)
