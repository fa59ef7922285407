"""`InferenceSession`."""

from __future__ import annotations

import functools
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from tempra.compat.onnxruntime import providers as execution_providers
from tempra.compat.onnxruntime.compiled_model import CompiledModel
from tempra.compat.onnxruntime.environment import ignore
from tempra.compat.onnxruntime.errors import translated
from tempra.compat.onnxruntime.installation import real_package
from tempra.compat.onnxruntime.io_binding import IOBinding
from tempra.compat.onnxruntime.model_file import ModelFile, ModelMetadata, NodeArg
from tempra.compat.onnxruntime.options import (
    RunOptions,
    SessionOptions,
    check_run_options,
    log_ignored,
)
from tempra.compat.onnxruntime.trace import RunTrace
from tempra.compat.onnxruntime.values import OrtMemoryInfo, OrtValue, as_runtime_error, on_host
from tempra.errors import Error, located
from tempra.tools.facades.machine import wait_for_stream

log = logging.getLogger("tempra")


class InferenceSession:
    """A model, compiled for the first of its providers that this machine has.

    Libraries read ONNX Runtime's private attributes, so `_model_path` and its kin keep those names.
    """

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[dict[Any, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(path_or_bytes, (str, bytes, os.PathLike)):
            raise TypeError(f"Unable to load from type '{type(path_or_bytes)}'")
        source = os.fspath(path_or_bytes)
        self._model_path = source if isinstance(source, str) else None
        self._model_bytes = source if isinstance(source, bytes) else None
        self._sess_options = options = sess_options or SessionOptions()
        self._trace = RunTrace(options.profile_file_prefix) if options.enable_profiling else None
        if options.optimized_model_filepath:
            _write_optimized_model(source, options, kwargs)
        else:
            log_ignored(options)
            for name in kwargs.keys() & {"disabled_optimizers", "read_config_from_model"}:
                ignore(f"option {name}", options.log_severity_level)
        self._create_inference_session(providers, provider_options)

    def _create_inference_session(
        self, providers: Sequence[Any] | None, provider_options: Sequence[Any] | None
    ) -> None:
        options = self._sess_options
        wanted = execution_providers.requested(
            providers or options._providers, provider_options or None
        )
        usable = execution_providers.usable(wanted)
        settings = execution_providers.settings_of(usable, options.log_severity_level)
        model = ModelFile(self._model_path or self._model_bytes or b"", options)
        compiled, outputs = CompiledModel(model, options, settings), model.outputs
        # Tools that only want the optimized model never run the session, so it builds when used.
        if model.has_all_ranks and not options.optimized_model_filepath:
            try:
                outputs = model.inferred_outputs(compiled.declared_engine())
            except Error as error:
                raise translated(error) from None
        self._sess, self._providers, self._provider_options = compiled, list(usable), usable
        self._inputs_meta, self._outputs_meta = model.inputs, outputs
        if self._trace:
            self._trace.add("session_initialization", self._trace.start)

    # What it is

    def get_inputs(self) -> list[NodeArg]:
        return self._inputs_meta

    def get_outputs(self) -> list[NodeArg]:
        return self._outputs_meta

    def get_overridable_initializers(self) -> list[NodeArg]:
        return self._sess.model.overridable

    def get_modelmeta(self) -> ModelMetadata:
        return self._sess.model.metadata

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_input_memory_infos(self) -> list[OrtMemoryInfo]:
        return [OrtMemoryInfo.of(self._sess.settings.device)] * len(self._inputs_meta)

    def get_output_memory_infos(self) -> list[OrtMemoryInfo]:
        return [OrtMemoryInfo.of(self._sess.settings.device)] * len(self._outputs_meta)

    # Providers

    def get_providers(self) -> list[str]:
        return self._providers

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return self._provider_options

    def set_providers(
        self, providers: Sequence[Any] | None = None, provider_options: Sequence[Any] | None = None
    ) -> None:
        self._create_inference_session(providers, provider_options)

    def disable_fallback(self) -> None:
        """A run that fails is never repeated on another device."""

    def enable_fallback(self) -> None:
        ignore("enable_fallback", self._sess_options.log_severity_level)

    def set_ep_dynamic_options(self, options: Mapping[str, str]) -> None:
        ignore("set_ep_dynamic_options", self._sess_options.log_severity_level)

    def get_tuning_results(self) -> list[Any]:
        """Tempra's tuning is kept in its build cache instead."""
        return []

    def set_tuning_results(self, results: Any, *, error_on_invalid: bool = False) -> None:
        ignore("set_tuning_results", self._sess_options.log_severity_level)

    # Running

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[np.ndarray]:
        return [*map(on_host, self._results(output_names, input_feed, run_options))]

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        results = self._results(output_names, input_dict_ort_values, run_options)
        return [OrtValue(on_host(x)) for x in results]

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[np.ndarray], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """The callback gets the results, `user_data`, and the text of any error."""

        def run_and_call_back(feed: Mapping[str, Any]) -> None:
            results, failure = [], ""
            try:
                results = [*map(on_host, self._results(output_names, feed, run_options))]
            except Error as error:
                failure = Error.__str__(error)  # A callback's text has no status before it.
            except Exception as error:  # noqa: BLE001 - the program is waiting to be told
                failure = repr(error)
            try:
                callback(results, user_data, failure)
            except Exception:
                log.exception("the callback of run_async failed")

        self._sess.check_complete(input_feed)
        _background(os.getpid()).submit(run_and_call_back, dict(input_feed))

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def create_ortvalue_from_shape_and_type(self, *arguments: Any, **keywords: Any) -> OrtValue:
        return OrtValue.ortvalue_from_shape_and_type(*arguments, **keywords)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        if iobinding._session is not self:
            raise ValueError("IOBinding must be used with the session that created it.")
        with as_runtime_error("Error in execution: "):
            if (settings := self._sess.settings).device != "cpu":
                wait_for_stream(settings.device, settings.stream)
            self._traced(run_options, iobinding._run, self._sess)

    def _results(
        self, names: Sequence[str] | None, feed: Mapping[str, Any], options: RunOptions | None
    ) -> list[Any]:
        compiled = self._sess
        compiled.check_complete(feed)
        if isinstance(names, str) and names:
            raise TypeError(f"output_names must be a list, such as [{names!r}]")
        names = names or compiled.output_names
        if compiled.settings.stream:
            wait_for_stream(compiled.settings.device, compiled.settings.stream)
        results = self._traced(options, compiled.run, names, feed)
        return [results[name] for name in names]

    def _traced(self, options: RunOptions | None, run: Callable[..., Any], *arguments: Any) -> Any:
        if options is not None:
            check_run_options(options)
        if not self._trace:
            return run(*arguments)
        with self._trace.timing("model_run"):
            return run(*arguments)

    # Profiling

    def end_profiling(self) -> str:
        """Write the times of the runs so far, and give the file's name."""
        trace, self._trace = self._trace, None
        return trace.save() if trace else ""

    def get_profiling_start_time_ns(self) -> int:
        return self._trace.start if self._trace else 0


@functools.cache
def _background(process: int) -> ThreadPoolExecutor:
    """One for each process, since threads do not survive a fork.

    A run uses every core by itself. The second thread lets it overlap a callback.
    """
    return ThreadPoolExecutor(2, "tempra-run-async")


def _write_optimized_model(source: str | bytes, options: SessionOptions, keywords: Any) -> None:
    """Only ONNX Runtime can write its own rewritten graph, which its tools ask for in this way."""
    with located("optimized_model_filepath"):
        real = real_package()
    theirs = real.SessionOptions()
    theirs.optimized_model_filepath = os.fspath(options.optimized_model_filepath)
    theirs.graph_optimization_level = real.GraphOptimizationLevel(
        int(options.graph_optimization_level)
    )
    for key, value in options._entries.items():
        theirs.add_session_config_entry(key, value)
    for name, size in options._sizes_by_name.items():
        theirs.add_free_dimension_override_by_name(name, size)
    values = [real.OrtValue.ortvalue_from_numpy(x.numpy()) for x in options._initializers.values()]
    if values:
        theirs.add_external_initializers(list(options._initializers), values)
    real.InferenceSession(source, theirs, [execution_providers.CPU], **keywords)
