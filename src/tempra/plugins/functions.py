"""The easy way: a decorated function, whose signature is the operator's schema.

Positional parameters are inputs, and keyword-only ones are attributes.
"""

from __future__ import annotations

import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from types import NoneType, UnionType
from typing import Any, TypeVar

import numpy as np

from tempra.errors import InputError, ModelError, choose_from
from tempra.plugins.classes import Creator
from tempra.plugins.failures import blaming
from tempra.plugins.fields import PluginField
from tempra.plugins.registry import Identity, get_plugin_registry

Function = TypeVar("Function", bound=Callable[..., Any])

# What an attribute may hold, by its parameter's annotation.
_SINGLES: dict[Any, Any] = {int: int, bool: int, float: (int, float), str: str}


class FunctionCreator(Creator):
    def __init__(self, function: Callable[..., Any], name: str, version: str, namespace: str):
        self.function, self.name = function, name
        self.plugin_version, self.plugin_namespace = str(version), namespace
        self._signature = inspect.signature(function)
        self._readers = {
            x.name: _reader(function, x)
            for x in self._signature.parameters.values()
            if x.kind is x.KEYWORD_ONLY
        }
        self.field_names = [*map(PluginField, self._readers)]

    def keywords(self, inputs: int, attributes: Mapping[str, Any]) -> dict[str, Any]:
        """A node's attributes as the function takes them, with the defaults of the others."""
        keywords = {}
        for name, given in attributes.items():
            if name not in self._readers:
                hint = choose_from(name, self._readers)
                raise ModelError(f"its plugin takes no attribute {name!r}", hint=hint)
            try:
                keywords[name] = self._readers[name](given)
            except TypeError as error:
                raise ModelError(f"attribute {name!r} = {given!r} is not {error}") from None
        try:
            bound = self._signature.bind(*range(inputs), **keywords)
        except TypeError as error:
            raise ModelError(f"its inputs and attributes do not fit its plugin: {error}") from None
        bound.apply_defaults()
        return bound.kwargs

    def call(self, inputs: Sequence[Any], keywords: Mapping[str, Any]) -> list[Any]:
        with blaming("the plugin"):
            return listed(self.function(*inputs, **keywords))


class Fused(FunctionCreator):
    devices = ("cpu", "cuda")


class TritonKernel(FunctionCreator):
    devices = ("cuda",)


class ArrayFunction(FunctionCreator):
    outputs: Callable[..., Any]

    def described(self, inputs: Sequence[Any], keywords: Mapping[str, Any]) -> list[Any]:
        wanted = inspect.signature(self.outputs).parameters
        takes_all = any(x.kind is x.VAR_KEYWORD for x in wanted.values())
        chosen = {name: x for name, x in keywords.items() if takes_all or name in wanted}
        with blaming("the plugin's `outputs`"):
            return listed(self.outputs(*inputs, **chosen))


def fused(name: str, *, version: str = "1", namespace: str = "") -> Callable[[Function], Function]:
    """A function over `ops.Tensor`. It is compiled like a built-in, and no engine needs it."""
    return _registering(Fused, name, version, namespace)


def kernel(name: str, *, version: str = "1", namespace: str = "") -> Callable[[Function], Function]:
    """A function over `Spec` that calls `launch`. Its Triton kernels go into the engine."""
    return _registering(TritonKernel, name, version, namespace)


def function(
    name: str,
    *,
    outputs: Callable[..., Any] = lambda first, *others: first.like(),
    devices: Sequence[str] = ("cpu",),
    version: str = "1",
    namespace: str = "",
) -> Callable[[Function], Function]:
    """A function over arrays, which is called in every run.

    Args:
        name: The operator's.
        outputs: From a `Spec` for each input, and any attributes that it names, to one for each
            output. By default there is one output, like the first input.
        devices: With "cuda" among them, an engine on a GPU passes tensors that lie there.
        version: What a node's `plugin_version` must be.
        namespace: What a node's `plugin_namespace` must be.
    """
    return _registering(ArrayFunction, name, version, namespace, outputs=outputs, devices=devices)


def listed(results: Any) -> list[Any]:
    return list(results) if isinstance(results, (tuple, list)) else [results]


def _registering(
    kind: type[FunctionCreator], name: str, version: str, namespace: str, **settings: Any
) -> Callable[[Function], Function]:
    if not isinstance(name, str):
        raise InputError("a plugin's decorator takes the operator's name", hint='such as ("Mish")')

    def register(function: Function) -> Function:
        creator, registry = kind(function, name, version, namespace), get_plugin_registry()
        vars(creator).update(settings)
        old = registry._creators.get(Identity(name, str(version), namespace))
        if isinstance(old, FunctionCreator) and _origin(old.function) == _origin(function):
            registry.deregister_creator(old)  # A notebook's cell was run again.
        registry.register_creator(creator)
        return function

    return register


def _origin(function: Callable[..., Any]) -> tuple[str, str | None]:
    return function.__module__, getattr(function, "__qualname__", None)


def _reader(function: Callable[..., Any], parameter: inspect.Parameter) -> Callable[[Any], Any]:
    kind = parameter.annotation
    # Only this annotation is resolved, since those of the inputs need not be importable.
    if isinstance(kind, str):
        holder = type("Holder", (), {"__annotations__": {"kind": kind}})
        with blaming(f"the annotation of {parameter.name!r}"):
            kind = typing.get_type_hints(holder, inspect.unwrap(function).__globals__)["kind"]
    if kind is parameter.empty:
        return lambda given: given
    if typing.get_origin(kind) in (UnionType, typing.Union):
        kind = next(x for x in typing.get_args(kind) if x is not NoneType)
    outer, (inner, *_) = typing.get_origin(kind) or kind, typing.get_args(kind) or [None]
    if outer is np.ndarray:
        return np.array
    if outer in _SINGLES:
        return lambda given: _single(outer, _unwrapped(given), f"of type {outer.__name__}")
    if outer in (list, tuple, Sequence) and inner and inner in _SINGLES:
        wanted, gathered = f"a list of {inner.__name__}", list if outer is list else tuple
        return lambda given: gathered(_single(inner, x, wanted) for x in _wrapped(given))
    raise InputError(
        f"the attribute {parameter.name!r} of {function.__name__} cannot be {kind}",
        hint="annotate it int, float, bool or str, a list or tuple of one, or numpy.ndarray",
    )


def _single(kind: type, given: Any, wanted: str) -> Any:
    if not isinstance(given, _SINGLES[kind]):
        raise TypeError(wanted)
    return kind(given)


# TensorRT gives a plugin every attribute as an array, so exporters write 1 and [1] alike.


def _unwrapped(given: Any) -> Any:
    return given[0] if isinstance(given, tuple) and len(given) == 1 else given


def _wrapped(given: Any) -> tuple[Any, ...]:
    return given if isinstance(given, tuple) else (given,)
