"""`Loop` and `Scan`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import cast

from tempra.errors import ModelError
from tempra.graph.graph import Graph
from tempra.graph.reading import read_as
from tempra.graph.value import Value
from tempra.importer.flow.branches import branch, truth
from tempra.importer.flow.handover import Handover, common, host_sequence, known_outside
from tempra.importer.flow.sequences import insert, join
from tempra.importer.items import (
    Body,
    Either,
    HostSequence,
    Item,
    PartialShape,
    StaticSequence,
    declared_ranks,
)
from tempra.importer.registry import Ints, importer
from tempra.program import control
from tempra.symbolic import dims
from tempra.symbolic.dims import Dim, Symbol
from tempra.symbolic.dtypes import I64, DType
from tempra.symbolic.types import TensorType, unify

ENDLESS = 2**63
_MOST_PEELED = 2

# Takes the round's number and the states. Gives whether to go on, and then the new states followed
# by one row for each scan output.
Round = Callable[[Value, list[Item]], tuple[Dim, Sequence[Item]]]


class _RankChangeError(ModelError):
    def __init__(self, row_types: list[tuple[DType, PartialShape]]) -> None:
        super().__init__(f"a state still changes its rank after {_MOST_PEELED} rounds")
        self.row_types = row_types


@importer("Loop")
def loop(
    most: Value | None = None,
    condition: Value | None = None,
    *states: Item,
    body: Body,
    graph: Graph,
) -> Sequence[Item]:
    limit = ENDLESS if most is None else graph.sizes(most.reshape())[0]

    def one_round(number: Value, current: list[Item]) -> tuple[Dim, Sequence[Item]]:
        counter, running = _as_declared(body, number, graph.constant(True))
        if not (results := body(counter, running, *current)):
            raise ModelError("its body gives no condition")
        return _goes_on(_tensor(results[0])), results[1:]

    start = 1 if condition is None else truth(condition)
    return stacking_loop(graph, limit * start, states, one_round)


def _goes_on(condition: Value) -> Dim:
    """A condition that varies is read as one truth value, which a native loop can test."""
    graph, known = condition.graph, len(condition.graph.scope.actions)
    again = truth(condition)
    is_formula = len(graph.scope.actions) > known and not isinstance(dims.as_atom(again), Symbol)
    if is_formula:
        return read_as(condition, (graph.symbol(condition.name or "condition", 0, 1, 1),))[0]
    return again


def _as_declared(body: Body, *scalars: Value) -> list[Value]:
    """A body may declare its counter and its condition as vectors of one element."""
    ranks = [*declared_ranks(body), None, None]
    return [x.reshape(1) if rank else x for x, rank in zip(scalars, ranks, strict=False)]


def stacking_loop(graph: Graph, limit: Dim, states: Sequence[Item], body: Round) -> list[Item]:
    """The final states, followed by the scan outputs, in which the rounds' rows are stacked."""
    last, sequences = _peeled_loop(graph, limit, states, body, _MOST_PEELED)
    return [*last, *(join(x, axis=0, new_axis=1, graph=graph) for x in sequences)]


def _peeled_loop(
    graph: Graph, limit: Dim, states: Sequence[Item], body: Round, most: int
) -> tuple[list[Item], list[HostSequence]]:
    """A round that changes the rank of a state, as from a scalar 0 to a sum, precedes the loop."""
    try:
        return host_loop(graph, limit, states, body)
    except _RankChangeError as error:
        if not most:
            raise ModelError(error.message) from None
        row_types = error.row_types

    def some_rounds() -> list[Item]:
        again, results = body(graph.dimensions(0), [*states])
        last, sequences = _peeled_loop(
            graph,
            (limit - 1) * again,
            results[: len(states)],
            lambda number, current: body(number + 1, current),
            most - 1,
        )
        rows = zip(sequences, results[len(states) :], strict=True)
        return [*last, *(insert(x, _tensor(row), graph.dimensions(0)) for x, row in rows)]

    def no_rounds() -> list[Item]:
        empty = (
            HostSequence(host_sequence(graph, StaticSequence(dtype, ())).handle, shape)
            for dtype, shape in row_types
        )
        return [*states, *empty]

    results = branch(graph, dims.is_at_most(1, limit), some_rounds, no_rounds)
    return [*results[: len(states)]], cast("list[HostSequence]", results[len(states) :])


def host_loop(
    graph: Graph, limit: Dim, states: Sequence[Item], body: Round
) -> tuple[list[Item], list[HostSequence]]:
    """The last states, and a sequence for each further result.

    A size that a round changes becomes a symbol, and the body is imported again until no more do.
    """
    starts, outer = [_state(graph, x) for x in states], set(graph.symbols.values())
    patterns = [_pattern(x) for x in starts]
    while True:
        with graph.within(scope := graph.scope.inner()):
            taken, number = Handover(graph), graph.placeholder(TensorType(I64, ()))
            current = [*map(_like, [taken] * len(starts), starts, patterns)]
            taken.measure()
            again, results = body(number, [*current[: len(states)]])
            if len(results) < len(states):
                raise ModelError(f"its body gives {len(results)} states, not {len(states)}")
            rows = [_tensor(x) for x in results[len(states) :]]
            ends = [_state(graph, x) for x in results[: len(states)]]
            for stack, row in zip(_stacks(current, states), rows, strict=False):
                ends.append(_state(graph, insert(stack, row)))
        pairs = zip(starts[: len(states)], ends, strict=False)
        if any(
            isinstance(a, Value) and isinstance(b, Value) and a.rank != b.rank for a, b in pairs
        ):
            raise _RankChangeError([(x.dtype, known_outside(x.shape, outer)) for x in rows])
        wider = [*map(_widened, patterns, starts, ends, [outer] * len(ends))]
        for row in rows[len(starts) - len(states) :]:
            starts.append(host_sequence(graph, StaticSequence(row.dtype, ())))
            wider.append(known_outside(row.shape, outer))
        if wider == patterns:
            break
        patterns = wider
    given = Handover(graph)
    last = [*map(_like, [given] * len(starts), starts, patterns)]
    block = scope.block([number, *taken.tensors], map(_handle, ends))
    inputs, outputs = tuple(map(_handle, starts)), tuple(given.tensors)
    graph.scope.actions.append(control.Loop(graph.label, inputs, outputs, block, limit, again))
    given.measure()
    return [*last[: len(states)]], _stacks(last, states)


@importer("Scan", since=9)
def scan(
    *inputs: Value,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Ints = (),
    scan_input_directions: Ints = (),
    scan_output_axes: Ints = (),
    scan_output_directions: Ints = (),
) -> Sequence[Item]:
    if not 1 <= num_scan_inputs <= len(inputs):
        raise ModelError(f"cannot scan {num_scan_inputs} of {len(inputs)} inputs")
    states, scanned = inputs[:-num_scan_inputs], list(inputs[-num_scan_inputs:])
    for number, axis in zip(range(len(scanned)), scan_input_axes, strict=False):
        scanned[number] = scanned[number].moved(axis, 0)
    for number, is_reversed in zip(range(len(scanned)), scan_input_directions, strict=False):
        scanned[number] = scanned[number].flipped(0) if is_reversed else scanned[number]
    results = scan_rows(states, scanned, body)
    stacks = range(len(states), len(results))
    for number, is_reversed in zip(stacks, scan_output_directions, strict=False):
        results[number] = results[number].flipped(0) if is_reversed else results[number]
    for number, axis in zip(stacks, scan_output_axes, strict=False):
        results[number] = results[number].moved(0, axis)
    return results


@importer("Scan", since=8)
def scan_8(
    lengths: Value | None = None,
    *inputs: Value,
    body: Body,
    num_scan_inputs: int,
    directions: Ints = (),
) -> Sequence[Item]:
    """Every tensor has a leading batch axis."""
    if lengths is not None:
        raise ModelError("sequence_lens is not supported", hint="export it with opset 9 or later")

    def sample(*rows: Value) -> list[Item]:
        return list(
            scan(
                *rows, body=body, num_scan_inputs=num_scan_inputs, scan_input_directions=directions
            )
        )

    return scan_rows([], inputs, sample)


def scan_rows(states: Sequence[Value], scanned: Sequence[Value], body: Body) -> list[Value]:
    """The last states and the stacked rows of `body(*states, *rows)`, over the first axis.

    Where the body is one stage and keeps its states' shapes, the host takes no part in the loop.
    """
    graph, rounds = scanned[0].graph, scanned[0].shape[scanned[0].axis(0)]
    for x in scanned:
        complaint = "cannot scan {} and {} together", scanned[0].shape, x.shape
        rounds = unify(rounds, x.shape[x.axis(0)], graph.require, *complaint)
    with graph.within(scope := graph.scope.inner()):
        kinds = [*(x.type for x in states), *(TensorType(x.dtype, x.shape[1:]) for x in scanned)]
        parameters = [*map(graph.placeholder, kinds)]
        results = [*map(_tensor, body(*parameters))]
    if scope.actions or [x.type for x in results[: len(states)]] != kinds[: len(states)]:

        def one_round(number: Value, current: list[Item]) -> tuple[Dim, Sequence[Item]]:
            return 1, body(*current, *(x.gather(0, number) for x in scanned))

        return [*map(_tensor, stacking_loop(graph, rounds, states, one_round))]
    graph.scope.guards |= scope.guards
    rows = results[len(states) :]
    last = [graph.placeholder(x.type) for x in states]
    stacks = [graph.placeholder(TensorType(x.dtype, (rounds, _padded(x)))) for x in rows]
    inputs = (*states, *map(_as_matrix, scanned, parameters[len(states) :]))
    block = control.Block(tuple(parameters), (), tuple(results))
    graph.scope.actions.append(
        control.Repeat("", inputs, (*last, *stacks), block, rounds, len(states), len(scanned))
    )
    pairs = zip(stacks, rows, strict=True)
    return [*last, *(x.slice(1, 0, row.size).reshape(rounds, *row.shape) for x, row in pairs)]


def _stacks(carried: Sequence[Value | HostSequence], states: Sequence[Item]) -> list[HostSequence]:
    return cast("list[HostSequence]", carried[len(states) :])


def _padded(row: Value) -> Dim:
    multiple = control.ROW_BYTES // row.dtype.itemsize
    return dims.ceildiv(row.size, multiple) * multiple


def _as_matrix(x: Value, row: Value) -> Value:
    return x.reshape(x.shape[0], row.size).padded(1, 0, _padded(row) - row.size)


def _tensor(item: Item) -> Value:
    """Where a run decides the rank, as after a Squeeze with no axes, a loop takes the highest."""
    if isinstance(item, Either):
        is_first = _highest_rank(item.then) > _highest_rank(item.otherwise)
        tensor = _tensor(item.then if is_first else item.otherwise)
        message = "a tensor of {} has another rank in this run, which a loop cannot take"
        tensor.graph.require(
            item.condition if is_first else 1 - item.condition, message, tensor.shape
        )
        return tensor
    if not isinstance(item, Value):
        raise ModelError("expected a tensor whose rank is the same in every round")
    return item


def _highest_rank(item: Item) -> int:
    if isinstance(item, Either):
        return max(_highest_rank(item.then), _highest_rank(item.otherwise))
    return item.rank if isinstance(item, Value) else -1


def _state(graph: Graph, item: Item) -> Value | HostSequence:
    return (
        host_sequence(graph, item)
        if isinstance(item, (StaticSequence, HostSequence))
        else _tensor(item)
    )


def _handle(state: Value | HostSequence) -> Value:
    return state.handle if isinstance(state, HostSequence) else state


def _pattern(state: Value | HostSequence) -> PartialShape | None:
    return state.element if isinstance(state, HostSequence) else state.shape


def _like(
    handover: Handover, state: Value | HostSequence, pattern: PartialShape | None
) -> Value | HostSequence:
    if isinstance(state, HostSequence):
        return handover.sequence(state.dtype, pattern)
    return handover.tensor(state.dtype, pattern or ())


def _widened(
    pattern: PartialShape | None,
    start: Value | HostSequence,
    end: Value | HostSequence,
    outer: set[Symbol],
) -> PartialShape | None:
    if (type(start), start.dtype) != (type(end), end.dtype):
        raise ModelError("a state changes its type from one round to the next")
    wider = common(pattern, _pattern(end))
    return wider and known_outside(wider, outer)
