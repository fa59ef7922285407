"""The inputs that decoders usually have, found by their names and filled in at each step."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tempra.api import Binding, Engine
from tempra.errors import InputError, choose_from, listed
from tempra.symbolic.dtypes import Array

LOGITS_TO_KEEP = ("num_logits_to_keep", "logits_to_keep")
_TOKEN_NAMES = ("decoder_input_ids", "input_ids", "tokens", "token_ids", "ids")


class Span:
    """The columns of the cache that one run fills, and where each row's real tokens lie.

    A row has `padding[row]` columns fewer than the cache. They are the first ones, or with
    `pads_right` the last ones.
    """

    def __init__(self, start: int, padding: Array, pads_right: bool = False) -> None:
        self.start, self.end, self.batch = start, start, len(padding)
        self._padding, self._pads_right = padding[:, None], pads_right

    @property
    def is_padded(self) -> bool:
        return bool(self._padding.any())

    def advance(self, count: int) -> None:
        self.start, self.end = self.end, self.end + count

    def counts(self) -> Array:
        """How many real tokens each row has after the run, as a column."""
        return np.maximum(self.end - self._padding, 1)

    def mask(self, width: int) -> Array:
        columns = np.arange(width)
        if self._pads_right:
            return columns < self.counts()
        is_real = columns >= self._padding
        is_real[:, self.end :] = False
        return is_real

    def positions(self) -> Array:
        columns = np.arange(self.start, self.end)
        if self._pads_right and self.start == 0:
            return np.tile(columns, (self.batch, 1))
        return np.maximum(columns - self._padding, 0)


def _mask(span: Span, port: Binding) -> Array:
    width = port.shape[-1]
    if isinstance(width, int) and span.end > width:
        raise InputError(f"input {port.name!r} has room for {width} tokens, and not for {span.end}")
    return span.mask(width if isinstance(width, int) else span.end)


def _positions(span: Span, port: Binding) -> Array:
    positions = span.positions()
    if len(port.shape) == 3 and isinstance(axes := port.shape[0], int):
        return np.tile(positions, (axes, 1, 1))  # Text has the same position on each image axis.
    return positions


def _last_positions(span: Span, port: Binding) -> Array:
    column = span.counts() - 1
    return column if len(port.shape) == 2 else column[:, 0]


def _number(value: int, port: Binding) -> Array:
    return np.array(value, ndmin=len(port.shape))


# What these inputs hold depends on how long the cache is.
_POSITIONAL: dict[str, Callable[[Span, Binding], Array]] = {
    "attention_mask": _mask,
    "position_ids": _positions,
    "cache_position": lambda span, _: np.arange(span.start, span.end),
    "use_cache_branch": lambda span, port: _number(span.start > 0, port),
    "past_sequence_length": lambda span, port: _number(span.start, port),
    "total_sequence_length": lambda span, port: _number(span.end, port),
    "seqlens_k": _last_positions,
    "nonpad_kv_seqlen": lambda span, _: np.full(span.batch, span.end),
    "write_indices": lambda span, _: np.full(span.batch, span.start),
}


class DecoderInputs:
    """An engine's inputs: the tokens, those that follow the cache's length, and constant ones."""

    def __init__(self, engine: Engine, feeds: Mapping[str, Any] | None) -> None:
        ports = {port.name: port for port in engine.inputs}
        self.tokens = _token_input(ports)
        # In a model that holds its encoder too, the plain names are the encoder's.
        prefix = "decoder_" if self.tokens.name.startswith("decoder_") else ""
        self.positional: dict[str, Binding] = {}  # by the usual name
        for role in _POSITIONAL:
            is_encoders = prefix and role in ("attention_mask", "position_ids")
            if port := ports.get(f"decoder_{role}") or (not is_encoders and ports.get(role)):
                self.positional[role] = port
        self.fillers: dict[str, Callable[[Span], Any]] = {  # by the input's name
            port.name: functools.partial(_filled, _POSITIONAL[role], port)
            for role, port in self.positional.items()
        }
        filled = {self.tokens.name, *(port.name for port in self.positional.values())}
        self.constants = _constants(ports, filled, {} if feeds is None else feeds)
        self.others = [x for name, x in ports.items() if name not in {*filled, *self.constants}]
        if not self.others:
            raise InputError(
                "the model has no inputs for a cache, so each token would repeat all the work",
                hint="export it with one, as optimum's task text-generation-with-past does",
            )

    def feeds(self, tokens: Any, span: Span) -> dict[str, Any]:
        """Every input but the state's, for a run that adds these tokens to the cache."""
        span.advance(tokens.shape[1])
        feeds = {self.tokens.name: tokens, **self.constants}
        for name, fill in self.fillers.items():
            feeds[name] = fill(span)
        return feeds


def _filled(fill: Callable[[Span, Binding], Array], port: Binding, span: Span) -> Array:
    return fill(span, port).astype(port.dtype, copy=False)


def _token_input(ports: Mapping[str, Binding]) -> Binding:
    for name in _TOKEN_NAMES:
        if (port := ports.get(name)) and port.dtype.kind == "i" and len(port.shape) == 2:
            return port
    raise InputError(
        f"the model takes no token ids; its inputs are {listed([*ports], 5)}",
        hint=f"it needs integers of shape [batch, sequence], named one of {listed(_TOKEN_NAMES)}",
    )


def _constants(
    ports: Mapping[str, Binding], filled: set[str], feeds: Mapping[str, Any]
) -> dict[str, Any]:
    if not isinstance(feeds, Mapping):
        raise InputError(f"feeds must map names to arrays, and not be a {type(feeds).__name__}")
    for name in feeds:
        if name not in ports:
            raise InputError(f"the model has no input {name!r}", hint=choose_from(name, ports))
        if name in filled:
            raise InputError(f"generate fills in {name!r} at each step, so leave it out of feeds")
    constants = {
        name: _number(1, port).astype(port.dtype)
        for name in LOGITS_TO_KEEP
        if (port := ports.get(name))
    }
    if "encoder_hidden_states" in ports and "encoder_hidden_states" not in feeds:
        raise InputError(
            "the model is the decoder of an encoder, and needs that one's output",
            hint='give it as feeds={"encoder_hidden_states": ...}',
        )
    if (port := ports.get("encoder_attention_mask")) and "encoder_hidden_states" in feeds:
        constants[port.name] = np.ones(np.shape(feeds["encoder_hidden_states"])[:2], port.dtype)
    return constants | dict(feeds)
