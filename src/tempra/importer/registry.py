"""The table of operators. An importer's signature is the operator's schema.

Positional parameters are inputs, and keyword-only ones are attributes. A parameter annotated
`Dims` or `Sizes` gets the elements of its input, as symbols if they are known only at run time.
An attribute of the same name may give it instead, as in older opsets. The keywords `graph` and
`outputs` get the graph and the node's number of outputs. An unknown attribute is an error.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, TypeAlias, TypeVar

import numpy as np
import onnx_ir as ir

from tempra.errors import ModelError
from tempra.graph.graph import Graph
from tempra.graph.value import Value
from tempra.importer.items import Item, Tensors
from tempra.symbolic.dims import Shape
from tempra.symbolic.dtypes import DType, is_supported

Dims: TypeAlias = Shape  # It may hold expressions, such as (batch, sequence + 1).
Sizes: TypeAlias = Shape  # These are Dims that must not be negative.
Ints: TypeAlias = tuple[int, ...]
AxesInput: TypeAlias = "Value | Shape"  # Unlike Dims, an input is left as a tensor.
Floats: TypeAlias = tuple[float, ...]
Strings: TypeAlias = tuple[str, ...]
Function = TypeVar("Function", bound=Callable[..., Any])

# What an attribute must hold, by the annotation of its parameter.
_LISTS: dict[str, Any] = {"Dims": int, "Sizes": int, "Ints": int, "Floats": (int, float)}
_LISTS |= {"Strings": str, "AxesInput": int}
_SINGLES: dict[str, Any] = {"int": int, "float": (int, float), "str": str, "Array": np.ndarray}
_SINGLES |= {"Body": partial, "object": object}
# An input with one of these annotations need not be a tensor.
_KINDS: dict[str, Any] = {"Tensors": Tensors, "Item": object}


@dataclass(frozen=True)
class Importer:
    function: Callable[..., Any]
    since: int

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    def __call__(
        self,
        graph: Graph,
        inputs: Sequence[Item | None],
        attributes: Mapping[str, Any],
        outputs: int,
    ) -> tuple[Any, ...]:
        parameters = self.signature.parameters
        attributes = {
            name: _attribute(name, parameters.get(name), given)
            for name, given in attributes.items()
            if not has_no_effect(name)
        }
        extras = {"graph": graph, "outputs": outputs}
        keywords = {**attributes, **{k: v for k, v in extras.items() if k in parameters}}
        try:
            bound = self.signature.bind(*inputs, **keywords)
        except TypeError as error:
            raise ModelError(
                f"its inputs and attributes do not fit the operator: {error}"
            ) from None
        for name, given in bound.arguments.items():
            if name not in keywords:
                _check_kind(parameters[name], given)
            bound.arguments[name] = _as_annotated(parameters[name], given)
        results = self.function(*bound.args, **bound.kwargs)
        return (results,) if isinstance(results, Item) else tuple(results)


OPERATORS: dict[str, list[Importer]] = {}


def importer(*names: str, since: int = 1) -> Callable[[Function], Function]:
    """Register a function as the meaning of some operators from an opset on."""

    def register(function: Function) -> Function:
        for name in names:
            OPERATORS.setdefault(name, []).append(Importer(function, since))
        return function

    return register


def find_importer(operator: str, opset: int) -> Importer | None:
    defined = [entry for entry in OPERATORS.get(operator, ()) if entry.since <= opset]
    return max(defined, key=lambda entry: entry.since, default=None)


def element_type(code: int) -> DType:
    """The type for one of ONNX's codes."""
    names = {kind.value: kind for kind in ir.DataType if kind != ir.DataType.UNDEFINED}
    if code not in names or not is_supported(names[code].numpy()):
        raise ModelError(f"element type {names.get(code, code)} is not supported")
    return names[code].numpy()


def one_of(name: str, given: Any, choices: Mapping[Any, Any]) -> Any:
    if given not in choices:
        raise ModelError(f"{name} = {given!r} is not supported", hint=f"Tempra has {list(choices)}")
    return choices[given]


def _kind(parameter: inspect.Parameter) -> str:
    return str(parameter.annotation).removesuffix(" | None")


def has_no_effect(attribute: str) -> bool:
    """Whether an attribute is only a note from an exporter, or a hint for Caffe2's allocator."""
    return attribute.startswith("__") or attribute == "consumed_inputs"


def _attribute(name: str, parameter: inspect.Parameter | None, given: Any) -> Any:
    """Exporters write a number as a list of one and the reverse, and plugins take either."""
    other_form = given[0] if isinstance(given, tuple) and len(given) == 1 else (given,)
    for form in (given, other_form):
        if parameter is not None and _fits(parameter, form):
            return form
    raise ModelError(f"attribute {name!r} = {given!r} is not supported")


def _fits(parameter: inspect.Parameter, attribute: Any) -> bool:
    kind = _kind(parameter)
    if kind in _LISTS:
        return isinstance(attribute, tuple) and all(isinstance(x, _LISTS[kind]) for x in attribute)
    return parameter.name != "outputs" and isinstance(attribute, _SINGLES.get(kind, ()))


def _check_kind(parameter: inspect.Parameter, given: Any) -> None:
    is_many, wanted = isinstance(given, tuple), _KINDS.get(_kind(parameter), Value)
    for item in given if is_many else [given]:
        if item is None and is_many:
            raise ModelError("one of its inputs is missing")
        if item is not None and not isinstance(item, wanted):
            kind = "tensor" if wanted is Value else "sequence"
            raise ModelError(f"the input {parameter.name!r} must be a {kind}")


def _as_annotated(parameter: inspect.Parameter, given: Any) -> Any:
    if given is None:
        if parameter.default is parameter.empty:
            raise ModelError(f"the input {parameter.name!r} is missing")
        return parameter.default
    kind = _kind(parameter)
    if not isinstance(given, Value) or kind not in ("Dims", "Sizes"):
        return given
    return given.graph.sizes(given) if kind == "Dims" else given.graph.sizes(given, low=0)
