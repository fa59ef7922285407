"""`tempra.generate`."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Mapping
from numbers import Integral
from typing import Any

import numpy as np

from tempra.api import Engine, State
from tempra.api.context import checked_state
from tempra.errors import InputError
from tempra.generation.inputs import DecoderInputs, Span
from tempra.generation.prompts import Prompts
from tempra.generation.sampling import Sampling
from tempra.generation.steps import Steps, steps_for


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
    inputs, count, stops = DecoderInputs(engine, feeds), int(max_new_tokens), _stops(stop)
    sampling = Sampling.checked(temperature, top_k, top_p, seed)
    prompts, keeps_state = Prompts(tokens, engine, inputs), state is not None
    if state is None:
        state = engine.state(prompts.longest + count)
    elif len(prompts.padding) > 1:
        raise InputError(
            "a state continues one prompt, since the rows of a batch end at different places",
            hint="leave out the state, or give each prompt a state and a call of its own",
        )
    checked_state(state)

    def run() -> Generator[Any, None, None]:
        span = Span(state.length, prompts.padding, prompts.pads_right)
        with steps_for(engine.device)(engine, inputs, span, state, sampling) as steps:
            *pieces, last = prompts.pieces(state.length, steps.long_prompt)
            for piece in pieces:
                steps.remember(piece)
            steps.prefill(last)
            if keeps_state and inputs.positional and state.length != span.end:
                raise InputError(
                    "this model's state does not count its tokens, so it cannot be continued",
                    hint="leave out the state, and give the whole text as the prompt",
                )
            rows = _decoded(steps, count, keeps_state)
            yield from _until_stops(rows, stops) if prompts.is_batch else _until_stop(rows, stops)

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


def _stops(stop: Any) -> set[int]:
    stops = [] if stop is None else [*stop] if np.iterable(stop) else [stop]
    if not all(isinstance(token, Integral) for token in stops):
        raise InputError(f"stop must be a token id or a list of them, not {stop!r}")
    return {*map(int, stops)}
