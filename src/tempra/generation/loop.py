"""`tempra.generate`."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Mapping
from numbers import Integral
from typing import Any

import numpy as np

from tempra.api import Engine, State
from tempra.api.context import checked_state
from tempra.errors import InputError
from tempra.generation.inputs import LOGITS_TO_KEEP, DecoderInputs, Span
from tempra.generation.padding import pads_right
from tempra.generation.sampling import Sampling
from tempra.generation.steps import Steps, steps_for
from tempra.symbolic.dtypes import Array


def generate(
    engine: Engine,
    tokens: Any,
    *,
    max_new_tokens: int = 256,
    stop: int | Iterable[int] | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | np.random.Generator | None = None,
    feeds: Mapping[str, Any] | None = None,
    state: State | None = None,
) -> Generator[Any, None, None]:
    """Continue a prompt with a decoder that has a cache, and yield each new token's id.

    For a batch of prompts, each item is a list with one id for each prompt, or None for a prompt
    that has stopped.

    Args:
        engine: The decoder. Its mask, positions and the like are filled in by their usual names.
        tokens: The ids of one prompt, or a list of prompts, which may differ in length.
        max_new_tokens: The most tokens that a prompt gets.
        stop: The ids that end a text. The one that does is yielded too.
        temperature: Divides the logits. At 0 the likeliest token is taken. That is the default,
            unless `top_k` or `top_p` is given, and then it is 1.
        top_k: Draw only from this many of the likeliest tokens.
        top_p: Of those, draw only from the fewest whose probabilities add up to this.
        seed: Makes the draws repeat.
        feeds: Further inputs that are the same at each step, such as an encoder's output.
        state: One from `engine.state`, whose contents come before the prompt. At each yield it
            holds every token so far, so a later call needs only the tokens that follow.
    """
    if not isinstance(engine, Engine):
        raise InputError(
            f"generate takes an engine, and not a {type(engine).__name__}",
            hint="get one from tempra.build or tempra.load",
        )
    if not isinstance(max_new_tokens, Integral) or max_new_tokens < 0:
        raise InputError(f"max_new_tokens must be a whole number, not {max_new_tokens!r}")
    inputs, sampling = (
        DecoderInputs(engine, feeds),
        Sampling.checked(temperature, top_k, top_p, seed),
    )
    prompts, is_batch = _prompts(tokens, inputs)
    stops, lengths = _stops(stop), np.array([*map(len, prompts)])
    padding = lengths.max() - lengths
    is_right = bool(padding.any()) and pads_right(engine, inputs)
    keeps_state = state is not None
    if state is None:
        state = engine.state(int(lengths.max() + max_new_tokens))
    elif len(prompts) > 1:
        raise InputError(
            "a state continues one prompt, since the rows of a batch end at different places",
            hint="leave out the state, or give each prompt a state and a call of its own",
        )
    checked_state(state)

    def run() -> Generator[Any, None, None]:
        span = Span(state.length, padding, is_right)
        with steps_for(engine.device)(engine, inputs, span, state, sampling) as steps:
            ends_apart = int(lengths.max()) >= steps.long_prompt and _has_all_logits(engine, inputs)
            *pieces, last = _pieces(prompts, is_right, ends_apart, _longest_piece(engine, inputs))
            for piece in pieces:
                steps.remember(piece)
            steps.prefill(last)
            if keeps_state and inputs.positional and state.length != span.end:
                raise InputError(
                    "this model's state does not count its tokens, so it cannot be continued",
                    hint="leave out the state, and give the whole text as the prompt",
                )
            rows = _decoded(steps, int(max_new_tokens), keeps_state)
            yield from _until_stops(rows, stops) if is_batch else _until_stop(rows, stops)

    return run()


def _decoded(steps: Steps, count: int, keeps_state: bool) -> Generator[list[int], None, None]:
    """A GPU starts the next step before the host has the token, and so is never idle.

    A state that the caller keeps gets each token before the caller does.
    """
    if count:
        steps.sample()
    for left in reversed(range(count)):
        is_ahead = keeps_state or (steps.is_queued and left > 0)
        if is_ahead and steps.is_queued:
            steps.decode()
        tokens = steps.read()
        if is_ahead and not steps.is_queued:
            steps.decode()
        if is_ahead and left:
            steps.sample()
        yield tokens
        if left and not is_ahead:
            steps.decode()
            steps.sample()


def _until_stop(rows: Iterable[list[int]], stops: set[int]) -> Generator[int, None, None]:
    for (token,) in rows:
        yield token
        if token in stops:
            return


def _until_stops(rows: Iterable[list[int]], stops: set[int]) -> Generator[list[Any], None, None]:
    """A row that has stopped stays in the batch, and its tokens are dropped."""
    stopped = set[int]()
    for tokens in rows:
        yield [None if row in stopped else token for row, token in enumerate(tokens)]
        stopped.update(row for row, token in enumerate(tokens) if token in stops)
        if len(stopped) == len(tokens):
            return


def _pieces(
    prompts: list[Array], is_right: bool, ends_apart: bool, most: int | None
) -> list[Array]:
    """The prompts as the runs that feed them. In the last run, each row ends at its last token."""
    longest = max(map(len, prompts))
    padded = np.zeros((len(prompts), longest), prompts[0].dtype)
    for row, prompt in zip(padded, prompts, strict=True):
        start = 0 if is_right else longest - len(prompt)
        row[start : start + len(prompt)] = prompt
    if is_right:
        return [padded[:, :-1].copy(), np.stack([prompt[-1:] for prompt in prompts])]
    cuts = {*range(most or longest, longest, most or longest), *[longest - 1] * ends_apart}
    return [piece.copy() for piece in np.split(padded, sorted(cuts), axis=1)]


def _has_all_logits(engine: Engine, inputs: DecoderInputs) -> bool:
    """Whether the model works out logits for every position of a prompt."""
    shape = next((x.shape for x in engine.outputs if x.name == "logits"), ())
    return len(shape) == 3 and shape[1] != 1 and inputs.constants.keys().isdisjoint(LOGITS_TO_KEEP)


def _longest_piece(engine: Engine, inputs: DecoderInputs) -> int | None:
    """How many tokens one run can take, if there is a limit."""
    if isinstance(size := inputs.tokens.shape[1], int):
        return size
    limits = [profile[size][2] if size in profile else None for profile in engine.profiles]
    return None if None in limits else max(filter(None, limits), default=None)


def _prompts(tokens: Any, inputs: DecoderInputs) -> tuple[list[Array], bool]:
    """The prompts, and whether they were given as a batch."""
    try:
        is_batch = len(tokens) > 0 and np.ndim(tokens[0]) > 0
        prompts = [np.asarray(prompt) for prompt in (tokens if is_batch else [tokens])]
    except (KeyError, TypeError, ValueError):
        is_batch, prompts = False, [np.asarray(None)]
    dtype = inputs.tokens.dtype
    for prompt in prompts:
        if prompt.size == 0:
            raise InputError("a prompt is empty", hint="give at least the token that starts a text")
        if prompt.ndim != 1 or prompt.dtype.kind not in "iu":
            raise InputError(
                f"tokens must be a list of token ids, or a list of such lists, not {tokens!r:.60}",
                hint="a tokenizer's encode gives them",
            )
        if prompt.min() < 0 or prompt.max() > np.iinfo(dtype).max:
            wrong = prompt.min() if prompt.min() < 0 else prompt.max()
            raise InputError(f"{wrong} is not a token id")
    return [prompt.astype(dtype) for prompt in prompts], is_batch


def _stops(stop: Any) -> set[int]:
    stops = [] if stop is None else [*stop] if np.iterable(stop) else [stop]
    if not all(isinstance(token, Integral) for token in stops):
        raise InputError(f"stop must be a token id or a list of them, not {stop!r}")
    return {*map(int, stops)}
