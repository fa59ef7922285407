"""A graph as Dynamo captured it: what each argument is, and what each result must look like.

Dynamo passes everything as an argument: tensors, parameters, sizes and other Python numbers.
"""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from tempra.compat.torch.fast_paths import replace_fast_paths
from tempra.errors import ModelError

Formula = Any  # a number, or a SymPy expression in Dynamo's symbols
_ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.truediv)
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


@dataclass(frozen=True)
class NewTensor:
    """A result that the engine computes. Its axes are stored in `order`, as in PyTorch."""

    dtype: torch.dtype
    device: torch.device
    order: tuple[int, ...]


@dataclass(frozen=True)
class Alias:
    """A result that is a view of an argument or of another result, and must share its memory."""

    of_argument: bool
    base: int
    layout: tuple[tuple[Formula, ...], tuple[Formula, ...], Formula]  # sizes, strides, offset


class CapturedGraph:
    def __init__(self, module: torch.fx.GraphModule, examples: Sequence[Any]) -> None:
        if any(True for _ in module.parameters()):
            raise ModelError(
                "Dynamo froze parameters into the graph, where Tempra cannot see them change",
                hint="leave freezing off, and torch._dynamo.config.inline_inbuilt_nn_modules on",
            )
        self.module, self.count = module, len(examples)
        arguments = module.graph.find_nodes(op="placeholder")
        returned = list(module.graph.find_nodes(op="output")[0].args[0])
        self.needs_gradients = any(getattr(_example(x), "grad_fn", None) for x in returned)
        self.grad_mode_after = _without_grad_switches(module)
        replace_fast_paths(module.graph)
        module.recompile()

        # The arguments of each kind, by their places.
        self.weights: list[int] = []
        self.tensors: dict[int, list[Formula]] = {}  # with their sizes
        self.integers: dict[int, Formula] = {}
        self.floats: dict[int, Formula] = {}
        for place, (node, example) in enumerate(zip(arguments, examples, strict=True)):
            self._classify(place, node, example)
        self.dynamic = [place for place, sizes in self.tensors.items() if _is_dynamic(sizes)]
        axes = {x: (n, axis) for n in self.dynamic for axis, x in enumerate(self.tensors[n])}
        used = {place: symbol for place, symbol in self.integers.items() if arguments[place].users}
        self.sizes = {place: axes[symbol] for place, symbol in used.items() if symbol in axes}
        self.free_integers = [place for place in used if place not in self.sizes]
        self.factors = {place for place in self.floats if _is_only_a_factor(arguments[place])}

        self.results = [_result(node, arguments, returned) for node in returned]
        self.computed = {n: x for n, x in enumerate(self.results) if isinstance(x, NewTensor)}
        tensors = [x for x in map(_example, module.graph.nodes) if isinstance(x, torch.Tensor)]
        self.device = _device_of(tensors)

    def _classify(self, place: int, node: torch.fx.Node, example: Any) -> None:
        fake = _example(node)
        if isinstance(fake, (int, torch.SymInt)):
            self.integers[place] = _formula(fake)
        elif not isinstance(fake, torch.Tensor):
            raise ModelError(f"the graph takes a {type(example).__name__}, which ONNX cannot")
        elif getattr(node.meta.get("grapharg"), "pass_arg_as_tensor", False):
            self.floats[place] = next((_formula(_example(user)) for user in node.users), None)
        elif _is_dynamic(sizes := [*map(_formula, fake.shape)]) or not _belongs_to_module(example):
            self.tensors[place] = sizes
        else:
            self.weights.append(place)

    def symbols(self, arguments: Sequence[Any]) -> dict[Formula, Any]:
        """The values of Dynamo's symbols in one call."""
        known = {symbol: arguments[place] for place, symbol in self.integers.items()}
        known |= {symbol: arguments[place].item() for place, symbol in self.floats.items()}
        for place in self.dynamic:
            known |= zip(self.tensors[place], arguments[place].shape, strict=True)
        return {x: sympy.sympify(n) for x, n in known.items() if isinstance(x, sympy.Symbol)}


def evaluated(formula: Formula, symbols: Mapping[Formula, Any]) -> Any:
    if isinstance(formula, tuple):
        return tuple(evaluated(x, symbols) for x in formula)
    if not isinstance(formula, sympy.Basic):
        return formula
    number = sympy.sympify(formula.xreplace(symbols))
    if number.free_symbols:
        raise ModelError(
            "the graph returns a Python number or a view whose size comes from a tensor's contents",
            hint="return a new tensor, or let Dynamo break the graph there (fullgraph=False)",
        )
    return (
        bool(number) if number.is_Boolean else int(number) if number.is_Integer else float(number)
    )


def _example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, torch.fx.Node) else node


def _formula(number: Any) -> Formula:
    """Comparing a symbolic number would add a guard, so only its formula is kept."""
    return number.node.expr if isinstance(number, _SYMBOLIC) else number


def _typical(number: Any) -> int | None:
    return number.node.hint if isinstance(number, _SYMBOLIC) else number


def _is_dynamic(sizes: Sequence[Formula]) -> bool:
    return any(getattr(size, "free_symbols", None) for size in sizes)


def _belongs_to_module(tensor: torch.Tensor) -> bool:
    """Dynamo marks a module's buffers as having a static address."""
    return isinstance(tensor, torch.nn.Parameter) or hasattr(tensor, "_dynamo_static_input_type")


def _is_only_a_factor(number: torch.fx.Node) -> bool:
    """Whether a tensor of no axes could take this float's place, with no change of any type."""

    def takes_tensor(user: torch.fx.Node) -> bool:
        operands = [x for x in map(_example, user.args) if isinstance(x, torch.Tensor)]
        is_floating = any(x.dim() and x.is_floating_point() for x in operands)
        return user.target in _ARITHMETIC and is_floating

    return all(takes_tensor(user) for item in number.users for user in item.users)


def _without_grad_switches(module: torch.fx.GraphModule) -> bool | None:
    """Take them out, and give the mode that the last one would leave behind."""
    switches = module.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
    mode = switches[-1].args[0] if switches else None
    for node in switches:
        module.graph.erase_node(node)
    return mode


def _device_of(tensors: Sequence[torch.Tensor]) -> torch.device:
    """A graph on a GPU may also have some tensors on the host, which are copied."""
    devices = {x.device for x in tensors if x.device.type != "cpu"}
    if len(devices) > 1 or any(x.type != "cuda" for x in devices):
        raise ModelError(
            f"the graph has tensors on {', '.join(sorted(map(str, devices)))}",
            hint="Tempra runs a graph on the CPU or on one NVIDIA GPU",
        )
    return devices.pop() if devices else torch.device("cpu")


def _result(node: Any, arguments: list[Any], returned: list[Any]) -> NewTensor | Alias | Formula:
    fake = _example(node)
    if not isinstance(fake, torch.Tensor):
        return _formula(fake)
    if fake.is_complex() or fake.layout != torch.strided:
        raise ModelError("the graph returns a complex or sparse tensor, and Tempra has neither")
    chain = [node]
    while _is_view_of(chain[-1], source := next(iter(chain[-1].args), None)):
        chain.append(source)
    for base in reversed(chain):
        if base in arguments or (base is not node and base in returned and _is_dense(base)):
            of_argument = base in arguments
            offset = _formula(fake.storage_offset()) - _formula(_example(base).storage_offset())
            layout = tuple(map(_formula, fake.shape)), tuple(map(_formula, fake.stride())), offset
            return Alias(of_argument, (arguments if of_argument else returned).index(base), layout)
    return NewTensor(fake.dtype, fake.device, _axis_order(fake))


def _is_view_of(node: torch.fx.Node, source: Any) -> bool:
    """Either may stand for several tensors, as the result of `split` does."""

    def memories(x: Any) -> set[tuple[int, torch.dtype]]:
        fakes = x if isinstance(x, (list, tuple)) else [x]
        return {(id(x.untyped_storage()), x.dtype) for x in fakes if isinstance(x, torch.Tensor)}

    is_node = isinstance(source, torch.fx.Node)
    return is_node and bool(memories(_example(node)) & memories(_example(source)))


def _is_dense(node: torch.fx.Node) -> bool:
    """Whether a new tensor with its axes in the same order would have the same strides."""
    fake, stride = _example(node), 1
    for axis in reversed(_axis_order(fake)):
        size = _formula(fake.shape[axis])
        if size != 1 and sympy.expand(_formula(fake.stride(axis)) - stride) != 0:
            return False
        stride *= size
    return True


def _axis_order(fake: torch.Tensor) -> tuple[int, ...]:
    """From the widest stride to the narrowest. Axes whose strides mean nothing stay in place."""
    strides, order = [_typical(x) or 0 for x in fake.stride()], list(range(fake.dim()))
    moving = [axis for axis in order if strides[axis] and _typical(fake.shape[axis]) != 1]
    for place, axis in zip(moving, sorted(moving, key=lambda x: -strides[x]), strict=True):
        order[place] = axis
    return tuple(order)
