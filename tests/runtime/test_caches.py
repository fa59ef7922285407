"""Caches that are updated in place, against ONNX Runtime with its outputs fed back by hand."""

import functools

import numpy as np
import pytest

import tempra
from support.cases import assert_close, build, onnx_runtime
from support.decoders import KINDS, PAIRS, ROOM, decoder, feeds_for, first_caches
from tempra.api.view import EngineView
from tempra.runtime.execution.probe import Probe

every_kind = pytest.mark.parametrize("kind", KINDS)


@functools.cache
def built(kind, device, precision="fp32"):
    return build(decoder(kind), device, precision=precision)


def conversation(kind, batch, counts):
    """For each run: its feeds, the caches before it, and what it should give."""
    model, caches, past = decoder(kind), first_caches(kind, batch), 0
    for count in counts:
        feeds = feeds_for(kind, batch, past, count)
        expected = onnx_runtime(model, feeds | caches)
        yield feeds, caches, expected
        caches, past = {name: expected[output] for name, output in PAIRS.items()}, past + count


def assert_holds(state, expected, is_rough=False):
    assert_close({y: state[x] for x, y in PAIRS.items()}, _presents(expected), is_rough)


def _presents(results):
    return {name: results[name] for name in PAIRS.values()}


@every_kind
@pytest.mark.parametrize("batch", [1, 2])
def test_a_state_gives_what_feeding_back_gives(kind, batch, device):
    engine = built(kind, device)
    state = engine.state(ROOM)
    for feeds, _, expected in conversation(kind, batch, (127, 1, 1, 1, 1)):  # past a tile of keys
        assert_close(engine.run(feeds, state=state), {"y": expected["y"]})
    assert_holds(state, expected)


@every_kind
def test_caches_can_still_be_fed_back_by_hand(kind, device):
    for feeds, caches, expected in conversation(kind, 1, (3, 1)):
        assert_close(built(kind, device).run(feeds | caches), expected)


@pytest.mark.gpu
def test_a_float32_cache_serves_an_engine_in_fp16():
    engine = built("Concat", "cuda", "fp16")
    state = engine.state(8)
    for feeds, _, expected in conversation("Concat", 1, (3, 1)):
        assert_close(engine.run(feeds, state=state), {"y": expected["y"]}, is_rough=True)


@every_kind
def test_one_buffer_can_be_both_past_and_present(kind, device):
    context = built(kind, device).context()
    shapes = {name: x.shape for name, x in first_caches(kind, 2).items()}
    memory = {name: tempra.Tensor(2 * 2 * ROOM * 16, "float32", device) for name in PAIRS}
    for tensor in memory.values():
        tempra.copy(tensor, np.zeros(tensor.shape, "f4"))
    for feeds, _, expected in conversation(kind, 2, (5, 1, 1)):
        pasts = {name: memory[name].view(shapes[name]) for name in PAIRS}
        shapes = {name: expected[output].shape for name, output in PAIRS.items()}
        presents = {output: memory[name].view(shapes[name]) for name, output in PAIRS.items()}
        results = context.run(feeds | pasts, presents | {"y": np.empty_like(expected["y"])})
        assert_close({x: y if x == "y" else y.numpy() for x, y in results.items()}, expected)


@every_kind
def test_no_kernel_copies_the_past_of_a_state(kind):
    view, moved = EngineView(engine := built(kind, "cpu")), []

    def note(step):
        work = view.program.stages[0].steps[step.number].work
        if work.result.name in PAIRS.values():
            moved.append(step.sizes(work.bytes))

    state, context = engine.state(ROOM), engine._linked().executable.context([0], None)
    engine.run(feeds_for(kind, 1, 0, 100), state=state)
    context.attach(Probe(note))
    state._run(context, feeds_for(kind, 1, 100, 1), None, None, None)
    assert 0 < sum(moved) < state["past_key_values.0.key"].nbytes / 4


def test_a_prompt_can_be_remembered_without_its_logits(device):
    engine = built("Concat", device)
    (prompt, _, _), (step, _, expected) = conversation("Concat", 1, (4, 1))
    state = engine.state(5)
    assert engine.run(prompt, state=state, output_names=[]) == {}
    assert_close(engine.run(step, state=state), {"y": expected["y"]})
    view, probe = EngineView(engine), Probe(lambda step: written.update(results_of(step)))
    (context := engine._linked().executable.context([0], None)).attach(probe)
    written = set()

    def results_of(step):
        return (x.name for x in view.program.stages[0].steps[step.number].work.results)

    engine.state(5)._run(context, prompt, None, [], None)
    assert written & {"y", *PAIRS.values()} == {*PAIRS.values()}


def test_a_write_that_does_not_fit_leaves_the_cache_as_it_was(device):
    engine = built("TensorScatter", device)
    state = engine.state(ROOM)
    ((feeds, _, expected),) = conversation("TensorScatter", 1, [2])
    engine.run(feeds, state=state)
    with pytest.raises(tempra.Error, match=f"written at {ROOM} does not fit"):
        engine.run(feeds_for("TensorScatter", 1, 2, 1) | {"starts": [ROOM]}, state=state)
    assert_holds(state, expected)


@pytest.mark.parametrize("kind", ["Concat", "GroupQueryAttention"])
def test_a_state_in_place_is_cut_back_and_copied(kind, device):
    engine = built(kind, device)
    (prompt, _, _), (step, _, expected) = conversation(kind, 2, (4, 1))
    engine.run(prompt, state=(state := engine.state(6)))
    engine.run(step | {"ids": step["ids"] * 0}, state=state)
    state.truncate(4)
    for each in (state.copy(), state):
        assert_close(engine.run(step, state=each), {"y": expected["y"]})
        assert_holds(each, expected)


def test_a_state_of_another_engine_is_refused():
    state = built("TensorScatter", "cpu").state(ROOM)
    with pytest.raises(tempra.Error, match="made for an engine with other"):
        built("Concat", "cpu").run(feeds_for("Concat", 1, 0, 1), state=state)


@pytest.mark.gpu
@every_kind
def test_queued_steps_share_one_graph(kind):
    engine = built(kind, "cuda")
    state, context = engine.state(ROOM), engine.context()
    runs = list(conversation(kind, 1, (120, *[1] * 20)))
    outputs = [tempra.Tensor(expected["y"].shape, "float32", "cuda") for *_, expected in runs]
    for (feeds, _, _), y in zip(runs, outputs, strict=True):
        context.enqueue(feeds, {"y": y}, stream=context.stream, state=state)
    for (*_, expected), y in zip(runs, outputs, strict=True):
        assert_close({"y": y.numpy()}, {"y": expected["y"]})
    assert len(context._inner.runner.plans) <= 2  # one for the prompt, and one for the tokens
