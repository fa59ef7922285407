"""From a file and the options to an engine and its inputs. Quick checks come before long work."""

from __future__ import annotations

import logging
import sys
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx_ir as ir

import tempra
from tempra.api import is_engine
from tempra.api.view import EngineView
from tempra.cli.groups import flag, given
from tempra.cli.inputs import Batches, Inputs, Tensors, read_inputs
from tempra.cli.options import Building, Choosing, Feeding, Loading, byte_count
from tempra.cli.spellings import parse_input_shapes, parse_overrides, parse_range, parse_state
from tempra.cli.terminal import progress_bar
from tempra.errors import Error, InputError, listed
from tempra.tools import feeds as seeding
from tempra.tools.destinations import check_destinations
from tempra.tools.models import Model
from tempra.tools.probing import read_tensors

log = logging.getLogger("tempra")

_SEEDED_BATCHES = 4


class Session:
    def __init__(
        self,
        source: Path,
        loading: Loading,
        building: Building,
        feeding: Feeding | None = None,
        choosing: Choosing | None = None,
        *,
        only_times: bool = False,
    ) -> None:
        """With `only_times`, results do not matter, so calibration may use made-up inputs."""
        self._only_times = only_times
        self.source, self.is_engine = source, is_engine(source)
        self.loading, self.building = loading, building
        self.feeding, self.choosing = feeding or Feeding(), choosing or Choosing()
        self._load_options = load_options(loading)
        if loading.keep_ranges and not loading.weights:
            raise InputError("--keep-ranges needs --weights")
        idle = [name for name in given(building) if name != "calibration" or not loading.weights]
        if self.is_engine and (refused := ", ".join(map(flag, idle))):
            raise InputError(
                f"{source} is already built, so {refused} would have no effect",
                hint="give the ONNX model instead, or leave out the build options",
            )
        for module in loading.plugins or ():
            from tempra import plugins

            plugins.load(module)

    def will_write(self, *paths: Path | None, reads: Path | None = None) -> None:
        building, inputs = self.building, self.feeding.inputs or ()
        fed = (Path(x) for text in inputs for x in (text, text.rpartition("=")[2]))
        read = [self.source, self.loading.weights, reads, *(building.calibration or ()), *fed]
        for name in self.loading.plugins or ():
            read.append(Path(getattr(sys.modules.get(name), "__file__", None) or name))
        check_destinations([*paths, building.timing_cache, building.calibration_cache], read)

    @cached_property
    def model(self) -> Model:
        if self.is_engine:
            return Model.inside(self.source)
        model = Model.read(self.source, plugin_override=self.building.plugin_override)
        try:
            return model.settled(self._input_shapes)
        except Error:  # A build will report it, and `inspect` must still describe the model.
            if self._input_shapes:
                raise
            return model

    @property
    def _input_shapes(self) -> dict[str, list[int | str | None]]:
        return parse_input_shapes(self.building.input_shape or ())

    @cached_property
    def output_names(self) -> list[str]:
        wanted = [*self.model.tensors] * self.choosing.all_outputs + (self.choosing.outputs or [])
        return self.model.choose(wanted, self.choosing.exclude or ())

    # The engine

    @cached_property
    def engine(self) -> tempra.Engine:
        if given(self.feeding):
            self._inputs  # noqa: B018 - a mistake in it need not wait for a build
        engine = tempra.load(self.source, **self._load_options) if self.is_engine else self._built()
        if self.loading.weights:
            self._refit(engine)
        return engine

    @property
    def runnable(self) -> tempra.Engine:
        if self.engine.missing_weights:
            raise InputError(
                f"{self.source} is stripped of weights", hint="give them with --weights"
            )
        return self.engine

    def to_bytes(self) -> bytes:
        """The engine for another process to load. A saved one need not fit this machine."""
        is_ready = self.is_engine and not self.loading.weights
        return self.source.read_bytes() if is_ready else self.engine.to_bytes()

    def _refit(self, engine: tempra.Engine) -> None:
        """The data of --calibration serves the new weights too, if it serves any ranges."""
        paths, keep_ranges = self.building.calibration, self.loading.keep_ranges
        is_for_refit = self.is_engine or (EngineView(engine).settings.ranges and not keep_ranges)
        data = Batches(paths, self.model) if paths and is_for_refit else None
        engine.refit(self.loading.weights, calibration=data, keep_ranges=keep_ranges)

    def _built(self) -> tempra.Engine:
        options = given(self.building) | self._load_options
        profiles = [parse_range(text, self.model) for text in options.pop("range", ())]
        if not profiles and given(self.feeding):
            profiles = [
                {name: (0, max(size, 1), None) for name, size in self._inputs.sizes.items()}
            ]
        if "state" in options:
            options["state"] = parse_state(options["state"])
        if "override" in options:
            options["precision_overrides"] = parse_overrides(options.pop("override"))
        if options.pop("input_shape", None):
            options["input_shapes"] = self._input_shapes
        options["cache"] = not options.pop("no_cache", False)
        if "skip_rewrite" in options:
            options["skip_rewrites"] = options.pop("skip_rewrite")
        if "calibration" in options:
            options["calibration"] = Batches(options["calibration"], self.model)
        elif self._calibrates_on_inputs:
            options["calibration"] = self._stand_in_batches(profiles)
            if cache := options.pop("calibration_cache", None):
                log.warning("%s is not written, since only --calibration data may fill it", cache)
        options.pop("trust_code", None)  # A model brings no code.
        budget = options.pop("weight_budget", None)
        model = (
            ir.to_proto(self.model.part(self.output_names)) if given(self.choosing) else self.source
        )
        with progress_bar() as progress:
            engine = tempra.build(model, profiles=profiles or None, progress=progress, **options)
        engine.weight_budget = budget
        return engine

    def _stand_in_batches(self, profiles: list[dict[str, Any]]) -> list[Tensors]:
        if self._has_real_inputs:
            log.warning("calibrating on the one batch of --inputs; give --calibration for accuracy")
            return [self._inputs.arrays]
        log.warning("calibrating on made-up inputs, which is good for timing only")
        sizes = seeding.optimum(self.model.profiles(profiles)[0]) | self._inputs.sizes
        seeds = range(self._seed, self._seed + _SEEDED_BATCHES)
        return [seeding.completed_feeds(self.model, sizes, self._inputs.arrays, x) for x in seeds]

    @property
    def _has_real_inputs(self) -> bool:
        return bool(self.feeding.inputs) and self._inputs.arrays.keys() == self.model.inputs.keys()

    @property
    def _calibrates_on_inputs(self) -> bool:
        """Whether the run's inputs stand in for calibration data. Made-up ones ruin the ranges."""
        building, cache = self.building, self.building.calibration_cache
        precisions = [building.precision or "", *parse_overrides(building.override or ()).values()]
        has_cache = cache and cache.exists() and cache.read_bytes().strip()
        needs_ranges = bool({"int8", "fp8"} & {name.lower() for name in precisions})
        if not needs_ranges or building.calibration or has_cache or self.model.is_quantized:
            return False
        return self._only_times or self._has_real_inputs

    def only_for_runs(self) -> list[str]:
        """The options that were given, and that getting the engine does not read."""
        is_tuned = not self.is_engine and not self.building.range  # for the sizes of the inputs
        is_read = is_tuned or self._calibrates_on_inputs
        read = {"shapes", "inputs", "iteration"} if is_read else set()
        idle = [name for name in given(self.feeding) if name not in read]
        return idle + ["weight_budget"] * (self.loading.weight_budget is not None)

    # Running it

    @cached_property
    def profile(self) -> int:
        profiles, number = seeding.profiles_of(self.engine), self.feeding.use_profile
        if number is not None and number >= len(profiles):
            raise InputError(
                f"the engine has no profile {number}", hint=f"choose from 0 to {len(profiles) - 1}"
            )
        return seeding.first_that_fits(profiles, self._asked) if number is None else number

    @cached_property
    def sizes(self) -> dict[str, int]:
        return seeding.optimum(seeding.profiles_of(self.engine)[self.profile]) | self._asked

    @property
    def missing_inputs(self) -> list[str]:
        return [name for name in self.model.inputs if name not in self._inputs.arrays]

    @cached_property
    def feeds(self) -> Tensors:
        arrays, missing = self._inputs.arrays, self.missing_inputs
        if missing and self.feeding.inputs:
            log.warning("no file gives %s, so seeded values stand in", listed(missing))
        if not missing and self.feeding.seed is not None:
            log.warning("--seed has no effect, since files give every input")
        feeds = seeding.completed_feeds(self.model, self.sizes, arrays, self._seed)
        if self.feeding.use_profile is not None:
            self.runnable.context(self.profile).run(feeds)
        return seeding.as_declared(self.runnable, feeds)

    def run(self) -> Tensors:
        """A saved engine is not changed for inner tensors: they are read from its memory."""
        if not (self.is_engine and given(self.choosing)):
            return self.engine.run(self.feeds)
        names, exact = self.output_names, self.choosing.outputs or ()
        return read_tensors(
            self.engine, self.feeds, names, required=[x for x in names if x in exact]
        )

    @property
    def _asked(self) -> dict[str, int]:
        """The sizes and the integer values that the user gave, and that a profile limits."""
        profile = seeding.profiles_of(self.engine)[0]
        return self._inputs.sizes | seeding.limited_values(profile, self._inputs.arrays)

    @property
    def _seed(self) -> int:
        return self.feeding.seed or 0

    @cached_property
    def _inputs(self) -> Inputs:
        return read_inputs(self.feeding, self.model)


def load_options(loading: Loading) -> dict[str, Any]:
    """For `tempra.load`."""
    options = given(loading)
    for name in ("weights", "plugins", "keep_ranges"):
        options.pop(name, None)
    if options.pop("distrust_code", False):
        options["trust_code"] = False
    if (budget := options.get("weight_budget")) is not None:
        options["weight_budget"] = "auto" if budget.lower() == "auto" else byte_count(budget)
    return options
