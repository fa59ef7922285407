"""The action that calls a plugin, and what a program keeps of that plugin. None of it is code."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

from tempra.program.control import Action, Block, T
from tempra.symbolic.dims import Dim, Symbol
from tempra.symbolic.dtypes import DType

Result: TypeAlias = "tuple[DType, tuple[Dim | None, ...]]"  # None is a size that only a run tells


@dataclass(frozen=True, eq=False)
class Recipe:
    """How to make a plugin again, from whatever is then registered under its name."""

    name: str
    version: str
    namespace: str
    is_function: bool
    node_name: str
    fields: tuple[tuple[Any, ...], ...]  # a function's (name, value), or (name, type, size, bytes)
    device: str  # the kind whose memory it works in
    tactic: int = 0
    workspace: int | None = 0  # in bytes, or None if sizes have no limit and each must be asked
    aliases: tuple[tuple[int, int], ...] = ()  # an output, and the input that it changes


@dataclass(frozen=True)
class Count:
    """A size that the plugin writes to one of its outputs."""

    output: int
    symbol: Symbol
    most: Dim


@dataclass(frozen=True)
class PluginCall(Action[T]):
    plugin: Any  # a `Recipe`, once the builder has made it for a device
    results: tuple[Result, ...]
    counts: tuple[Count, ...] = ()


def plugin_calls(block: Block[T] | None) -> Iterator[PluginCall[T]]:
    for action in block.actions if block else ():
        if isinstance(action, PluginCall):
            yield action
        for inner in action.blocks:
            yield from plugin_calls(inner)
