"""State that stays on the device, against ONNX Runtime with the outputs fed back by hand."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx.parser
import pytest
from runtime_models import with_weights

import tempra
from support.cases import Case, assert_close, f32, i64, onnx_runtime, renamed
from support.stateful import MERGED_DECODER, RECURRENT
from tempra.runtime.state import scripts

PAST, PRESENT = "past_key_values.0.key", "present.0.key"
DECODER = Case(
    """e = Gather(table, ids); h = MatMul(e, w); y1 = Concat<axis=1>(past, h)
    k = Transpose<perm=[0,2,1]>(y1); s = MatMul(e, k); p = Softmax(s); y = MatMul(p, y1)""",
    ids=i64["N", "S"].between(0, 9),
    past=f32["N", "T", 8],
    table=f32[9, 8].weight,
    w=f32[8, 8].weight,
)


def decoder_model():
    return renamed(DECODER.model(), {"past": PAST, "y1": PRESENT})


@pytest.fixture(scope="module")
def decoder(device):
    return tempra.build(decoder_model(), device=device, optimization_level=0)


def tokens(count, batch=2):
    return {"ids": np.random.default_rng(count).integers(0, 9, (batch, count))}


def step(run, state, feeds, past, model=None):
    """Check one run, and give the cache that should follow it."""
    expected = onnx_runtime(model or decoder_model(), feeds | {PAST: past})
    present, results = expected.pop(PRESENT), run(feeds, state=state)
    assert type(results["y"]) is np.ndarray
    assert_close(results, expected)
    assert_close({PAST: state[PAST]}, {PAST: present})
    assert state.length == present.shape[1]
    return present


def empty(batch=2):
    return np.zeros((batch, 0, 8), "f4")


def test_a_cache_grows_in_any_context_and_thread(decoder):
    state, past, context = decoder.state(capacity=8), empty(), decoder.context()
    with ThreadPoolExecutor(2) as pool:
        for count, run in zip((4, 1, 1, 2), (decoder.run, context.run) * 2, strict=True):
            past = pool.submit(step, run, state, tokens(count), past).result()


def test_a_run_that_fails_leaves_the_state_as_it_was(decoder):
    state = decoder.state(capacity=5)
    with pytest.raises(tempra.Error, match="capacity is 5"):
        decoder.run(tokens(6, batch=3), state=state)
    past = step(decoder.run, state, tokens(4), empty())
    with pytest.raises(tempra.Error, match="to 6 entries"):
        decoder.run(tokens(2), state=state)
    with pytest.raises(tempra.Error, match="index 9"):
        decoder.run({"ids": [[9], [0]]}, state=state)
    step(decoder.run, state, tokens(1), past)


def test_a_state_is_copied_cut_back_and_reset(decoder):
    state = decoder.state(capacity=8)
    past = step(decoder.run, state, tokens(5), empty())
    twin = state.copy()
    state.truncate(3)
    step(decoder.run, state, tokens(1), past[:, :3].copy())
    step(decoder.run, twin, tokens(2), past)
    state.reset()
    step(decoder.run, state, tokens(3, batch=5), empty(5))


def test_a_state_survives_a_refit(decoder):
    engine, weights = tempra.load(decoder.to_bytes()), {"w": np.eye(8, dtype="f4")}
    past = step(engine.run, state := engine.state(capacity=4), tokens(2), empty())
    engine.refit(weights)
    step(engine.run, state, tokens(1), past, with_weights(decoder_model(), weights))


def test_recurrent_state_starts_as_zeros(device):
    engine = tempra.build(RECURRENT.model(), device=device, optimization_level=0, state={"h": "y1"})
    state, hidden = tempra.load(engine.to_bytes()).state(), np.zeros((2, 4), "f4")
    for x in np.random.default_rng(0).normal(size=(3, 2, 4)).astype("f4"):
        expected = onnx_runtime(RECURRENT.model(), {"x": x, "h": hidden})
        hidden = expected.pop("y1")
        assert_close(engine.run({"x": x}, state=state), expected)


@pytest.fixture(params=["adopting", "copying"])
def either_way(request, monkeypatch):
    """The CPU can also keep a script's results as a GPU does."""
    if request.param == "copying":
        monkeypatch.setattr(scripts, "AdoptingContext", scripts.CopyingContext)


@pytest.mark.usefixtures("either_way")
def test_a_merged_decoder_keeps_the_encoders_cache_from_its_first_step(device):
    model = onnx.parser.parse_model(MERGED_DECODER)
    engine = tempra.build(model, device=device, optimization_level=0)
    state, x, audio = engine.state(capacity=3), np.ones((2, 1, 4), "f4"), np.ones((2, 20, 4), "f4")
    for count in (1, 2, 3):
        feeds = {"x": x, "audio": audio * count, "later": [count > 1]}
        assert engine.run(feeds, state=state)["y"].tolist() == [[[21 * count] * 4]] * 2
    state.truncate(1)
    assert (state.length, state["past.encoder.key"].shape) == (1, (2, 20, 4))
    for count in (2, 3):
        assert engine.run(feeds, state=state)["y"].tolist() == [[[21 * count] * 4]] * 2
    with pytest.raises(tempra.Error, match="capacity is 3"):
        engine.run(feeds, state=state)
    assert state.length == 3


# Whichever branch runs, tensors of the state are also an input, an output or each other.
SHARING = """<ir_version: 9, opset_import: ["": 21]>
g (float[4] x, bool fresh, float[4] past_a, float[4] past_b, float[4] past_c)
=> (float[4] y, float[4] present_a, float[4] present_b, float[4] present_c) {
    y, present_a, present_b, present_c = If(fresh) <
        then_branch = t () => (u, a, b, c) {
            u = Add(x, past_a)
            a = Identity(u)
            b = Identity(x)
            c = Identity(past_b)
        },
        else_branch = e () => (u, a, b, c) {
            u = Identity(past_c)
            a = Neg(past_a)
            b = Identity(a)
            c = Identity(past_c)
        }>
}"""


@pytest.mark.usefixtures("either_way")
def test_a_state_shares_no_memory_with_the_caller_or_its_copies(device):
    model, rng = onnx.parser.parse_model(SHARING), np.random.default_rng(0)
    engine = tempra.build(model, device=device, optimization_level=0)
    state, pasts = engine.state(), {f"past_{name}": np.zeros(4, "f4") for name in "abc"}
    for fresh in (True, True, False, False, True, False, True):
        feeds = {"x": rng.standard_normal(4, "f4"), "fresh": np.array(fresh)}
        expected = onnx_runtime(model, feeds | pasts)
        pasts = {name: expected[name.replace("past", "present")].copy() for name in pasts}
        twin = state.copy()
        for each in (state, twin):
            y = engine.run(own := {**feeds, "x": feeds["x"].copy()}, state=each)["y"]
            np.testing.assert_array_equal(y, expected["y"])
            y[...] = own["x"][...] = np.nan
            assert_close({name: each[name] for name in pasts}, pasts)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: x.state(), "(?s)capacity must be.*past_key_values"),
        (lambda x: tempra.build(decoder_model(), state={"ids": "y"}), "cannot feed"),
        (lambda x: tempra.build(decoder_model(), state={"past": "y"}), "no input 'past'"),
        (lambda x: tempra.build(RECURRENT.model()).state(), "(?s)past_key_values.*state="),
        (lambda x: x.state(4, sizes={"batch": 1}), "no dimension 'batch'"),
        (lambda x: x.state(4)[PAST], "before its first run"),
        (lambda x: x.state(4).truncate(1), "length 0 to 1"),
        (lambda x: x.run(tokens(1), state={}), "engine.state"),
        (lambda x: x.run({}, state=x.state(4)), "input 'ids'"),
        (lambda x: x.run(tokens(1) | {PAST: empty()}, state=x.state(4)), "kept by the state"),
    ],
)
def test_mistakes_with_state_are_named(decoder, mistake, message):
    with pytest.raises(tempra.Error, match=message):
        mistake(decoder)
