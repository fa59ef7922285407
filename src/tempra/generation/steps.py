"""Running the decoder and the sampler: at once on the CPU, and queued on a GPU."""

from __future__ import annotations

import functools
import weakref
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Self

import numpy as np

from tempra.api import Context, Engine, State, Tensor, copy
from tempra.errors import Error, InputError, ModelError, listed
from tempra.generation.inputs import DecoderInputs, Span
from tempra.generation.sampling import Sampling
from tempra.symbolic.dtypes import Array

# A new context must make its CUDA graphs again, so each engine keeps those that calls have used.
_idle_contexts = weakref.WeakKeyDictionary[Engine, defaultdict[int, list[Context]]]()


class Steps(ABC):
    """`prefill` and `decode` leave logits, `sample` makes tokens of them, and `read` gives them."""

    is_queued: bool  # whether `decode` and `sample` return before their work is done
    long_prompt: int  # From this length on, the logits of a prompt cost more than one more run.
    vocabulary: int  # known after `prefill`

    def __init__(
        self, engine: Engine, inputs: DecoderInputs, span: Span, state: State, sampling: Sampling
    ) -> None:
        self._engine, self._inputs, self._span = engine, inputs, span
        self._state, self._sampling = state, sampling

    def remember(self, tokens: Array) -> None:
        """Only add tokens to the cache, which spares the work and the memory of their logits."""
        feeds = self._inputs.feeds(tokens, self._span)
        self._engine.run(feeds, state=self._state, output_names=[])

    @abstractmethod
    def prefill(self, tokens: Array) -> None:
        """Run the decoder on the end of the prompt, and wait."""

    @abstractmethod
    def decode(self) -> None:
        """Run the decoder on the tokens that were sampled last."""

    @abstractmethod
    def sample(self) -> None: ...

    @abstractmethod
    def read(self) -> list[int]:
        """The tokens that were sampled last, one for each row."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:  # noqa: B027
        """Wait for any work that is still queued."""

    def _run(self, tokens: Any) -> dict[str, Any]:
        """Run and wait. It gives the outputs, with the logits first."""
        outputs = self._engine.run(self._inputs.feeds(tokens, self._span), state=self._state)
        name = "logits" if "logits" in outputs else next(iter(outputs), "")
        shape: Sequence[int] = outputs[name].shape if outputs else []
        if len(shape) not in (2, 3) or shape[0] != tokens.shape[0]:
            raise InputError(
                f"the model gives no logits; besides its state it gives {listed([*outputs])}",
                hint="their shape must be [batch, sequence, vocabulary] or [batch, vocabulary]",
            )
        self.vocabulary = shape[-1]
        return {name: outputs[name]} | outputs

    def _checked(self, column: Array) -> list[int]:
        if self.vocabulary in (tokens := column[:, 0].tolist()):
            raise ModelError(
                "the model's logits hold NaN, so no token can be chosen",
                hint="`tempra debug` finds the first tensor that does",
            )
        return tokens

    def _sampler(self, logits: Any) -> Engine:
        types = logits.dtype, self.vocabulary, self._inputs.tokens.dtype
        return self._sampling.engine(self._engine.device, *types)


class HostSteps(Steps):
    is_queued, long_prompt = False, 24

    def prefill(self, tokens: Array) -> None:
        logits, *_ = self._run(tokens).values()
        self._logits = logits.reshape(len(tokens), -1, self.vocabulary)

    def decode(self) -> None:
        self.prefill(self._tokens)

    def sample(self) -> None:
        logits = self._logits
        if self._sampling.is_greedy:  # This spares most programs the sampler's build.
            best = logits[:, -1].argmax(1)
            best[np.isnan(logits[np.arange(len(best)), -1, best])] = self.vocabulary
            self._tokens = best.astype(self._inputs.tokens.dtype, copy=False)[:, None]
        else:
            feeds = {"logits": logits, **self._sampling.feeds(len(logits))}
            self._tokens = self._sampler(logits).run(feeds)["tokens"]

    def read(self) -> list[int]:
        return self._checked(self._tokens)


class QueuedSteps(Steps):
    """Tokens and logits keep their places on the device, so that CUDA graphs need no new addresses.

    Both engines queue on the sampler's stream, which a refit of the decoder does not replace.
    """

    is_queued, long_prompt = True, 1024

    def __init__(
        self, engine: Engine, inputs: DecoderInputs, span: Span, state: State, sampling: Sampling
    ) -> None:
        super().__init__(engine, inputs, span, state, sampling)
        self._borrowed: list[tuple[list[Context], Context]] = []
        for name, feed in inputs.constants.items():
            if isinstance(feed, np.ndarray) and feed.dtype == engine.inputs[name].dtype:
                inputs.constants[name] = self._uploaded(feed)
        mask = inputs.positional.get("attention_mask")
        if mask and isinstance(mask.shape[-1], str) and state.capacity and not span.is_padded:
            # Such a mask is all ones, so no step needs to upload it. One that would pass the
            # capacity is made as usual, and the state then gives the error.
            ones = self._uploaded(np.ones((span.batch, capacity := state.capacity), mask.dtype))
            usual = inputs.fillers[mask.name]
            inputs.fillers[mask.name] = lambda span: (
                ones.view((span.batch, span.end)) if span.end <= capacity else usual(span)
            )

    def prefill(self, tokens: Array) -> None:
        outputs = self._run(self._uploaded(tokens))
        (name, logits), batch = next(iter(outputs.items())), len(tokens)
        length = logits.shape[1] if len(logits.shape) == 3 else 1
        self._logits = logits.view((batch, length, self.vocabulary))
        allocate = functools.partial(Tensor, device=self._engine.device)
        self._tokens = allocate((batch, 1), tokens.dtype)
        self._step_logits = allocate((batch, 1, self.vocabulary), logits.dtype)
        own_shape = (batch, 1, self.vocabulary) if len(logits.shape) == 3 else logits.shape
        self._outputs: Mapping[str, Any] = {
            **dict.fromkeys(outputs, allocate),
            name: self._step_logits.view(own_shape),
        }
        self._decoder = self._borrow(self._engine, self._profile_for(batch))
        self._chooser = self._borrow(self._sampler(logits), 0)

    def decode(self) -> None:
        feeds = self._inputs.feeds(self._tokens, self._span)
        self._decoder.enqueue(feeds, self._outputs, stream=self._chooser.stream, state=self._state)
        self._logits = self._step_logits

    def sample(self) -> None:
        feeds = {"logits": self._logits, **self._sampling.feeds(self._tokens.shape[0])}
        self._chooser.enqueue(feeds, {"tokens": self._tokens}, stream=self._chooser.stream)

    def read(self) -> list[int]:
        """The copy waits for the sampler alone, while the next step runs."""
        tokens = self._checked(self._tokens.numpy())
        self._decoder.check()
        return tokens

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """After an error, the step that was queued ahead may fail too, and must not hide it."""
        has_failed = kind not in (None, GeneratorExit)
        for idle, context in self._borrowed:
            with suppress(*[Error] * has_failed):
                context.synchronize()
            idle.append(context)

    def _uploaded(self, array: Array) -> Tensor:
        copy(tensor := Tensor(array.shape, array.dtype, self._engine.device), array)
        return tensor

    def _borrow(self, engine: Engine, profile: int) -> Context:
        idle = _idle_contexts.setdefault(engine, defaultdict(list))[profile]
        try:
            context = idle.pop()
        except IndexError:  # A context that held the engine itself would keep it alive for ever.
            context = Engine.context(weakref.proxy(engine), profile)
        self._borrowed.append((idle, context))
        return context

    def _profile_for(self, batch: int) -> int:
        """The profile that takes one token for each row, and is tuned for the fewest."""

        def misfit(profile: Mapping[str, Any]) -> tuple[bool, int]:
            rows, columns = (profile.get(str(x), (0, 1, None)) for x in self._inputs.tokens.shape)
            fits = rows[0] <= batch <= (rows[2] or batch) and columns[0] <= 1
            return not fits, columns[1]

        misfits = [*map(misfit, self._engine.profiles)]
        return misfits.index(min(misfits))


def steps_for(device: str) -> type[Steps]:
    return HostSteps if device == "cpu" else QueuedSteps
