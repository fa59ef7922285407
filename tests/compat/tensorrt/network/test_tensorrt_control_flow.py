"""Loops, conditionals and assertions that are built layer by layer."""

import numpy as np
import pytest

from compat.tensorrt.client import infer, noise, on_device
from compat.tensorrt.network.checked_network import X
from tempra.compat import tensorrt as trt

COUNT, WHILE = trt.TripLimit
LAST_VALUE, CONCATENATE, REVERSE = trt.LoopOutput


def binary(net, a, op, b):
    return net.out("elementwise", a, b, trt.ElementWiseOperation[op])


def stacked(loop, tensor, kind, length, axis=0):
    (layer := loop.add_loop_output(tensor, kind, axis)).set_input(1, length)
    return layer


def test_a_recurrent_layer(net):
    weight, loop, steps = noise(6, 6) / 3, net.network.add_loop(), net.constant(4, np.int32)
    loop.add_trip_limit(steps, COUNT)
    row = loop.add_iterator(net.x, axis=1, reverse=True).get_output(0)
    state = loop.add_recurrence(net.out("reduce", net.x, trt.ReduceOperation.MAX, 2, False))
    assert row.shape == state.get_output(0).shape == (-1, 5, 6)
    product = net.out("matrix_multiply", state.get_output(0), 0, net.constant(weight[None]), 0)
    new = net.out("activation", binary(net, product, "SUM", row), trt.ActivationType.TANH)
    state.set_input(1, new)
    states = [X.max(1)]
    for step in (3, 2, 1, 0):
        states.append(np.tanh(states[-1] @ weight + X[:, step]))
    net.expect("last", loop.add_loop_output(state.get_output(0), LAST_VALUE), states[-1])
    net.expect("all", stacked(loop, new, CONCATENATE, steps, 2), np.stack(states[1:], 2))
    net.expect("backwards", stacked(loop, new, REVERSE, steps), states[:0:-1])
    net.check()


def test_a_while_loop_around_a_conditional(net):
    """Collatz's sequence, which is tested before each step and so may take none."""
    start = net.network.add_input("start", trt.int32, ())
    one, two, three, twelve = (net.constant(n, np.int32) for n in (1, 2, 3, 12))
    loop, choice = net.network.add_loop(), net.network.add_if_conditional()
    n = (state := loop.add_recurrence(start)).get_output(0)
    loop.add_trip_limit(binary(net, n, "GREATER", one), WHILE)
    loop.add_trip_limit(twelve, COUNT)
    half = binary(net, n, "FLOOR_DIV", two)
    choice.set_condition(binary(net, binary(net, half, "PROD", two), "EQUAL", n))
    odd = binary(net, binary(net, choice.add_input(n).get_output(0), "PROD", three), "SUM", one)
    state.set_input(1, choice.add_output(half, odd).get_output(0))
    net.mark("last", loop.add_loop_output(n, LAST_VALUE))
    net.mark("path", stacked(loop, n, CONCATENATE, twelve))
    engine = net.engine()
    assert engine.get_tensor_shape("path") == (12,)
    for value in (1, 6, 27):
        results, path = infer(engine, x=X, start=np.array(value, np.int32)), []
        while value > 1 and len(path) < 12:
            path.append(value)
            value = 3 * value + 1 if value % 2 else value // 2
        assert (results["last"], results["path"].tolist()) == (value, path + [0] * (12 - len(path)))


def test_nested_loops(net):
    outer, inner = net.network.add_loop(), net.network.add_loop()
    batch = net.out("gather", net.out("shape", net.x), net.constant(0), 0)
    outer.add_trip_limit(batch, COUNT)
    inner.add_trip_limit(net.constant(4), COUNT)
    channel = inner.add_iterator(outer.add_iterator(net.x).get_output(0)).get_output(0)
    total = inner.add_recurrence(net.constant(np.zeros((5, 6), "f4")))
    total.set_input(1, binary(net, total.get_output(0), "SUM", channel))
    summed = inner.add_loop_output(total.get_output(0), LAST_VALUE).get_output(0)
    net.expect("sums", stacked(outer, summed, CONCATENATE, batch), X.sum(1))
    net.check()


def test_only_the_chosen_branch_runs(net):
    """The other would read beyond the tensor."""
    index, choice = net.network.add_input("index", trt.int32, ()), net.network.add_if_conditional()
    choice.set_condition(binary(net, index, "LESS", net.constant(4, np.int32)))
    shared = net.out("unary", choice.add_input(net.x).get_output(0), trt.UnaryOperation.NEG)
    picked, first = (net.out("gather", shared, x, 1) for x in (index, net.constant(0)))
    net.mark("y", choice.add_output(picked, first))
    net.mark("which", choice.add_output(index, net.constant(-1, np.int32)))
    engine = net.engine()
    for index, channel, which in ((2, 2, 2), (99, 0, -1)):
        results = infer(engine, x=X, index=np.array(index, np.int32))
        np.testing.assert_array_equal(results["y"], -X[:, channel])
        assert results["which"] == which


def test_an_assertion_fails_with_its_message(net):
    is_even = binary(net, net.out("shape", net.x), "GREATER", net.constant([1, 0, 0, 0]))
    net.add("assertion", is_even, "one sample is too few")
    net.expect("y", net.add("identity", net.x), X)
    net.check()
    context, memory = net.engine().create_execution_context(), [on_device(X), on_device(X)]
    context.set_input_shape("x", X[:1].shape)
    assert not context.execute_v2([x.address for x in memory])
    assert "one sample is too few" in net.log.errors[-1]


@pytest.mark.parametrize(
    "text", ["no trip limit", "no next value", "is used outside", "LAST_VALUE"]
)
def test_an_incomplete_loop_is_refused(net, text):
    loop = net.network.add_loop()
    state = loop.add_recurrence(net.x)
    new = net.add("unary", state.get_output(0), trt.UnaryOperation.NEG)
    if text != "no trip limit":
        loop.add_trip_limit(net.constant(2), COUNT)
    if text != "no next value":
        state.set_input(1, new.get_output(0))
    net.mark(
        "y",
        loop.add_loop_output(net.x if text == "LAST_VALUE" else state.get_output(0), LAST_VALUE),
    )
    if text == "is used outside":
        net.mark("z", new)
    assert text in net.refusal()
