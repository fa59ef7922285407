"""A state in C, step by step beside one in Python, which is the oracle for bits and messages."""

from ctypes import c_void_p

import numpy as np
import onnx.parser
import pytest

import tempra
from export.c_api import CContext, CError
from support.cases import build
from support.decoders import KINDS, ROOM, decoder, feeds_for, first_caches
from support.stateful import MERGED_DECODER, RECURRENT

PER_THREAD_STREAM = c_void_p(2)


class Twins:
    """Whatever is done to the two states must have the same outcome."""

    def __init__(self, runs, states):
        self.runs, self.states = runs, states

    @classmethod
    def of(cls, engine, native, *capacity):
        states = engine.state(*capacity), native.state(*capacity)
        return cls((engine.run, CContext(native).run), states)

    def copy(self):
        return Twins(self.runs, [state.copy() for state in self.states])

    def truncate(self, length):
        for state in self.states:
            state.truncate(length)

    def reset(self):
        for state in self.states:
            state.reset()

    def step(self, feeds):
        (in_python, in_c), (theirs, ours) = self.runs, self.states
        np.testing.assert_equal(in_c(feeds, state=ours), in_python(feeds, state=theirs))
        assert ours.length == theirs.length

    def fail(self, feeds, clue):
        (in_python, in_c), (theirs, ours) = self.runs, self.states
        with pytest.raises(tempra.Error, match=clue) as expected:
            in_python(feeds, state=theirs)
        with pytest.raises(CError) as raised:
            in_c(feeds, state=ours)
        assert (raised.value.code, str(raised.value)) == (expected.value.code, str(expected.value))


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def decoders(request, opened):
    built = {}

    def engines(kind):
        if kind not in built:
            built[kind] = (engine := build(decoder(kind), request.param)), opened(engine)
        return built[kind]

    return engines


@pytest.mark.parametrize("kind", KINDS)
def test_a_conversation_has_the_same_bits(kind, decoders):
    twins, past = Twins.of(*decoders(kind), ROOM), 0
    for count in (60, *[1] * 70, 3):  # more lengths than a context keeps plans for
        twins.step(feeds_for(kind, 2, past, count))
        past += count
    twins.reset()
    twins.step(feeds_for(kind, 3, 0, 2))


def test_a_run_that_fails_leaves_the_state_as_it_was(decoders):
    twins = Twins.of(*decoders("Concat"), 5)
    twins.fail(feeds_for("Concat", 3, 0, 6), "capacity is 5")
    twins.step(feeds_for("Concat", 2, 0, 4))
    twins.fail(feeds_for("Concat", 2, 4, 2), "to 6 entries")
    twins.fail(feeds_for("Concat", 2, 4, 1) | {"ids": np.array([[99], [0]])}, "index 99")
    with pytest.raises(CError):
        twins.runs[1](feeds_for("Concat", 3, 4, 1), state=twins.states[1])
    twins.step(feeds_for("Concat", 2, 4, 1))


def test_a_state_is_cut_back_and_copied(decoders):
    twins = Twins.of(*decoders("Concat"), 8)
    twins.step(feeds_for("Concat", 2, 0, 5))
    others = twins.copy()
    twins.truncate(3)
    for each, past in (twins, 3), (others, 5), (twins, 4), (others, 6):
        each.step(feeds_for("Concat", 2, past, 1))


def test_a_context_takes_the_caches_as_inputs_again_without_its_state(decoders):
    engine, native = decoders("Concat")
    context, feeds = CContext(native), feeds_for("Concat", 1, 0, 3)
    context.run(feeds, native.state(8))
    with pytest.raises(CError, match="no array was given for input 'past_key_values"):
        context.run(feeds)
    feeds |= first_caches("Concat", 1)
    np.testing.assert_equal(context.run(feeds), engine.run(feeds))


def test_a_merged_decoder_keeps_the_encoders_cache(opened, device):
    engine = build(onnx.parser.parse_model(MERGED_DECODER), device)
    twins, random = Twins.of(engine, opened(engine), 4), np.random.default_rng(0)

    def feeds(later):
        x, audio = (random.standard_normal((2, n, 4), np.float32) for n in (1, 20))
        return {"x": x, "audio": audio, "later": np.array([later])}

    for count in range(4):
        twins.step(feeds(count > 0))
    twins.fail(feeds(True), "to 5 entries")
    others = twins.copy()
    twins.truncate(2)
    others.truncate(0)
    for each in twins, others, twins:
        each.step(feeds(True))


def test_recurrent_state_starts_as_zeros(opened, device):
    engine = build(RECURRENT.model(), device, state={"h": "y1"})
    twins = Twins.of(engine, opened(engine))
    for _ in range(2):
        for x in np.random.default_rng(0).standard_normal((4, 2, 4), np.float32):
            twins.step({"x": x})
        twins.reset()


def test_mistakes_are_named(decoders, opened):
    _, native = decoders("Concat")
    context, state = CContext(native), native.state(4)
    context.run(feeds := feeds_for("Concat", 1, 0, 1), state)
    other = opened(build(RECURRENT.model(), "cpu"))
    for message, mistake in {
        "(?s)capacity must be.*past_key_values": native.state,
        "length 1 to 2": lambda: state.truncate(2),
        "key' is kept by the state": lambda: context.run(first_caches("Concat", 1), state),
        "value' is kept by the state": lambda: context.output("present.0.value"),
        "too large|64-bit indices": lambda: context.run(feeds, native.state(2**60)),
        "no inputs and outputs named like past_key_values": other.state,
        "another engine's": lambda: CContext(other).call("set_state", state.handle),
    }.items():
        with pytest.raises(CError, match=message):
            mistake()


@pytest.mark.gpu
def test_queued_steps_follow_each_other(opened):
    engine = build(decoder("Concat"), "cuda")
    twins = Twins.of(engine, native := opened(engine), ROOM)
    (theirs, ours), context = twins.states, CContext(native)
    context.call("set_state", ours.handle)
    steps = [feeds_for("Concat", 1, past, 1) for past in range(20)]
    for feeds in steps:
        engine.run(feeds, state=theirs)
        for name, array in feeds.items():
            context.set_input(name, array)
        context.call("enqueue", PER_THREAD_STREAM)
    twins.step(feeds_for("Concat", 1, 20, 1))  # in another context, on another stream
