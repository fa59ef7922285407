"""RNN, GRU and LSTM. All steps' inputs are multiplied at once, and then one stage is repeated.

The two directions run side by side: a state is [directions, batch, hidden], and a step is one
batched product.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tempra.errors import ModelError, ShapeError
from tempra.graph.value import Value
from tempra.importer.flow.loops import scan_rows
from tempra.importer.items import Item
from tempra.importer.registry import Floats, Strings, find_importer, importer, one_of
from tempra.importer.standard.tensor.indexing import checked_lengths
from tempra.symbolic.dims import Dim
from tempra.symbolic.dtypes import I64

Activation = Callable[[Value], Value]
Product = Callable[[Value, Value], Value]
# Takes a step's projected input and the old states, and gives the new states.
Cell = Callable[[Value, Sequence[Value]], Sequence[Value]]

_IS_BACKWARD = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
_PARAMETER_COUNTS = {
    "Affine": 2,
    "ScaledTanh": 2,
    "HardSigmoid": 2,
    "LeakyRelu": 1,
    "Elu": 1,
    "ThresholdedRelu": 1,
}
_PLAIN = ("Relu", "Tanh", "Sigmoid", "Softsign", "Softplus")
_OPSET = 22


@importer("RNN")
def rnn(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    *,
    activations: Strings = (),
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
) -> Sequence[Value]:
    def cell(given: Value, old: Sequence[Value]) -> list[Value]:
        return [f[0](_clipped(old[0] @ r.swap_last() + given, clip))]

    layer = _RecurrentLayer(w, r, b, 1, hidden_size, direction, layout)
    f = layer.activations(activations, ["Tanh"], activation_alpha, activation_beta)
    return layer.run(x, _both_biases(b), lengths, [h], cell)


@importer("GRU")
def gru(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    *,
    activations: Strings = (),
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> Sequence[Value]:
    def cell(given: Value, old: Sequence[Value]) -> list[Value]:
        (hidden,), weights, size = old, r.swap_last(), r.shape[2]
        biases = x.like(0).broadcast_to(3 * size) if b is None else _gates(b, 2)[1].stacked(1)
        count = 3 if linear_before_reset else 2
        own = _gates(
            hidden @ weights.slice(2, 0, count * size) + biases.slice(-1, 0, count * size), count
        )
        outside = _gates(given, 3)
        keep, reset = (f[0](_clipped(outside[k] + own[k], clip)) for k in (0, 1))
        if linear_before_reset:
            recalled = reset * own[2]
        else:
            recalled = (reset * hidden) @ _gates(weights, 3)[2] + _gates(biases, 3)[2]
        return [(1 - keep) * f[1](_clipped(outside[2] + recalled, clip)) + keep * hidden]

    layer = _RecurrentLayer(w, r, b, 3, hidden_size, direction, layout)
    f = layer.activations(activations, ["Sigmoid", "Tanh"], activation_alpha, activation_beta)
    return layer.run(x, None if b is None else _gates(b, 2)[0], lengths, [h], cell)


@importer("LSTM")
def lstm(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    c: Value | None = None,
    peepholes: Value | None = None,
    *,
    activations: Strings = (),
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
    layout: int = 0,
    times_w: Product = operator.matmul,
    times_r: Product = operator.matmul,
) -> Sequence[Value]:
    """`times_w` and `times_r` are not attributes. A quantized LSTM gives its own products there."""

    def cell(given: Value, old: Sequence[Value]) -> list[Value]:
        _require_shape("P", peepholes, r.shape[0], 3 * r.shape[2])
        hidden, memory = old
        # ONNX orders the gates as input, output, forget and cell.
        sums = _gates(times_r(hidden, r.swap_last()) + given, 4)

        def gate(k: int, seen: Value) -> Value:
            if peepholes is None:
                return f[0](_clipped(sums[k], clip))
            return f[0](_clipped(sums[k] + _gates(peepholes.stacked(1), 3)[k] * seen, clip))

        take = gate(0, memory)
        keep = 1 - take if input_forget else gate(2, memory)
        memory = keep * memory + take * f[1](_clipped(sums[3], clip))
        return [gate(1, memory) * f[2](memory), memory]

    layer = _RecurrentLayer(w, r, b, 4, hidden_size, direction, layout, times_w)
    usual = ["Sigmoid", "Tanh", "Tanh"]
    f = layer.activations(activations, usual, activation_alpha, activation_beta)
    return layer.run(x, _both_biases(b), lengths, [h, c], cell)


@dataclass
class _RecurrentLayer:
    w: Value
    r: Value
    b: Value | None
    gates: int
    hidden_size: int | None
    direction: str
    batch_first: int
    times_w: Product = operator.matmul

    def __post_init__(self) -> None:
        self.is_backward = one_of("direction", self.direction, _IS_BACKWARD)
        self.directions = count = len(self.is_backward)
        if (self.w.rank, self.r.rank) != (3, 3):
            raise ShapeError(f"expected weights of rank 3, not {self.w.type} and {self.r.type}")
        size = self.hidden_size or self.r.shape[2]
        _require_shape("W", self.w, count, self.gates * size, self.w.shape[2])
        _require_shape("R", self.r, count, self.gates * size, size)
        _require_shape("B", self.b, count, 2 * self.gates * size)

    def activations(
        self, names: Sequence[str], usual: Sequence[str], alphas: Floats, betas: Floats
    ) -> list[Activation]:
        """The cell's functions. Those that have parameters take them from the lists in turn."""
        unused, count = {"alpha": iter(alphas), "beta": iter(betas)}, len(usual)
        functions = [_named_activation(name, unused) for name in names or [*usual, *usual]]
        if len(functions) < count * self.directions:
            raise ModelError(f"each direction needs {count} activations, but it has {list(names)}")
        backward = functions[count * (self.directions - 1) :]
        return [*map(_by_direction, functions[:count], backward)]

    def run(
        self,
        x: Value,
        bias: Value | None,
        lengths: Value | None,
        starts: Sequence[Value | None],
        cell: Cell,
    ) -> list[Value]:
        """The hidden state after every step, and then the last value of each state."""
        x.require_rank(3)
        x = self._batch_second(x)
        (steps, batch, width), count = x.shape, self.directions
        shape = (count, batch, self.r.shape[2])
        first = [
            x.like(0).broadcast_to(*shape) if s is None else self._batch_second(s).reshape(*shape)
            for s in starts
        ]
        inputs = self._in_step_order([x] * count, 0).reshape(count, steps * batch, width)
        projected = self.times_w(inputs, self.w.swap_last())
        projected = projected if bias is None else projected + bias.stacked(1)
        scanned = [projected.unflattened(1, steps, batch).moved(0, 1)]
        if lengths is not None:
            lengths = checked_lengths(lengths.cast(I64), steps).reshape(batch, 1)
            is_real = x.graph.iota(steps).along(0, 3) < lengths
            scanned.append(self._in_step_order([is_real] * count, 1))

        def step(*taken: Value) -> list[Item]:
            old, rows = taken[: len(first)], taken[len(first) :]
            new = cell(rows[0], old)
            if lengths is not None:
                new = [*map(rows[1].select, new, old)]
            return [*new, new[0]]

        *last, outputs = scan_rows(first, scanned, step)
        y = self._in_step_order(outputs.unstacked(1, count), 1)
        if lengths is not None:
            y = is_real.stacked(1).select(y, 0)
            last = [(lengths > 0).select(state, 0) for state in last]
        return [y.transpose(2, 0, 1, 3) if self.batch_first else y, *map(self._batch_second, last)]

    def _in_step_order(self, sequences: Sequence[Value], axis: int) -> Value:
        """One sequence for each direction, stacked along an axis. A backward one is reversed."""
        pairs = zip(sequences, self.is_backward, strict=True)
        first, *second = (x.flipped(0) if is_backward else x for x, is_backward in pairs)
        return first.stacked(axis, *second)

    def _batch_second(self, x: Value) -> Value:
        return x.transpose(1, 0, 2) if self.batch_first else x


@dataclass(frozen=True)
class _NamedActivation:
    name: str
    attributes: dict[str, float]

    def __call__(self, x: Value) -> Value:
        convert = find_importer(self.name, _OPSET)
        assert convert is not None
        result: Value = convert(x.graph, [x], self.attributes, 1)[0]
        return result


def _named_activation(written: str, unused: dict[str, Iterator[float]]) -> _NamedActivation:
    known = {name.lower(): name for name in (*_PLAIN, *_PARAMETER_COUNTS)}
    name = one_of("activation", written.lower(), known)
    taken = {key: next(unused[key], None) for key in [*unused][: _PARAMETER_COUNTS.get(name, 0)]}
    return _NamedActivation(name, {key: x for key, x in taken.items() if x is not None})


def _by_direction(forward: Activation, backward: Activation) -> Activation:
    if forward == backward:
        return forward
    return lambda x: x.graph.iota(2).along(0, 3).map("eq", 0).select(forward(x), backward(x))


def _require_shape(name: str, x: Value | None, *wanted: Dim) -> None:
    if x is not None:
        x.graph.require_equal(x.shape, wanted, f"{name} is {{}}, not {{}}", x.shape, wanted)


def _clipped(x: Value, limit: float | None) -> Value:
    return x if limit is None else x.clip(-limit, limit)


def _both_biases(b: Value | None) -> Value | None:
    return None if b is None else _gates(b, 2)[0] + _gates(b, 2)[1]


def _gates(x: Value, count: int) -> list[Value]:
    size = x.shape[x.axis(-1)] // count
    x = x.reshape(*x.shape[:-1], size * count)
    return [x.slice(-1, k * size, size) for k in range(count)]
