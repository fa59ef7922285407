"""`polygraphy run --tempra`. Polygraphy imports this for every run, so it loads nothing heavy."""

from __future__ import annotations

import os
import time
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from polygraphy import util
from polygraphy.backend.base import BaseRunner
from polygraphy.common import TensorMetadata
from polygraphy.logger import G_LOGGER
from polygraphy.tools.args import ModelArgs, OnnxLoadArgs
from polygraphy.tools.args.base import BaseRunnerArgs
from polygraphy.tools.script import make_invocable

import tempra

_OPTIONS = {
    "device": (str, "cpu, cuda or cuda:N. By default, a GPU if one is usable."),
    "precision": (str, "fp32 (the default), tf32, fp16 or bf16."),
    "optimization_level": (int, "0 to 5: how many GPU kernels are timed."),
}


def argument_groups() -> list[BaseRunnerArgs]:
    """The entry point."""
    return [TempraRunnerArgs()]


class TempraRunnerArgs(BaseRunnerArgs):
    """
    Tempra Inference: running inference with Tempra.

    Depends on:

        - ModelArgs
        - OnnxLoadArgs
    """

    def get_name_opt_impl(self) -> tuple[str, str]:
        return "Tempra", "tempra"

    def add_parser_args_impl(self) -> None:
        for name, (kind, text) in _OPTIONS.items():
            self.group.add_argument(f"--tempra-{name.replace('_', '-')}", type=kind, help=text)

    def parse_impl(self, args: Any) -> None:
        given = {name: getattr(args, f"tempra_{name}") for name in _OPTIONS}
        self.options = {name: value for name, value in given.items() if value is not None}

    def add_to_script_impl(self, script: Any) -> None:
        file, loader = self.arg_groups[ModelArgs], self.arg_groups[OnnxLoadArgs]
        is_changed = file.model_type != "engine" and loader.must_use_onnx_loader()
        model = loader.add_to_script(script) if is_changed else file.path
        script.add_import(imports=["TempraRunner"], frm=__name__)
        script.add_runner(make_invocable("TempraRunner", model, **self.options))


class TempraRunner(BaseRunner):
    """Runs an engine, an engine's file, or a model, which `options` are passed to the build of.

    Each may also be given as a function that returns it.
    """

    def __init__(self, model: Any, name: str | None = None, **options: Any) -> None:
        super().__init__(name=name, prefix="tempra-runner")
        self._model, self._options = model, options

    def activate_impl(self) -> None:
        from tempra.api import is_engine

        model, _ = util.invoke_if_callable(self._model)
        with _reported():
            is_file = isinstance(model, (str, os.PathLike)) and is_engine(model)
            if not is_file and not isinstance(model, tempra.Engine):
                self.engine = tempra.build(model, **self._options)
            elif unused := self._options.keys() - ({"device"} if is_file else set()):
                G_LOGGER.critical(f"{model} is built already, so it cannot take {sorted(unused)}")
            else:
                self.engine = tempra.load(model, **self._options) if is_file else model

    def get_input_metadata_impl(self) -> TensorMetadata:
        described = TensorMetadata()
        for x in self.engine.inputs:
            described.add(x.name, x.dtype, x.shape)
        return described

    def infer_impl(self, feed_dict: Mapping[str, Any]) -> OrderedDict[str, Any]:
        feeds = {name: util.array.to_numpy(x) for name, x in feed_dict.items()}
        began = time.perf_counter()
        with _reported():
            results = self.engine.run(feeds)
        self.inference_time = time.perf_counter() - began
        return OrderedDict(results)

    def deactivate_impl(self) -> None:
        del self.engine


@contextmanager
def _reported() -> Iterator[None]:
    try:
        yield
    except tempra.Error as error:
        G_LOGGER.critical(str(error))
