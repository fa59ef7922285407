"""A compiled model, ready to run."""

from __future__ import annotations

import functools
import os
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from tempra.api import programs, stored_weights
from tempra.api.bindings import Binding, Bindings, input_shapes, outputs_at
from tempra.api.context import Context, checked_limit, checked_output_names, checked_state
from tempra.api.options import Budget, checked_budget
from tempra.api.summary import Summary, automatic_budget, check_profile, summarize
from tempra.api.untied import UntiedEngine
from tempra.errors import DeviceError, InputError, ShapeError, listed
from tempra.host import usable_cores
from tempra.program.engine_file import Durable, EngineFile
from tempra.program.files import check_destination, write_atomically
from tempra.program.records import Profile, Program
from tempra.program.settings import Layer
from tempra.runtime.claims import share_of
from tempra.runtime.context import DeviceContext, LinkedProgram
from tempra.runtime.devices import Device
from tempra.runtime.drivers.interface import Share
from tempra.runtime.execution.shapes import bind_inputs
from tempra.runtime.execution.streaming import Residency, size_of
from tempra.runtime.forks import reset_after_fork
from tempra.runtime.recorder import recorded
from tempra.runtime.state import State
from tempra.runtime.streams import Future, RunQueue, Stream
from tempra.symbolic.buffer import Role


class _Linked:
    """One set of weights on the device. A run that began with it ends with it."""

    def __init__(self, executable: LinkedProgram, untied: UntiedEngine) -> None:
        self.executable, self.untied = executable, untied
        self.idle: defaultdict[Share, list[DeviceContext]] = defaultdict(list)


class Engine:
    """A compiled model on one device. Get one from `tempra.build` or `tempra.load`."""

    def __init__(
        self,
        file: EngineFile,
        program: Program,
        device: Device,
        threads: int | None,
        budget: Budget = None,
    ) -> None:
        self._file, self._program, self._device, self._threads = file, program, device, threads
        self._inputs, self._outputs = Bindings.of(program.inputs), Bindings.of(program.outputs)
        self._profiles, self._queue = range(len(program.profiles)), RunQueue(device)
        self._contexts = weakref.WeakValueDictionary[int, Context]()
        self._changing = threading.Lock()
        self._link: _Linked | None = None
        self._install(file, self._residency_for(budget))
        reset_after_fork(self)

    def __repr__(self) -> str:
        inputs, outputs = ([x.name for x in bindings] for bindings in (self.inputs, self.outputs))
        return f"<tempra.Engine {inputs} -> {outputs}, {self.precision} on {self.device}>"

    # What it is

    @property
    def inputs(self) -> Bindings:
        return self._inputs

    @property
    def outputs(self) -> Bindings:
        return self._outputs

    @recorded
    def outputs_for(self, shapes: Mapping[str, Sequence[int]]) -> Bindings:
        """The outputs for inputs of these shapes. Only sizes that come from data stay free."""
        return outputs_at(self._program, shapes)

    @property
    def device(self) -> str:
        return str(self._device)

    @property
    def precision(self) -> str:
        return self._file.durable.settings.precision

    @property
    def layer_precisions(self) -> dict[str, Layer]:
        """By node: the `precision` of each product and of whatever stayed wider, and the `reason`.

        A build with `max_error` also gives each layer's `error` and `gain`.
        """
        return dict(self._file.durable.settings.layers)

    @property
    def metadata(self) -> dict[str, str]:
        """The model's own `metadata_props`, such as an alphabet or the names of classes."""
        import onnx

        entries = onnx.load_from_string(self._file.durable.model).metadata_props
        return {x.key: x.value for x in entries if not x.key.startswith("tempra.")}

    @property
    def profiles(self) -> tuple[Profile, ...]:
        """For each profile, (min, opt, max) of every free dimension. A max of None is no limit."""
        return tuple(map(dict, self._program.profiles))

    @recorded
    def summary(self, profile: int = 0) -> Summary:
        return summarize(
            self._file,
            self._program,
            profile,
            threads=self._most_threads(),
            budget=self.weight_budget,
            free_bytes=self._free_bytes(),
        )

    # Running

    @recorded
    def run(
        self,
        feeds: Mapping[str, Any],
        *,
        state: State | None = None,
        output_names: Iterable[str] | None = None,
        max_bytes: int | None = None,
    ) -> dict[str, Any]:
        """Run on a mapping from input names to arrays, from any thread, at a shape of any profile.

        The results are the caller's to keep, in the model's order. They are NumPy arrays, unless
        some input is on the GPU: then they stay there, as `tempra.Tensor`.

        Args:
            feeds: An array or a tensor for each input.
            state: One from `engine.state`, which gives some inputs and keeps some outputs.
            output_names: Give only these outputs. The others never leave a GPU, and with a state
                the run ends once nothing else is left to compute.
            max_bytes: Refuse the run before its activations and outputs take more memory than this.
        """
        names = None if output_names is None else checked_output_names(self._program, output_names)
        limit = None if max_bytes is None else checked_limit("max_bytes", max_bytes)
        linked, share = self._link or self._linked(), share_of(self._device)
        idle = linked.idle[share]
        try:
            context = idle.pop()
        except IndexError:
            context = linked.executable.context(self._profiles, share)
        try:
            if state is None:
                return context.run(feeds, None, names, limit)
            return checked_state(state)._run(context, feeds, None, names, limit)
        except InputError as error:
            self._explain_weights_in(feeds, error)
            raise
        except ShapeError:
            is_plain = state is None and limit is None
            if not is_plain or not (untied := linked.untied.for_feeds(feeds)):
                raise
        finally:
            idle.append(context)
        return untied.run(feeds, output_names=names)

    def _explain_weights_in(self, feeds: Any, error: InputError) -> None:
        """Old exporters list weights as inputs, and other runtimes let callers feed those."""
        for name in feeds if isinstance(feeds, Mapping) else ():
            if name in self._file.durable.weights and f"no input {name!r}" in error.message:
                error.hint = (
                    "it is an initializer; "
                    f"to feed it, build with input_shapes={{{name!r}: [its shape]}}"
                )

    @recorded
    def run_async(
        self, feeds: Mapping[str, Any], *, stream: Stream | int | None = None
    ) -> Future[dict[str, Any]]:
        """Queue `run` on a stream, by default the engine's own. Its future can also be awaited.

        Given the handle of a CUDA stream, the run follows what is queued there by now. The feeds
        must not change until the future is done.
        """
        return self._queue.add(self.run, stream, feeds)

    @recorded
    def context(self, profile: int = 0, *, memory: Any = None) -> Context:
        """A context of the caller's own, which takes the shapes of one profile.

        It keeps its activations in `memory`, a tensor on the engine's device, if one is given.
        """
        check_profile(self._program, profile)
        if not self._file.durable.missing:
            self._linked()
        context = Context(self, profile, memory)
        self._contexts[id(context)] = context
        return context

    @recorded
    def state(
        self, capacity: int | None = None, *, sizes: Mapping[str, int] | None = None
    ) -> State:
        """Tensors that stay on the device, and that each `run(feeds, state=state)` updates.

        They are the inputs that `build` was given as `state`, or that have the usual names.
        Caches start empty, and tensors of a fixed size as zeros.

        Args:
            capacity: The most entries that a cache can grow to.
            sizes: By name, the free dimensions of the state's inputs that no other input has.
        """
        return State(self._program, self._device, capacity, sizes)

    # Memory

    @recorded
    def memory_for(self, shapes: Mapping[str, Sequence[int]]) -> int | None:
        """The bytes of activations, scratch space and outputs in a run on inputs of these shapes.

        It is None if that depends on the data. `run(feeds, max_bytes=...)` can still limit it.
        """
        program = self._program
        sizes = bind_inputs(program, self._profiles, input_shapes(program, shapes))
        if program.script:
            return None
        return self._linked().executable.bytes_at(sizes)

    @recorded
    def trim(self, keep_bytes: int = 0, *, spare_busy: bool = False) -> None:
        """Give back the memory that `run` keeps after a run that needed more than `keep_bytes`.

        With `spare_busy`, memory stays if a run has used a quarter of it since the last call.
        """
        keep_bytes = checked_limit("keep_bytes", keep_bytes)
        for idle in [*self._link.idle.values()] if self._link else ():
            for context in idle.copy():
                runner = context.runner
                is_busy = spare_busy and 4 * runner.recent_bytes >= runner.peak_bytes
                runner.recent_bytes = 0
                if runner.peak_bytes > keep_bytes and not is_busy:
                    with suppress(ValueError):  # A run has just taken it.
                        idle.remove(context)

    # Weights

    @property
    def weights(self) -> Bindings:
        """Those that `refit` can change, with the types in which they are stored."""
        stored = stored_weights.refittable(self._file.durable, self._program.pinned)
        return Bindings(Binding(name, x.dtype, x.shape) for name, x in stored.items())

    @property
    def missing_weights(self) -> tuple[str, ...]:
        """Those that a stripped engine still needs before it can run."""
        return tuple(x.name for x in self.weights if x.name in self._file.durable.missing)

    @recorded
    def refit(self, weights: Any, *, calibration: Any = None, keep_ranges: bool = False) -> None:
        """Take new weights by their ONNX names: a mapping, an ONNX model or a safetensors file.

        If any is refused, none is taken. Runs in progress finish with the old weights.

        Other weights for a calibrated engine need `calibration`, real inputs as `build` takes them,
        to measure the ranges and compile again; or `keep_ranges`, if the old ranges still hold.
        """

        def run_of(durable: Durable, program: Program, device: Device) -> Any:
            return Engine(EngineFile(durable, ()), program, device, self._threads).run

        with self._changing:
            file, program = stored_weights.refit(
                self._file,
                self._program,
                self._device,
                weights,
                calibration=calibration,
                keep_ranges=keep_ranges,
                run_of=run_of,
            )
            residency = self._residency
            if program is not self._program:
                budget = self.weight_budget if residency.streamed else None
                residency = Residency.of(program, budget)
            self._install(file, residency)
            self._program = program

    @property
    def weight_budget(self) -> int:
        """The most bytes of weights that stay on the device. The rest are streamed in each run.

        It can be set to a number, to "auto" for as many as fit, or to None for all.
        """
        return self._residency.budget

    @weight_budget.setter
    @recorded
    def weight_budget(self, budget: Budget) -> None:
        with self._changing:
            if (residency := self._residency_for(budget)).budget != self.weight_budget:
                self._install(self._file, residency)

    # The file

    @property
    def targets(self) -> tuple[str, ...]:
        """The machines that the file has a program for, which this release can run."""
        return tuple(stored.target.name for stored in programs.current(self._file))

    @recorded
    def add_target(self, target: str) -> None:
        """Compile for one more machine, such as "sm_90" or "avx512", which then need not."""
        with self._changing:
            self._file = programs.with_target(self._file, target)

    @recorded
    def save(self, path: str | os.PathLike[str], *, strip: bool = False) -> None:
        """Write the engine to one file, which needs neither the model nor its weights again.

        With `strip`, the file has no weights that `refit` could give it.
        """
        check_destination("path", path)
        write_atomically(path, self._to_save(strip).pieces())

    def to_bytes(self, *, strip: bool = False) -> bytes:
        """What `save` would write."""
        return b"".join(self._to_save(strip).pieces())

    def _to_save(self, strip: bool) -> EngineFile:
        file = self._file
        missing = frozenset(file.durable.weights.keys() - self._program.pinned)
        return replace(file, durable=replace(file.durable, missing=missing)) if strip else file

    # The weights on the device

    def _install(self, file: EngineFile, residency: Residency) -> None:
        """Everything that can fail comes before anything changes."""
        contexts = [x for reference in self._contexts.valuerefs() if (x := reference())]
        if any(context.was_captured for context in contexts):
            raise InputError(
                "the weights cannot change while a CUDA graph that was captured from one of "
                "the engine's contexts may still use the old ones",
                hint="drop the graph, close that context, and capture again afterwards",
            )
        link, reads_in_place = None, False
        if self._device.runs(self._program.target) and not file.durable.missing:
            reads_in_place = self._device.driver.shares_host_memory
            if residency.streamed and reads_in_place:
                file = stored_weights.on_disk(file)
            budget = residency.budget if residency.streamed else None
            make = functools.partial(
                Engine, device=self._device, threads=self._threads, budget=budget
            )
            link = _Linked(
                LinkedProgram(self._device, residency, file.durable.weights, self._threads),
                UntiedEngine(file, residency.program, self._device, make),
            )
        in_place = residency.resident if reads_in_place else ()
        kept = (buffer.name for buffer in in_place if buffer.role is Role.WEIGHT)
        stored_weights.forget_pages(file.durable, kept)
        self._file, self._residency, self._link = file, residency, link
        for context in contexts:
            context._free_old_weights()

    def _linked(self) -> _Linked:
        if self._link:
            return self._link
        if missing := self.missing_weights:
            raise InputError(
                f"the engine is stripped, and still lacks {len(missing)} weight(s): "
                f"{listed(missing)}",
                hint="give them to engine.refit; engine.missing_weights lists them all",
            )
        raise DeviceError(
            f"the engine was built for {self._program.target.name}, which this machine is not",
            hint="save it and load it there, or build it without `target`",
        )

    def _residency_for(self, budget: Budget) -> Residency:
        if (budget := checked_budget(budget)) == "auto":
            free = self._free_bytes()
            budget = free and automatic_budget(self._program, self._most_threads(), free)
        return Residency.of(self._program, budget)

    def _free_bytes(self) -> int | None:
        """What the device has for this engine, if it is the one that the engine was built for."""
        if not self._device.runs(self._program.target):
            return None
        held = sum(map(size_of, self._residency.resident)) if self._link else 0
        return self._device.driver.free_bytes() + held

    def _most_threads(self) -> int:
        return self._threads or usable_cores()

    def _after_fork(self) -> None:
        self._changing = threading.Lock()
