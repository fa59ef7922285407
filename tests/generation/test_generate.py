"""`tempra.generate`, against ONNX Runtime running the whole text with no cache at each step."""

import functools
import gc
import itertools
import weakref

import numpy as np
import pytest

import tempra
from support.exported_decoders import (
    FORMS,
    OPTIMUM,
    SLIDING,
    STATIC,
    WIDTH,
    WINDOWED,
    WITH_LENGTHS,
    WORDS,
    encoded,
    model_of,
    uncached_greedy,
    uncached_logits,
)
from tempra.generation import loop, steps

PROMPT = [3, 14, 15, 9, 2]


@pytest.fixture(params=["cpu", "queued", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """With "queued", the GPU's loop runs on the CPU, where each `enqueue` is done at once."""
    if request.param != "queued":
        return request.param

    def enqueue(self, feeds, outputs, stream, state=None):
        self.run(feeds, outputs, state=state)

    def run(self, feeds, run=tempra.Engine.run, **options):
        return {
            name: tempra.Tensor.from_dlpack(x) for name, x in run(self, feeds, **options).items()
        }

    monkeypatch.setattr(tempra.Context, "enqueue", enqueue)
    monkeypatch.setattr(tempra.Engine, "run", run)
    monkeypatch.setattr(loop, "steps_for", lambda device: steps.QueuedSteps)
    return "cpu"


@functools.cache
def built(text, device):
    return tempra.build(model_of(text), device=device, optimization_level=0)


def engine_of(form, device="cpu"):
    return built(FORMS.get(form, form), device)


def generated(form, device, tokens, count, batch=1, **options):
    options |= {"max_new_tokens": count, "feeds": encoded(form, batch)}
    return [*tempra.generate(engine_of(form, device), tokens, **options)]


@pytest.mark.parametrize("form", FORMS)
def test_each_step_has_the_logits_of_a_run_with_no_cache(form, device, monkeypatch):
    kind, seen = loop.steps_for(device), []
    sample = kind.sample

    def spy(self):
        logits = tempra.Tensor.from_dlpack(self._logits).numpy()
        seen.append(logits[0, -1].copy())
        sample(self)

    monkeypatch.setattr(kind, "sample", spy)
    tokens = generated(form, device, PROMPT, 12)
    assert len({*tokens}) > 3
    assert tokens == [logits.argmax() for logits in seen]
    for count, logits in enumerate(seen):
        np.testing.assert_allclose(
            logits, uncached_logits(form, PROMPT + tokens[:count]), atol=1e-4
        )


@pytest.mark.parametrize("form", FORMS)
def test_it_ends_with_the_first_stop_or_at_the_limit(form, device):
    expected = uncached_greedy(form, PROMPT, 30)
    assert generated(form, device, np.int32(PROMPT), 30, stop=[WORDS + 1]) == expected
    for stop in expected[0], expected[6]:
        assert (
            generated(form, device, PROMPT, 30, stop=stop) == expected[: expected.index(stop) + 1]
        )
    assert generated(form, device, PROMPT, 1) == expected[:1]
    assert generated(form, device, PROMPT, 0) == []


@pytest.mark.parametrize("form", ["optimum", "genai"])
@pytest.mark.parametrize("prompts", [[PROMPT, [7], [1, 2, 3]], [[4], [5, 6]]])
def test_prompts_of_any_lengths_give_in_a_batch_what_they_give_alone(form, prompts, device):
    rows = [uncached_greedy(form, prompt, 8) for prompt in prompts]
    assert generated(form, device, prompts, 8) == np.transpose(rows).tolist()
    stop = {row[2 * n] for n, row in enumerate(rows)}
    rows = [row[: min(row.index(x) for x in stop if x in row) + 1] for row in rows]
    assert generated(form, device, prompts, 8, stop=stop) == [
        *map(list, itertools.zip_longest(*rows))
    ]


@pytest.mark.parametrize(("form", "cause"), [("merged", "attention_mask"), ("recurrent", "conv")])
def test_a_model_that_cannot_skip_padding_takes_only_prompts_of_one_length(form, cause):
    prompts = np.array([[1, 2], [3, 4]])
    rows = [uncached_greedy(form, prompt, 4) for prompt in prompts.tolist()]
    assert generated(form, "cpu", prompts, 4, batch=2) == np.transpose(rows).tolist()
    with pytest.raises(tempra.Error, match=f"different lengths.*{cause}"):
        generated(form, "cpu", [[1, 2], [3]], 4, batch=2)


@pytest.mark.parametrize("form", FORMS)
def test_a_state_holds_every_token_that_was_yielded_however_the_call_ends(form, device):
    engine, text = engine_of(form, device), []
    state = engine.state(32)

    def turn(prompt, taken, **options):
        tokens = tempra.generate(engine, prompt, feeds=encoded(form), state=state, **options)
        reply = [*itertools.islice(tokens, taken)]
        tokens.close()
        assert reply == uncached_greedy(form, text + prompt, len(reply))
        text.extend(prompt + reply)
        assert state.length == (0 if form == "recurrent" else len(text))
        return reply

    assert len(turn(PROMPT, 9, max_new_tokens=3)) == 3
    assert len(turn([4, 5], 2)) == 2
    assert len(turn([6], 9, stop=range(WORDS))) == 1
    assert turn([7, 8], 9, max_new_tokens=0) == []
    assert len(turn([9], 4)) == 4


def test_a_full_state_ends_the_call_with_an_error_and_stays_whole(device):
    engine, tokens = engine_of("optimum", device), []
    state = engine.state(8)
    with pytest.raises(tempra.Error, match="capacity is 8"):
        tokens.extend(tempra.generate(engine, PROMPT, state=state))
    assert (tokens, state.length) == (uncached_greedy("optimum", PROMPT, 3), 8)


def test_lengths_that_are_inputs_are_filled_in(device):
    rows = [uncached_greedy("genai", prompt, 5) for prompt in (PROMPT, [7, 8])]
    assert generated(WITH_LENGTHS, device, [PROMPT, [7, 8]], 5) == np.transpose(rows).tolist()


def test_a_cache_of_a_fixed_size_is_filled_to_its_end(device):
    assert generated(STATIC, device, PROMPT, 8) == uncached_greedy("optimum", PROMPT, 8)
    with pytest.raises(tempra.Error, match="room for 12 tokens"):
        generated(STATIC, device, PROMPT, 9)


def test_a_sliding_cache_grows_to_its_window_and_then_slides(device):
    engine = engine_of(SLIDING, device)
    for prompts in [[7]], [PROMPT * 2, [7], [1, 2, 3]]:
        rows = [uncached_greedy(WINDOWED, prompt, 9) for prompt in prompts]
        assert [*tempra.generate(engine, prompts, max_new_tokens=9)] == np.transpose(rows).tolist()
    with pytest.raises(tempra.Error, match="does not count its tokens"):
        next(tempra.generate(engine, PROMPT, state=engine.state(20)))


@pytest.mark.parametrize("form", FORMS)
def test_a_long_prompt_leaves_its_last_token_to_a_run_of_its_own(form, device, monkeypatch):
    monkeypatch.setattr(steps.QueuedSteps, "long_prompt", steps.HostSteps.long_prompt)
    assert generated(form, device, PROMPT * 6, 4) == uncached_greedy(form, PROMPT * 6, 4)


def test_two_calls_take_turns_on_one_engine(device):
    engine, prompts = engine_of("genai", device), (PROMPT, [8, 1])
    pairs = zip(*(tempra.generate(engine, x, max_new_tokens=6) for x in prompts), strict=True)
    assert np.transpose([*pairs]).tolist() == [uncached_greedy("genai", x, 6) for x in prompts]


def test_a_prompt_is_fed_in_pieces_that_fit_the_profile_and_the_engine_can_go(device):
    options = {"profiles": [{"new": (1, 1, 2)}], "optimization_level": 0}
    engine = tempra.build(model_of(OPTIMUM), device=device, **options)
    assert [*tempra.generate(engine, PROMPT, max_new_tokens=4)] == uncached_greedy(
        "optimum", PROMPT, 4
    )
    reference = weakref.ref(engine)
    del engine
    gc.collect()
    assert reference() is None


def test_a_step_that_fails_yields_no_token(device):
    """The table of positions ends at 40."""
    tokens = []
    with pytest.raises(tempra.Error, match="index 40"):
        tokens.extend(tempra.generate(engine_of("optimum", device), [1] * 37))
    assert tokens == uncached_greedy("optimum", [1] * 37, 4)[: max(len(tokens), 3)]


@pytest.mark.parametrize("options", [{}, {"temperature": 1}, {"top_k": 5, "top_p": 0.5}])
def test_logits_with_a_nan_are_an_error(device, options):
    engine, head = tempra.load(engine_of("recurrent", device).to_bytes()), np.ones((WIDTH, WORDS))
    head[0, 7] = np.nan
    engine.refit({"head": head.astype("f4")})
    with pytest.raises(tempra.Error, match="NaN"):
        next(tempra.generate(engine, PROMPT, max_new_tokens=1, **options))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"tokens": "Hello"}, "list of token ids"),
        ({"tokens": 5}, "list of token ids"),
        ({"tokens": [1.5]}, "list of token ids"),
        ({"tokens": [[1], 2]}, "list of token ids"),
        ({"tokens": []}, "empty"),
        ({"tokens": [[1], []]}, "empty"),
        ({"tokens": [-1]}, "-1 is not a token id"),
        ({"max_new_tokens": -1}, "max_new_tokens"),
        ({"stop": "."}, "stop must be"),
        ({"temperature": float("nan")}, "temperature"),
        ({"top_k": 0}, "top_k"),
        ({"top_p": 1.5}, "top_p"),
        ({"seed": "a"}, "seed"),
        ({"feeds": {"attention_mask": [[1]]}}, "fills in"),
        ({"feeds": {"image": 1}}, "no input 'image'"),
        ({"state": {}}, "engine.state"),
        ({"engine": "model.onnx"}, "takes an engine"),
    ],
)
def test_a_bad_argument_is_refused_at_the_call(arguments, message):
    with pytest.raises(tempra.Error, match=message):
        tempra.generate(**{"engine": engine_of("optimum"), "tokens": PROMPT} | arguments)


def test_what_a_model_or_a_batch_lacks_is_named():
    with pytest.raises(tempra.Error, match="encoder_hidden_states"):
        tempra.generate(engine_of("merged"), PROMPT)
    with pytest.raises(tempra.Error, match="one prompt"):
        tempra.generate(engine_of("optimum"), [[1], [2]], state=engine_of("optimum").state(8))
    model = model_of("g (int64[b, n] input_ids) => (logits) { logits = Gather(table, input_ids) }")
    with pytest.raises(tempra.Error, match="no inputs for a cache"):
        tempra.generate(tempra.build(model, device="cpu"), PROMPT)
