"""Prompts: checking them, padding them, and cutting them into the runs that feed them."""

from __future__ import annotations

from typing import Any

import numpy as np

from tempra.api import Engine
from tempra.errors import InputError
from tempra.generation.inputs import LOGITS_TO_KEEP, DecoderInputs
from tempra.generation.padding import pads_right
from tempra.symbolic.dtypes import Array, DType


class Prompts:
    """One prompt or a batch of them, for one engine."""

    def __init__(self, tokens: Any, engine: Engine, inputs: DecoderInputs) -> None:
        self._engine, self._inputs = engine, inputs
        self._rows, self.is_batch = _checked_rows(tokens, inputs.tokens.dtype)
        self.longest = max(map(len, self._rows))
        self.padding = np.array([self.longest - len(row) for row in self._rows])
        self.pads_right = bool(self.padding.any()) and pads_right(engine, inputs)

    def pieces(self, cached: int, long_prompt: int) -> list[Array]:
        """The tokens of each run, after `cached` others. In the last run, every row ends.

        From a length of `long_prompt` on, that run has only the tokens whose logits are needed.
        """
        padded = np.zeros((len(self._rows), self.longest), self._inputs.tokens.dtype)
        for line, row, padding in zip(padded, self._rows, self.padding, strict=True):
            line[0 if self.pads_right else padding :][: len(row)] = row
        if self.pads_right:
            return [padded[:, :-1].copy(), np.stack([row[-1:] for row in self._rows])]
        most = self._longest_piece() or self.longest
        if "use_cache_branch" in self._inputs.positional:
            # The branch that has a cache may have been exported for one token, with no causal mask.
            cuts = {*range(1 if cached else most, self.longest)}
        else:
            cuts = {*range(most, self.longest, most)}
        if self.longest >= long_prompt and self._has_all_logits():
            cuts.add(self.longest - 1)
        return [piece.copy() for piece in np.split(padded, sorted(cuts), axis=1)]

    def _has_all_logits(self) -> bool:
        """Whether the model works out logits for every position."""
        shape = next((x.shape for x in self._engine.outputs if x.name == "logits"), ())
        keeps_few = not self._inputs.constants.keys().isdisjoint(LOGITS_TO_KEEP)
        return len(shape) == 3 and shape[1] != 1 and not keeps_few

    def _longest_piece(self) -> int | None:
        """How many tokens one run can take, if there is a limit."""
        if isinstance(size := self._inputs.tokens.shape[1], int):
            return size
        limits = [x[size][2] if size in x else None for x in self._engine.profiles]
        return None if None in limits else max(filter(None, limits), default=None)


def _checked_rows(tokens: Any, dtype: DType) -> tuple[list[Array], bool]:
    """The prompts, and whether they were given as a batch."""
    try:
        is_batch = len(tokens) > 0 and np.ndim(tokens[0]) > 0
        prompts = [np.asarray(prompt) for prompt in (tokens if is_batch else [tokens])]
    except (KeyError, TypeError, ValueError):
        is_batch, prompts = False, [np.asarray(None)]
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
