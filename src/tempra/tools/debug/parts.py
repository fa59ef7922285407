"""Cut a small part out of a model, which shows a fault by itself."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir

import tempra
from tempra.api import Engine
from tempra.api.view import EngineView
from tempra.errors import Error
from tempra.importer.source import serialized
from tempra.program.files import write_atomically
from tempra.symbolic.dtypes import Array
from tempra.tools.compare.comparison import Tolerances, compare
from tempra.tools.debug.tracing import tensors_behind
from tempra.tools.models import Model
from tempra.tools.tensor_files import write_tensors

PART_FILES = ("part.onnx", "inputs.npz", "expected.npz")
WINDOWS = (1, 2, 4)  # how many stored tensors a cut spans, until it shows the fault by itself


@dataclass(frozen=True)
class ModelPart:
    """A piece of the model, with inputs and outputs from the reference."""

    model: ir.Model
    feeds: dict[str, Array]
    expected: dict[str, Array]
    failing: Engine | None = None  # its engine, if that goes wrong by itself

    def save(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        model, inputs, expected = (folder / name for name in PART_FILES)
        write_atomically(model, [serialized(self.model)])
        write_tensors(inputs, self.feeds, "input")
        write_tensors(expected, self.expected, "output")


@dataclass(frozen=True)
class PartCutter:
    engine: Engine  # Parts are built with its options.
    model: Model
    expected: Mapping[str, Array]  # the inputs and all of the reference's tensors, in order
    tolerances: Tolerances
    announce: Callable[[str], None]  # It is told of each build.

    def cut(self, output: str, known: Sequence[str]) -> ModelPart:
        """What computes `output` from the `known` tensors and the model's inputs."""
        starts = {x: self.expected[x] for x in [*self.model.inputs, *known]}
        model = self.model.part([output], starts)
        names = [x.name or "" for x in model.graph.inputs if x.const_value is None]
        feeds, expected = ({x: self.expected[x] for x in side} for side in (names, [output]))
        return ModelPart(model, feeds, expected)

    def reproducing(self, wrong: Sequence[str], known: Sequence[str]) -> ModelPart:
        """A cut changes what is fused and rounded at its ends, so a wider one may be needed.

        `wrong` is the tensor at fault, and then those that its error passes through.
        """
        parts = []
        for count in sorted({min(window, len(wrong)) for window in WINDOWS}):
            parts.append(self._tried(self.cut(wrong[count - 1], known)))
            if parts[-1].failing:
                return parts[-1]
        return parts[0]

    def shortened(self, part: ModelPart, known: Sequence[str]) -> ModelPart:
        """Bisect for the earliest tensor at which a failing part can end and still fail."""
        inside = tensors_behind(self.model, part.expected, known) - {*known, *self.model.inputs}
        names = [name for name in self.expected if name in inside]
        while names:
            middle = len(names) // 2
            if (shorter := self._tried(self.cut(names[middle], known))).failing:
                part, names = shorter, names[:middle]
            else:
                names = names[middle + 1 :]
        return part

    def is_right(self, engine: Engine, feeds: Mapping[str, Array]) -> bool:
        try:
            outputs = engine.run(feeds)
        except Error:  # The reference ran on these inputs, so the engine is at fault.
            return False
        return all(x.passed for x in compare(outputs, self.expected, self.tolerances))

    def _tried(self, part: ModelPart) -> ModelPart:
        settings = EngineView(self.engine).settings
        self.announce(f"building a part of {len(part.model.graph)} node(s)")
        try:
            engine = tempra.build(
                ir.to_proto(part.model),
                device=self.engine.device,
                precision=settings.precision,
                optimization_level=settings.optimization_level,
                skip_rewrites=settings.skipped_rewrites,
                calibration=[part.feeds] if settings.ranges else None,
                cache=False,
            )
        except Error:  # The part cannot stand alone.
            return part
        return part if self.is_right(engine, part.feeds) else replace(part, failing=engine)
