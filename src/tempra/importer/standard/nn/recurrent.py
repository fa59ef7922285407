"""RNN, GRU and LSTM. All steps' inputs are multiplied at once, and then one stage is repeated."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tempra.errors import ModelError, ShapeError
from tempra.graph.value import Value
from tempra.importer.flow.loops import scan_rows
from tempra.importer.items import Item
from tempra.importer.registry import Floats, Strings, find_importer, importer, one_of
from tempra.importer.standard.tensor.indexing import checked_lengths
from tempra.symbolic import dims
from tempra.symbolic.dims import Dim
from tempra.symbolic.dtypes import I64

Activation = Callable[[Value], Value]
# From the direction's number, its activations, this step's input and the states: the new states.
Cell = Callable[[int, Sequence[Activation], Value, Sequence[Value]], Sequence[Value]]

_IS_BACKWARD = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
_PARAMETERS = {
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
    def cell(n: int, f: Sequence[Activation], given: Value, old: Sequence[Value]) -> list[Value]:
        return [f[0](_clipped(given + old[0] @ _of(r, n).swap_last(), clip))]

    layer = _Layer(w, r, b, 1, hidden_size, direction, layout)
    functions = _activations(activations, ["Tanh"], activation_alpha, activation_beta, w)
    return layer.run(x, _both_biases(b), lengths, [h], functions, cell)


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
    def cell(n: int, f: Sequence[Activation], given: Value, old: Sequence[Value]) -> list[Value]:
        (hidden,), weights, size = old, _of(r, n).swap_last(), r.shape[2]
        biases = x.like(0).broadcast_to(3 * size) if b is None else _of(_gates(b, 2)[1], n)
        count = 3 if linear_before_reset else 2
        own = _gates(
            hidden @ weights.slice(1, 0, count * size) + biases.slice(0, 0, count * size), count
        )
        outside = _gates(given, 3)
        keep, reset = (f[0](_clipped(outside[k] + own[k], clip)) for k in (0, 1))
        if linear_before_reset:
            recalled = reset * own[2]
        else:
            recalled = (reset * hidden) @ _gates(weights, 3)[2] + _gates(biases, 3)[2]
        return [(1 - keep) * f[1](_clipped(outside[2] + recalled, clip)) + keep * hidden]

    layer = _Layer(w, r, b, 3, hidden_size, direction, layout)
    functions = _activations(activations, ["Sigmoid", "Tanh"], activation_alpha, activation_beta, w)
    return layer.run(x, None if b is None else _gates(b, 2)[0], lengths, [h], functions, cell)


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
) -> Sequence[Value]:
    def cell(n: int, f: Sequence[Activation], given: Value, old: Sequence[Value]) -> list[Value]:
        _require_shape("P", peepholes, r.shape[0], 3 * r.shape[2])
        hidden, memory = old
        sums = _gates(hidden @ _of(r, n).swap_last() + given, 4)  # input, output, forget, cell

        def gate(k: int, seen: Value) -> Value:
            if peepholes is None:
                return f[0](_clipped(sums[k], clip))
            return f[0](_clipped(sums[k] + _gates(_of(peepholes, n), 3)[k] * seen, clip))

        take = gate(0, memory)
        keep = 1 - take if input_forget else gate(2, memory)
        memory = keep * memory + take * f[1](_clipped(sums[3], clip))
        return [gate(1, memory) * f[2](memory), memory]

    layer, usual = _Layer(w, r, b, 4, hidden_size, direction, layout), ["Sigmoid", "Tanh", "Tanh"]
    functions = _activations(activations, usual, activation_alpha, activation_beta, w)
    return layer.run(x, _both_biases(b), lengths, [h, c], functions, cell)


@dataclass
class _Layer:
    w: Value
    r: Value
    b: Value | None
    gates: int
    hidden_size: int | None
    direction: str
    batch_first: int

    def run(
        self,
        x: Value,
        bias: Value | None,
        lengths: Value | None,
        starts: Sequence[Value | None],
        functions: Sequence[Sequence[Activation]],
        cell: Cell,
    ) -> list[Value]:
        """All hidden states, then the last of each kind of state."""
        backward = one_of("direction", self.direction, _IS_BACKWARD)
        self._check(x, len(backward))
        x, ways, kinds = self._swapped(x), range(len(backward)), len(starts)
        shape = (len(ways), x.shape[1], self.r.shape[2])
        first = [
            x.like(0).broadcast_to(*shape) if s is None else self._swapped(s).reshape(*shape)
            for s in starts
        ]

        def in_order(n: int, steps: Value) -> Value:
            return steps.flipped(0) if backward[n] else steps

        given = [x @ _of(self.w, n).swap_last() for n in ways]
        given = given if bias is None else [sums + _of(bias, n) for n, sums in enumerate(given)]
        scanned = [*map(in_order, ways, given)]
        if lengths is not None:
            checked = checked_lengths(lengths.cast(I64), x.shape[0])
            is_real = x.graph.iota(x.shape[0]).along(0, 3) < checked.reshape(x.shape[1], 1)
            scanned += [in_order(n, is_real) for n in ways]

        def step(*taken: Value) -> list[Item]:
            rows, states, outputs = taken[len(ways) * kinds :], list[Item](), list[Item]()
            for n in ways:
                old = taken[n * kinds :][:kinds]
                new = cell(n, functions[n], rows[n], old)
                if lengths is not None:
                    new = [*map(rows[len(ways) + n].select, new, old)]
                states += new
                outputs.append(new[0])
            return states + outputs

        results = scan_rows([_of(state, n) for n in ways for state in first], scanned, step)
        y, *reverse = map(in_order, ways, results[len(ways) * kinds :])
        y, ends = y.stacked(1, *reverse), results[: len(ways) * kinds]
        last = [ends[kind].stacked(0, *ends[kinds + kind :: kinds]) for kind in range(kinds)]
        if lengths is not None:
            y = is_real.reshape(x.shape[0], 1, x.shape[1], 1).select(y, 0)
            last = [(checked > 0).reshape(x.shape[1], 1).select(state, 0) for state in last]
        return [y.transpose(2, 0, 1, 3) if self.batch_first else y, *map(self._swapped, last)]

    def _check(self, x: Value, ways: int) -> None:
        if (x.rank, self.w.rank, self.r.rank) != (3, 3, 3):
            raise ShapeError(f"expected ranks of 3, not {x.type}, {self.w.type} and {self.r.type}")
        size = self.hidden_size or self.r.shape[2]
        _require_shape("W", self.w, ways, self.gates * size, self.w.shape[2])
        _require_shape("R", self.r, ways, self.gates * size, size)
        _require_shape("B", self.b, ways, 2 * self.gates * size)

    def _swapped(self, x: Value) -> Value:
        return x.transpose(1, 0, 2) if self.batch_first else x


def _require_shape(name: str, x: Value | None, *wanted: Dim) -> None:
    if x is not None:
        x.graph.require_equal(x.shape, wanted, f"{name} is {{}}, not {{}}", x.shape, wanted)


def _activations(
    names: Sequence[str], usual: Sequence[str], alphas: Floats, betas: Floats, w: Value
) -> list[Sequence[Activation]]:
    """For each direction, its functions. Those that have parameters take them in turn."""
    unused = {"alpha": iter(alphas), "beta": iter(betas)}
    functions = [_activation(name, unused) for name in names or [*usual, *usual]]
    if len(functions) < len(usual) * dims.typical(w.shape[w.axis(0)]):
        raise ModelError(f"each direction needs {len(usual)} activations, but it has {list(names)}")
    return [functions[: len(usual)], functions[len(usual) :]]


def _activation(written: str, unused: dict[str, Iterator[float]]) -> Activation:
    name = one_of("activation", written.lower(), {x.lower(): x for x in (*_PLAIN, *_PARAMETERS)})
    taken = {key: next(unused[key], None) for key in [*unused][: _PARAMETERS.get(name, 0)]}
    given = {key: value for key, value in taken.items() if value is not None}
    if name == "Affine":
        return lambda x: x * given.get("alpha", 1) + given.get("beta", 0)
    if name == "ScaledTanh":
        return lambda x: (x * given.get("beta", 1)).map("tanh") * given.get("alpha", 1)
    convert = find_importer(name, _OPSET)
    assert convert is not None
    return lambda x: convert(x.graph, [x], given, 1)[0]


def _clipped(x: Value, limit: float | None) -> Value:
    return x if limit is None else x.clip(-limit, limit)


def _both_biases(b: Value | None) -> Value | None:
    return None if b is None else _gates(b, 2)[0] + _gates(b, 2)[1]


def _gates(x: Value, count: int) -> list[Value]:
    size = x.shape[x.axis(-1)] // count
    x = x.reshape(*x.shape[:-1], size * count)
    return [x.slice(-1, k * size, size) for k in range(count)]


def _of(x: Value, direction: int) -> Value:
    return x.slice(0, direction, 1).without([0])
