"""From what the caller asks about precision to the settings that a build follows."""

from __future__ import annotations

import itertools
import os
from collections.abc import Mapping
from dataclasses import dataclass

from tempra.errors import InputError, choose_from
from tempra.importer.model import declared_inputs
from tempra.importer.source import ModelSource, flat_model
from tempra.precision import budget
from tempra.precision.calibration.batches import Data, batches
from tempra.precision.calibration.ranges import calibrated
from tempra.precision.calibration.statistics import METHODS
from tempra.precision.interface import TrialBuilder
from tempra.precision.overrides import RequestedPrecisions, with_overrides
from tempra.precision.plan import warn_if_emulated
from tempra.program.engine_file import Durable
from tempra.program.files import check_destination


@dataclass(frozen=True)
class PrecisionOptions:
    """The arguments of `tempra.build` that refine its `precision`."""

    overrides: Mapping[str, str] | None
    data: Data | None
    cache: str | os.PathLike[str] | None
    method: str | None
    max_error: float | None

    def applied(self, durable: Durable, trials: TrialBuilder) -> Durable:
        if self.overrides is not None:
            durable = with_overrides(durable, self.overrides)
        in_bytes = RequestedPrecisions.of_build(durable.settings).has_bytes
        method = self._checked_method(in_bytes)
        data = None
        if self.data is not None:
            inputs = declared_inputs(flat_model(ModelSource(durable.model, {})))
            data = batches(self.data, list(inputs))
        samples, precision = [], durable.settings.precision
        if self.max_error is not None:
            budget.check_budget(self.max_error, precision, bool(data), trials.runs_here)
            assert data is not None
            samples = list(itertools.islice(map(budget.copied, data), budget.MOST_BATCHES))
            data = itertools.chain(samples, data)
        if in_bytes:
            durable = calibrated(durable, data, self.cache, method, trials)
        if self.max_error is not None:
            durable = budget.within_budget(durable, samples, self.max_error, trials)
        warn_if_emulated(durable.settings, trials.hardware)
        return durable

    def _checked_method(self, in_bytes: bool) -> str | None:
        """The calibration method's name. An argument that would do nothing is refused."""
        given = {
            "calibration": None if self.max_error is not None else self.data,
            "calibration_cache": self.cache,
            "calibration_method": self.method,
        }
        for name, value in given.items():
            if value is not None and not in_bytes:
                raise InputError(
                    f"`{name}` was given, but nothing is to be in 8 bits",
                    hint='choose precision="int8" or "fp8"',
                )
        if self.cache is not None:
            check_destination("calibration_cache", self.cache)
        if self.method is None:
            return None
        if (method := str(self.method).lower().replace("-", "").replace("_", "")) not in METHODS:
            raise InputError(
                f"there is no calibration method {self.method!r}", hint=choose_from("", METHODS)
            )
        if self.data is None:
            raise InputError("`calibration_method` needs data", hint="give it as `calibration`")
        return method
