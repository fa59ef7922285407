"""Calls of a captured graph: finding an engine that fits, keeping it current, and running it."""

from __future__ import annotations

import gc
import operator
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from tempra.api import load
from tempra.compat.torch.captured import Alias, CapturedGraph, NewTensor, evaluated
from tempra.compat.torch.exporting import exported
from tempra.compat.torch.replicas import Replica, check_types
from tempra.compat.torch.weights import bytes_of
from tempra.errors import InputError

MOST_PLANS = 4096  # Beyond this many shapes, they are all forgotten and made again as needed.


class RefitRefusedError(Exception):
    """Its arguments are the places of the changed weights that the engine has compiled in."""


class Specialization:
    """One export of the graph.

    Dynamo uses one graph for all modules of a class, so each set of weights has a replica.
    """

    def __init__(
        self, graph: CapturedGraph, arguments: Sequence[Any], demoted: set[int], options: dict
    ) -> None:
        self._threads = options["threads"]
        module, self.engine = exported(graph, arguments, demoted, options)
        self.module, self.weights_in = module, _picker(module.weights)
        self.replicas: dict[tuple[int, ...], Replica] = {}
        if self.engine:
            types = [arguments[place].dtype for place in module.fed]
            types += [x.dtype for x in (*module.carriers(arguments), *graph.computed.values())]
            check_types(self.engine, types + [arguments[place].dtype for place in module.mutated])
            gc.collect()  # The exporter's garbage refers to the weights, which would look shared.
            weights = self.weights_in(arguments)
            replica = self.replicas[tuple(map(id, weights))] = Replica(self.engine, len(weights))
            replica.watcher.changed(weights)

    def likely_replica(self, weights: Sequence[torch.Tensor]) -> Replica | None:
        """Its watcher has the last word. Most graphs have one replica, and then no key is made."""
        if len(self.replicas) == 1:
            return next(iter(self.replicas.values()))
        return self.replicas.get(tuple(map(id, weights)))

    def refitted(self, weights: Sequence[torch.Tensor]) -> Replica:
        """The replica for these weights, brought up to date."""
        key = tuple(map(id, weights))
        replica = self.replicas.pop(key, None) or self._spare()
        names = self.module.weight_names
        changed = [
            n for n in replica.watcher.changed(weights) if names[n] in self.module.initializers
        ]
        if changed:
            try:
                replica.engine.refit({names[n]: _on_host(weights[n]) for n in changed})
            except InputError as error:
                refittable = {x.name for x in replica.engine.weights}
                pinned = (self.module.weights[n] for n in changed if names[n] not in refittable)
                raise RefitRefusedError(*pinned) from error
        self.replicas[key], self.engine = replica, replica.engine
        return replica

    def _spare(self) -> Replica:
        """The replica of a module that is gone, or else a new one. Other such ones are freed."""
        keys = [key for key, x in self.replicas.items() if x.watcher.is_abandoned]
        if abandoned := [self.replicas.pop(key) for key in keys]:
            return abandoned[0]
        assert self.engine
        engine = load(self.engine.to_bytes(), device=self.engine.device, threads=self._threads)
        return Replica(engine, len(self.module.weights))


class CallPlan:
    """All that follows from the sizes and numbers of a call."""

    def __init__(
        self, found: Specialization, graph: CapturedGraph, arguments: Sequence[Any]
    ) -> None:
        self.specialization, module, symbols = found, found.module, graph.symbols(arguments)
        self._carriers, self._fed_in = module.carriers(arguments), _picker(module.fed)
        shapes = zip(module.input_names, (x.shape for x in self.inputs(arguments)), strict=True)
        self.outputs = found.engine.outputs_for(dict(shapes)) if found.engine else ()
        self.numbers: list[Any] = [
            None if isinstance(x, (NewTensor, Alias)) else evaluated(x, symbols)
            for x in graph.results
        ]
        aliases = ((n, x) for n, x in enumerate(graph.results) if isinstance(x, Alias))
        self.aliases: list[Any] = [(n, x, *evaluated(x.layout, symbols)) for n, x in aliases]

    def inputs(self, arguments: Sequence[Any]) -> list[torch.Tensor]:
        return [*self._fed_in(arguments), *self._carriers]


class CompiledGraph:
    def __init__(self, graph: CapturedGraph, options: Mapping[str, Any]) -> None:
        self._graph = graph
        self._options = {"threads": torch.get_num_threads(), **options}
        self._is_on_gpu = graph.device.type == "cuda"
        self._integers_in = _picker(list(graph.integers))
        self._finishers = [(n, _finisher(x, graph.device)) for n, x in graph.computed.items()]
        self._specializations: list[Specialization] = []
        self._demoted: set[int] = set()  # The weights and floats that have become inputs.
        self._plans: dict[Any, CallPlan] = {}
        self._lock = threading.Lock()

    def run(self, *arguments: Any) -> list[Any]:
        graph = self._graph
        if graph.needs_gradients:
            raise _gradient_error()
        with self._lock:
            plan, outputs = self._compute(arguments)
        results = plan.numbers.copy()
        for (place, finish), output in zip(self._finishers, outputs, strict=False):
            results[place] = finish(output) if finish else output
        if mutated := plan.specialization.module.mutated:
            _write_back(arguments, mutated, outputs[len(self._finishers) :])
        for place, alias, sizes, strides, offset in plan.aliases:
            base = (arguments if alias.of_argument else results)[alias.base]
            results[place] = base.as_strided(sizes, strides, base.storage_offset() + offset)
        if graph.grad_mode_after is not None:
            torch.set_grad_enabled(graph.grad_mode_after)
        return results

    def _compute(self, arguments: Sequence[Any]) -> tuple[CallPlan, list[torch.Tensor]]:
        plan = self._plan(arguments)
        found = plan.specialization
        if not found.engine:
            return plan, []
        weights, inputs = found.weights_in(arguments), plan.inputs(arguments)
        if replica := found.likely_replica(weights):
            # A GPU starts at once, and the weights are checked while it works.
            early = self._is_on_gpu and replica.run(inputs, plan.outputs)
            if replica.watcher.are_untouched(weights):
                return plan, early or replica.run(inputs, plan.outputs)
        try:
            replica = found.refitted(weights)
        except BaseException as error:
            # The engine may now differ from what its watcher remembers.
            self._specializations.remove(found)
            self._plans.clear()
            if not isinstance(error, RefitRefusedError):
                raise
            self._demoted.update(error.args)
            return self._compute(arguments)
        return plan, replica.run(inputs, plan.outputs)

    def _plan(self, arguments: Sequence[Any]) -> CallPlan:
        graph = self._graph
        key = (
            self._integers_in(arguments),
            *[arguments[place].shape for place in graph.dynamic],
            *[arguments[place].item().hex() for place in graph.floats],
        )
        if not (plan := self._plans.get(key)):
            if len(self._plans) >= MOST_PLANS:
                self._plans.clear()
            plan = self._plans[key] = CallPlan(self._specialization(arguments), graph, arguments)
        return plan

    def _specialization(self, arguments: Sequence[Any]) -> Specialization:
        for found in self._specializations:
            if found.module.accepts(arguments):
                return found
        # A float is compiled in until it is seen to vary.
        for found in self._specializations:
            constants = found.module.constants
            factors = self._graph.factors & constants.keys()
            self._demoted |= {x for x in factors if constants[x] != arguments[x].item()}
        found = Specialization(self._graph, arguments, self._demoted, self._options)
        self._specializations.append(found)
        return found


def _picker(places: Sequence[int]) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    """`itemgetter` is the quickest, but gives a tuple only for two items or more."""
    return (
        operator.itemgetter(*places) if len(places) > 1 else lambda x: tuple([x[n] for n in places])
    )


def _on_host(weight: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(bytes_of(weight)).view(weight.dtype).reshape(weight.shape)


def _finisher(result: NewTensor, device: torch.device) -> Callable | None:
    """What puts an output's axes and device right, unless they already are."""
    inverse = sorted(range(len(result.order)), key=result.order.__getitem__)
    if inverse == sorted(inverse) and result.device == device:
        return None
    return lambda output: output.to(result.device).permute(inverse)


def _write_back(arguments: Sequence[Any], places: Sequence[int], contents: Sequence[Any]) -> None:
    sharing = defaultdict(list)
    for x in arguments:
        if isinstance(x, torch.Tensor) and x.numel():
            sharing[x.untyped_storage()].append(x)
    for place in places:
        target = arguments[place]
        if target.grad_fn and torch.is_grad_enabled():
            raise _gradient_error()
        if any(
            x is not target and _may_overlap(x, target) for x in sharing[target.untyped_storage()]
        ):
            raise InputError(
                "the graph changes a tensor in place that shares memory with another of its inputs",
                hint="pass a clone of one of them",
            )
    with torch.no_grad():
        for place, content in zip(places, contents, strict=True):
            arguments[place].copy_(content)


def _may_overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    def span(x: torch.Tensor) -> range:
        last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
        return range(x.storage_offset() * x.itemsize, (x.storage_offset() + last + 1) * x.itemsize)

    return span(a).start < span(b).stop and span(b).start < span(a).stop


def _gradient_error() -> InputError:
    return InputError(
        "this call needs gradients, and Tempra runs only inference",
        hint="call the model inside torch.inference_mode() or torch.no_grad()",
    )
