"""Find where an engine first goes wrong, cut that part out, and find the rewrite to blame."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

import tempra
from tempra.api import Engine
from tempra.errors import Error
from tempra.symbolic.dtypes import F16, Array, is_float, limits
from tempra.tools.bench.timing import Progress
from tempra.tools.compare.comparison import (
    MASK_MAGNITUDE,
    Difference,
    Tolerances,
    compare,
    difference,
)
from tempra.tools.compare.reference import OnnxRuntime
from tempra.tools.debug.rebuilding import guilty_rewrites, rebuilt
from tempra.tools.inspect.kernels import KernelInfo, kernels_of
from tempra.tools.models import Model
from tempra.tools.probing import Stored, stored_tensors
from tempra.tools.tensor_files import write_tensors

PART_FILES = ("part.onnx", "inputs.npz", "expected.npz")
WINDOWS = (1, 2, 4)  # how many kernels a cut spans, until it shows the fault by itself


@dataclass(frozen=True)
class Finding:
    cause: str  # "overflow", "divergence", or "model" where the reference is not finite either
    tensor: str
    node: str
    magnitude: float  # the tensor's largest finite one, in the reference
    first_stored: Difference | None = None  # the first wrong tensor that reached memory
    kernel: KernelInfo | None = None  # which stored it
    is_stale: bool = False  # a fresh build of the same model is right
    rewrites: tuple[str, ...] | None = None  # None if they were not bisected


@dataclass(frozen=True)
class Part:
    """A piece of the model, with inputs and outputs from the reference."""

    model: ir.Model
    feeds: dict[str, Array]
    expected: dict[str, Array]
    failing: Engine | None  # if it goes wrong by itself

    def save(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        model, inputs, expected = (folder / name for name in PART_FILES)
        ir.save(self.model, model)
        write_tensors(inputs, self.feeds, "input")
        write_tensors(expected, self.expected, "output")


class Debugger:
    def __init__(
        self, engine: Engine, model: Model, feeds: Mapping[str, Array], tolerances: Tolerances
    ) -> None:
        """`model` has the exported weights, and ONNX Runtime computes all of its tensors."""
        self.engine, self.model, self.feeds, self.tolerances = engine, model, feeds, tolerances
        self.outputs = engine.run(feeds)
        names = model.choose([*model.tensors, *self.outputs], ())
        self.expected = {**feeds, **OnnxRuntime(model, names).run(feeds)}
        self.differences = compare(self.outputs, self.expected, tolerances)

    def investigate(self, progress: Progress, *, bisects: bool) -> tuple[Finding, Part] | None:
        """None if the outputs are right and finite."""
        if all(x.passed for x in self.differences):
            broken = [name for name, x in self.outputs.items() if not _is_finite(x)]
            return self._in_the_model(broken[0]) if broken else None
        progress("reading tensors", 0, 1)
        stored = stored_tensors(self.engine, self.feeds, self.expected.keys() - self.feeds.keys())
        checked = {
            name: difference(name, x.array, self.expected[name], self.tolerances)
            for name, x in stored.items()
        }
        wrong = {name: stored[name] for name, x in checked.items() if not x.passed}
        first = checked[next(iter(wrong))] if wrong else self._wrong_output()
        if first.nans[1] + first.infinities[1] > first.nans[0] + first.infinities[0]:
            return self._in_the_model(first.name)
        number = stored[first.name].kernel
        known = [name for name, x in stored.items() if x.kernel < number]
        large = self._too_large(first, known)
        if large and self.expected[large].dtype == F16:  # the reference went on from a wider copy
            return self._in_the_model(large)
        progress("cutting", 0, 1)
        part = self._reproducing(known, wrong or {first.name: stored[first.name]})
        if large is None and part.failing:
            part = self._shortened(part, known)
        tensor = large or (next(iter(part.expected)) if part.failing else first.name)
        finding = self._finding("overflow" if large else "divergence", tensor)
        kernel = kernels_of(self.engine._program, {})[number]
        finding = replace(finding, first_stored=first, kernel=kernel)
        if bisects and not large:
            progress("bisecting rewrites", 0, 1)
            finding = self._with_blame(finding, part)
        return finding, part

    def _wrong_output(self) -> Difference:
        return next(x for x in self.differences if not x.passed)

    def _finding(self, cause: str, tensor: str) -> Finding:
        return Finding(cause, tensor, self.model.node_of(tensor), _peak(self.expected[tensor]))

    def _in_the_model(self, name: str) -> tuple[Finding, Part]:
        """Follow infinities and NaN back through the reference, to where they begin."""
        while True:
            operands = [x for x in self.model.operands_of(name) if x in self.expected]
            if not (broken := [x for x in operands if not _is_finite(self.expected[x])]):
                return self._finding("model", name), self._cut([name], operands, tries=False)
            name = broken[0]

    def _too_large(self, first: Difference, known: Sequence[str]) -> str | None:
        """The first tensor around a kernel that float16 cannot hold, if that kernel overflowed."""
        if not first.nans[0] + first.infinities[0]:
            return None
        behind = self._behind([first.name], known) | {first.name}
        has_halves = any(x.precision == "float16" for x in kernels_of(self.engine._program, {}))
        for name, array in self.expected.items():
            if name in behind and array.dtype == F16 and np.isposinf(array).any():
                return name
            if name in behind and has_halves and _peak(array) > limits(F16)[1]:
                return name
        return None

    def _behind(self, names: Iterable[str], stops: Sequence[str] = ()) -> set[str]:
        found, todo, ends = set[str](), list(names), set(stops)
        while todo:
            new = set(self.model.operands_of(todo.pop())) - found
            found |= new
            todo += new - ends
        return found

    def _reproducing(self, known: Sequence[str], wrong: Mapping[str, Stored]) -> Part:
        """A cut changes what is fused and rounded at its ends, so a wider one may be needed."""
        kernels = sorted({x.kernel for x in wrong.values()})
        parts = []
        for count in sorted({min(window, len(kernels)) for window in WINDOWS}):
            inside = [name for name, x in wrong.items() if x.kernel in kernels[:count]]
            behind = self._behind(inside, known)
            parts.append(self._cut([name for name in inside if name not in behind], known))
            if parts[-1].failing:
                return parts[-1]
        return parts[0]

    def _shortened(self, part: Part, known: Sequence[str]) -> Part:
        """Bisect for the earliest tensor at which a failing part can end and still fail."""
        inside = self._behind(part.expected, known) - {*known, *self.feeds}
        names = [name for name in self.expected if name in inside]
        while names:
            middle = len(names) // 2
            if (shorter := self._cut([names[middle]], known)).failing:
                part, names = shorter, names[:middle]
            else:
                names = names[middle + 1 :]
        return part

    def _cut(self, outputs: Sequence[str], known: Sequence[str], *, tries: bool = True) -> Part:
        model = self.model.part(outputs, {x: self.expected[x] for x in [*self.feeds, *known]})
        names = [x.name or "" for x in model.graph.inputs if x.const_value is None]
        feeds, expected = ({x: self.expected[x] for x in side} for side in (names, outputs))
        part, settings = Part(model, feeds, expected, None), self.engine._file.durable.settings
        if not tries:
            return part
        try:
            engine = tempra.build(
                ir.to_proto(model),
                device=self.engine.device,
                precision=settings.precision,
                optimization_level=settings.optimization_level,
                skip_rewrites=settings.skipped_rewrites,
                calibration=[feeds] if settings.ranges else None,
            )
            return part if self._is_right(engine, feeds) else replace(part, failing=engine)
        except Error:  # it cannot stand alone
            return part

    def _is_right(self, engine: Engine, feeds: Mapping[str, Array]) -> bool:
        return all(x.passed for x in compare(engine.run(feeds), self.expected, self.tolerances))

    def _with_blame(self, finding: Finding, part: Part) -> Finding:
        """A part builds faster, but the verdict must hold for the whole."""

        def whole_is_right(engine: Engine) -> bool:
            return self._is_right(engine, self.feeds)

        if part.failing:
            guilty = guilty_rewrites(part.failing, lambda x: self._is_right(x, part.feeds))
            if not guilty or whole_is_right(rebuilt(self.engine, guilty)):
                return replace(finding, rewrites=tuple(guilty))
        elif whole_is_right(rebuilt(self.engine)):
            return replace(finding, is_stale=True)
        return replace(finding, rewrites=tuple(guilty_rewrites(self.engine, whole_is_right)))


def _is_finite(array: Array) -> bool:
    return not is_float(array.dtype) or bool(np.isfinite(array).all())


def _peak(array: Array) -> float:
    magnitudes = np.abs(array.astype(np.float64)) if is_float(array.dtype) else np.zeros(0)
    return float(magnitudes[magnitudes < MASK_MAGNITUDE].max(initial=0))
