"""From a captured graph to an engine, by way of PyTorch's ONNX exporter."""

from __future__ import annotations

import logging
import tempfile
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from tempra.api import Engine, build
from tempra.compat.torch.captured import CapturedGraph
from tempra.errors import ModelError


class ExportedGraph(torch.nn.Module):
    """The graph as a pure function of tensors, with its weights as buffers.

    `demoted` are the places of weights and floats that must be inputs, because they change in ways
    that a refit cannot follow. The new contents of the `mutated` arguments follow the results.
    """

    def __init__(
        self,
        graph: CapturedGraph,
        arguments: Sequence[Any],
        demoted: Collection[int],
        mutated: Collection[int] = (),
    ) -> None:
        super().__init__()
        self.training, self.captured, self.traced = False, graph, graph.module
        self.mutated = sorted(mutated)
        self.fed = sorted({*graph.tensors, *demoted, *mutated})
        self.weights = [place for place in graph.weights if place not in self.fed]
        self.constants = self.constants_of(arguments)
        # Integers other than -1, 0 and 1 may vary, so each is given to the engine in a carrier.
        self.carried = [place for place in graph.free_integers if abs(self.constants[place]) == 2]
        self.input_names = [f"input_{place}" for place in (*self.fed, *self.carried)]
        self.output_names = [f"output_{n}" for n in range(len(graph.computed) + len(self.mutated))]
        self.weight_names = [f"weight_{place}" for place in self.weights]
        self.initializers: Collection[str] = ()
        self.guards = "True"  # What the exporter assumed of the sizes, as a Python expression.

    def constants_of(self, arguments: Sequence[Any]) -> dict[int, Any]:
        """What is compiled in: floats, and of each integer its sign and whether it is 0 or 1."""
        graph = self.captured
        floats = {place: arguments[place].item() for place in graph.floats if place not in self.fed}
        return floats | {place: max(-2, min(arguments[place], 2)) for place in graph.free_integers}

    def carriers(self, arguments: Sequence[Any]) -> list[torch.Tensor]:
        """An integer travels as the length of an empty tensor, and so becomes a free dimension."""
        device = self.captured.device
        return [torch.empty(abs(arguments[place]), 0, device=device) for place in self.carried]

    def accepts(self, arguments: Sequence[Any]) -> bool:
        """The exporter may assume more about sizes than Dynamo did, so it has guards too."""
        if repr(self.constants_of(arguments)) != repr(self.constants):  # NaN must equal NaN
            return False
        sizes = [size for x in self._inputs(arguments) for size in x.shape]
        return ShapeEnv().evaluate_guards_expression(self.guards, sizes)

    def forward(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        graph, values = self.captured, dict(zip((*self.fed, *self.carried), inputs, strict=True))
        for place, sign in self.constants.items():
            if place in self.carried:
                values[place] = values[place].shape[0] if sign > 0 else -values[place].shape[0]
        values = self.constants | values
        values |= {place: values[place].clone() for place in self.mutated}
        values |= {place: values[of].shape[axis] for place, (of, axis) in graph.sizes.items()}
        values |= zip(self.weights, map(self.get_buffer, self.weight_names), strict=True)
        # The graph reads each float with `item()`.
        values |= {n: SimpleNamespace(item=lambda x=values[n]: x) for n in graph.floats}
        results = self.traced(*map(values.get, range(graph.count)))
        computed = [_stored(results[n], x.order) for n, x in graph.computed.items()]
        return computed + [values[place] for place in self.mutated]

    def _inputs(self, arguments: Sequence[Any]) -> list[torch.Tensor]:
        return [arguments[place] for place in self.fed] + self.carriers(arguments)

    def free_sizes(self, inputs: Sequence[Any], arguments: Sequence[Any]) -> tuple[dict, dict]:
        """The ONNX inputs' shapes, and a profile that is tuned for this call.

        Sizes take Dynamo's names, since it knows which are equal and the exporter has forgotten.
        """
        formulas = [self.captured.tensors.get(place) for place in self.fed]
        formulas += [[self.captured.integers[place], 0] for place in self.carried]
        shapes, profile = {}, {}
        for value, tensor, sizes in zip(inputs, self._inputs(arguments), formulas, strict=True):
            shape = shapes[value.name] = list(tensor.shape)
            for axis, dim in enumerate(value.shape):
                if sizes and not isinstance(dim, int):
                    shape[axis] = name = str(sizes[axis])
                    profile[name] = (0, tensor.shape[axis], None)
        return shapes, profile

    def to_onnx(self, arguments: Sequence[Any]) -> torch.onnx.ONNXProgram:
        # The exporter needs only their layouts, and must not see that some share memory.
        inputs = [x.new_empty_strided(x.shape, x.stride()) for x in self._inputs(arguments)]
        free = torch.export.Dim.AUTO
        declared = [self.captured.tensors.get(place, ()) for place in self.fed]
        axes = [
            {n: free for n, x in enumerate(sizes) if not isinstance(x, int)} for sizes in declared
        ]
        axes += [{0: free}] * len(self.carried)
        for name, place in zip(self.weight_names, self.weights, strict=True):
            self.register_buffer(name, arguments[place].detach())
        try:
            with _exporting():
                # Its optimizer stays off, since it would fold weights that a refit must find.
                return torch.onnx.export(
                    self,
                    tuple(inputs),
                    dynamo=True,
                    dynamic_shapes=(tuple(axes),) if any(axes) else None,
                    input_names=self.input_names,
                    output_names=self.output_names,
                    optimize=False,
                    verbose=False,
                )
        finally:
            self._buffers.clear()


def exported(
    graph: CapturedGraph,
    arguments: Sequence[Any],
    demoted: Collection[int],
    options: Mapping[str, Any],
) -> tuple[ExportedGraph, Engine | None]:
    """There is no engine if the graph only makes views and numbers."""
    module = ExportedGraph(graph, arguments, demoted)
    program = module.to_onnx(arguments)
    _check_strided_reads(program.exported_program)
    _check_running_statistics(program.exported_program)
    if mutated := _mutated(module, program.exported_program):
        module = ExportedGraph(graph, arguments, demoted, mutated)
        program = module.to_onnx(arguments)
    module.guards = _guards_of(program.exported_program)
    module.initializers = set(program.model.graph.initializers)
    if not module.output_names:
        return module, None
    shapes, profile = module.free_sizes(program.model.graph.inputs, arguments)
    ClearMetadataAndDocStringPass()(program.model)  # Stack traces would defeat the build cache.
    with tempfile.TemporaryDirectory() as folder:
        program.save(path := Path(folder, "model.onnx"), external_data=True)
        sizes: dict[str, Any] = {"input_shapes": shapes, "profiles": [profile]}
        return module, build(path, device=str(graph.device), **sizes, **options)


def _stored(result: torch.Tensor, order: tuple[int, ...]) -> torch.Tensor:
    """The copy gives each output a name of its own, and costs nothing in the engine."""
    is_in_order = order == tuple(sorted(order))
    return (result if is_in_order else result.permute(order)).clone()


def _mutated(module: ExportedGraph, program: torch.export.ExportedProgram) -> set[int]:
    signature = program.graph_signature
    places = dict(zip(signature.user_inputs, (*module.fed, *module.carried), strict=True))
    places |= zip(module.weight_names, module.weights, strict=True)
    names = (*signature.user_inputs_to_mutate.values(), *signature.buffers_to_mutate.values())
    return {places[name] for name in names}


def _guards_of(program: torch.export.ExportedProgram) -> str:
    """A Python expression in the sizes of all the inputs."""
    names = program.graph_signature.user_inputs
    inputs = [x.meta["val"] for x in program.graph.find_nodes(op="placeholder") if x.name in names]
    sizes = [size for tensor in inputs for size in tensor.shape]
    symbolic = [size for size in sizes if isinstance(size, torch.SymInt)]
    fixed = [f"L['t{n}'] == {size}" for n, size in enumerate(sizes) if isinstance(size, int)]
    if symbolic:
        shapes = symbolic[0].node.shape_env
        fixed.append(
            shapes.produce_guards_expression(sizes, guards=shapes.get_pruned_guards(symbolic))
        )
    return " and ".join(filter(None, fixed)) or "True"


def _check_strided_reads(program: torch.export.ExportedProgram) -> None:
    """ONNX has no strides, and the exporter takes every tensor to be contiguous."""
    for node in program.graph.find_nodes(
        op="call_function", target=torch.ops.aten.as_strided.default
    ):
        source = node.args[0].meta["val"]
        if not source.is_contiguous() or source.storage_offset():
            raise ModelError(
                "as_strided of a tensor that is not contiguous cannot be exported to ONNX",
                hint="make a contiguous copy of it first",
            )


def _check_running_statistics(program: torch.export.ExportedProgram) -> None:
    """The exporter writes a norm in training mode as if it were in evaluation mode."""
    for node in program.graph.nodes:
        if schema := getattr(node.target, "_schema", None):
            given = dict(zip((x.name for x in schema.arguments), node.args, strict=False))
            if given.get("running_mean") and (
                given.get("training") or given.get("use_input_stats")
            ):
                raise ModelError(
                    "a normalization layer is in training mode, and Tempra runs only inference",
                    hint="call model.eval() first",
                )


@contextmanager
def _exporting() -> Iterator[None]:
    """Without the exporter's remarks on its own workings, and with its failures as Tempra's."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            yield
    except torch.onnx.OnnxExporterError as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise ModelError(
            f"PyTorch cannot export this graph to ONNX: {str(cause).strip()[:400]}",
            hint="to leave a function to PyTorch, mark it with @torch.compiler.disable",
        ) from error
    finally:
        logger.setLevel(level)
