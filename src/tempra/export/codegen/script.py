"""A program's script as one function, with its branches and loops as C's own."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tempra.errors import ModelError
from tempra.export.codegen.function import CFunction, Numbering, applied
from tempra.export.codegen.syntax import array, bits, integer, string, type_code
from tempra.program import control as c
from tempra.program.plugin_call import PluginCall
from tempra.program.records import Program
from tempra.symbolic.dims import Symbol

_SEQUENCE_FUNCTIONS = ("insert", "erase", "at", "join")


class ScriptWriter:
    def __init__(self, program: Program, symbols: Numbering[str]) -> None:
        self._program = program
        self.function = CFunction("script", symbols)
        self.slots = Numbering[int]()
        self.plugins: list[dict[str, Any]] = []
        self.generators: list[tuple[str, str]] = []

    def block(self, block: c.Block[int]) -> None:
        for action in block.actions:
            self.function.forget_sizes()
            self._action(action)
        self.function.forget_sizes()

    def _action(self, action: c.Action[int]) -> None:
        f = self.function
        match action:
            case c.Read():
                self._read(action)
            case c.Measure():
                for axis, symbol in enumerate(action.symbols):
                    self._bind(symbol, applied("size_of", self.slots[action.inputs[0]], axis))
            case c.CheckGuards():
                f.check(action.guards)
            case c.Run():
                f.call("run_stage", action.stage, self._listed(*action.inputs, *action.outputs))
            case c.Repeat():
                self._repeat(action)
            case c.Builtin(function="draw"):
                self._draw(action)
            case c.Builtin(function="construct"):
                items = len(action.inputs), self._listed(*action.inputs)
                f.call("construct", self.slots[action.outputs[0]], *items)
            case c.Builtin(function=function) if function in _SEQUENCE_FUNCTIONS:
                slots = (self.slots[n] for n in (*action.outputs, *action.inputs))
                f.call(function, string(action.node), *slots, *map(f.word, action.arguments))
            case PluginCall():
                self._call_plugin(action)
            case c.If():
                self._branch(f"if ({f.size(action.condition)})", action.then, action)
                self._branch("else", action.otherwise, action)
            case c.Loop():
                self._loop(action)
            case _:
                raise ModelError(f"{action.node}: this node cannot be exported to C")

    def _listed(self, *slots: int) -> str:
        return array("int32_t", (self.slots[slot] for slot in slots))

    def _assign(self, targets: Sequence[int], sources: Sequence[int]) -> None:
        if targets:
            listed = self._listed(*targets), self._listed(*sources)
            self.function.line(f"{applied('assign', len(targets), *listed)};")

    def _bind(self, symbol: Symbol | None, value: str) -> None:
        if symbol:
            self.function.line(f"{applied('bind', self.function.symbols[symbol.name], value)};")

    def _read(self, action: c.Read[int]) -> None:
        f, name = self.function, self.function.fresh("elements")
        f.line(f"int64_t {name}[{len(action.symbols) or 1}];")
        f.call("read", self.slots[action.inputs[0]], name)
        bound = [(symbol, f"{name}[{n}]") for n, symbol in enumerate(action.symbols) if symbol]
        for symbol, element in bound:
            self._bind(symbol, element)
        if any(symbol.name in self._program.profiles[0] for symbol, _ in bound):
            f.call("check_profiles")
        for symbol, element in bound:
            for sign, word, limit in (("<", "below", symbol.low), (">", "above", symbol.high)):
                if not math.isfinite(limit):
                    continue
                with f.block(f"if ({element} {sign} {integer(int(limit))})"):
                    label = str(symbol).replace("{", "{{").replace("}", "}}")
                    text = f"{label} is {{}}, and cannot be {word} {limit}"
                    message = f.message(action.node, text, {"0": element})
                    f.line(f"return {applied('report', 'TEMPRA_ERROR_SHAPE', *message)};")

    def _repeat(self, action: c.Repeat[int]) -> None:
        assert isinstance(action.body, int)
        f, slots = self.function, self._listed(*action.inputs, *action.outputs)
        stacked = self._program.stages[action.body].outputs[action.states :]
        rounds, row_bytes = f.word(action.rounds), f.words(port.buffer.bytes for port in stacked)
        f.call("repeat_stage", action.body, slots, rounds, action.states, action.scanned, row_bytes)

    def _draw(self, action: c.Builtin[int]) -> None:
        self.function.call("draw", self.slots[action.outputs[0]], len(self.generators))
        seed: Any = action.arguments
        start = np.random.PCG64(seed).state["state"] if seed else {"state": 0, "inc": 0}
        self.generators.append((bits(start["state"]), bits(start["inc"])))

    def _call_plugin(self, call: PluginCall[int]) -> None:
        f, recipe = self.function, call.plugin
        result: Any
        for slot, result in zip(call.outputs, call.results, strict=True):
            dtype, shape = result
            f.call("new_tensor", self.slots[slot], type_code(dtype), len(shape), f.words(shape))
        slots = self._listed(*call.inputs, *call.outputs)
        f.call("call_plugin", len(self.plugins), slots, len(call.inputs), len(call.outputs))
        fields = [
            (string(name), _aligned(data), shape[0], code)
            for name, code, shape, data in recipe.fields
        ]
        self.plugins.append(
            {
                "node": string(call.node),
                "name": string(recipe.name),
                "version": string(recipe.version),
                "name_space": string(recipe.namespace),
                "fields": array("TempraField", fields),
                "field_count": len(fields),
                "is_on_host": recipe.device == "cpu",
            }
        )

    def _branch(self, head: str, block: c.Block[int], action: c.If[int]) -> None:
        with self.function.block(head):
            self.block(block)
            self._assign(action.outputs, block.results)

    def _loop(self, action: c.Loop[int]) -> None:
        """Between rounds, the states wait in the loop's outputs."""
        f, (counter, *states) = self.function, action.body.parameters
        self._assign(action.outputs, action.inputs)
        limit, number = f.size(action.limit), f.fresh("round")
        with f.block(f"for (int64_t {number} = 0; {number} < {limit}; {number}++)"):
            f.call("new_scalar", self.slots[counter], "TEMPRA_TYPE_INT64", number)
            self._assign(states, action.outputs)
            self.block(action.body)
            self._assign(action.outputs, action.body.results)
            f.line(f"if (!{f.size(action.again)}) break;")


def _aligned(data: bytes) -> str:
    """Bytes in an array of words, so that a plugin may read them as any type."""
    words = np.frombuffer(data + bytes(8 - len(data) % 8), "<u8")
    return array("uint64_t", (f"{word:#x}u" for word in words.tolist()))
