"""An engine as a callable for Ray Data's `map_batches`."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

import tempra
from tempra.errors import InputError, choose_from
from tempra.serve.samples import Tensors, find_samples

log = logging.getLogger("tempra")


class Scorer:
    """Gives each row the outputs that it would get alone, however Ray cuts the rows into batches.

    Each input is the column of its name, with rows along its first axis. Rows are run together
    where they are independent, and otherwise one at a time.

    Args:
        engine: An engine's bytes, a Ray reference to them, or a path that every node can read.
        keep: Columns to pass on beside the outputs.
        batch_dimension: Declares independent a dimension that cannot be proved so.
        options: For `tempra.load`, such as `device` and `threads`.
    """

    def __init__(
        self,
        engine: Any,
        *,
        keep: Sequence[str] = (),
        batch_dimension: str | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(engine, (bytes, str, os.PathLike)):
            import ray

            engine = ray.get(engine)
        self._engine, self._keep = tempra.load(engine, **options), keep
        self._inputs = [binding.name for binding in self._engine.inputs]
        if hidden := [x.name for x in self._engine.outputs if x.name in keep]:
            raise InputError(
                f"column {hidden[0]!r} cannot be kept, since an output has its name",
                hint="rename the column",
            )
        # This follows from the model, since a size that comes from data may be 1 only by chance.
        row_axes = {(1,), *(x.shape[:1] for x in self._engine.inputs)}
        self._with_rows = {x.name for x in self._engine.outputs if x.shape[:1] in row_axes}
        samples, reason = find_samples(self._engine, batch_dimension, None)
        has_rows = (
            samples
            and len(samples.input_axes) == len(self._inputs)
            and not any([*samples.input_axes.values(), *samples.output_axes.values()])
        )
        self._samples = samples if has_rows else None
        if not has_rows:
            reason += ", which is not the first axis of every tensor" if samples else ""
            log.warning("rows are scored one at a time, since the engine %s", reason)

    def __call__(self, batch: Tensors) -> dict[str, Any]:
        for name in [*self._inputs, *self._keep]:
            if name not in batch:
                raise InputError(f"the data has no column {name!r}", hint=choose_from(name, batch))
        results = list(self._results({name: batch[name] for name in self._inputs}))
        columns = {x.name: _column([r[x.name] for r in results]) for x in self._engine.outputs}
        return {name: batch[name] for name in self._keep} | columns

    def _results(self, columns: Tensors) -> Iterator[Tensors]:
        first = {name: np.asarray(column[0])[None] for name, column in columns.items()}
        is_ragged = any(column.dtype == object for column in columns.values())
        fit = self._samples.fit(first) if self._samples and not is_ragged else None
        start, count = 0, len(columns[self._inputs[0]])
        while start < count:
            sizes = range(min(count - start, fit.largest), 0, -1) if fit else ()
            size = next((n for n in sizes if fit and fit.allows(n)), 1)
            rows = {name: np.stack([*x[start : start + size]]) for name, x in columns.items()}
            outputs = self._engine.run(rows)
            yield {name: x if name in self._with_rows else x[None] for name, x in outputs.items()}
            start += size


def _column(pieces: list[np.ndarray]) -> Any:
    if len({piece.shape[1:] for piece in pieces}) == 1:
        return np.concatenate(pieces)
    return [row for piece in pieces for row in piece]
