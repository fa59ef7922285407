"""Tempra and its peers on the CPU, as sources of tokens. Each lives in a process of its own."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import tempra
from benchmarks.generation.tokens import Timed, kernel_table, shortfalls, timed
from benchmarks.models.model import Tensors

ENCODER, MERGED = "encoder_model.onnx", "decoder_model_merged.onnx"
Tokens = Iterator[int]


class TokenSource:
    def tokens(self, prompt: list[int], count: int, source: Tensors) -> Tokens:
        """Greedy decoding. `source` is what the encoder takes, if there is one."""
        raise NotImplementedError

    def generate(self, prompt: list[int], count: int, source: Tensors) -> Timed:
        return timed(self.tokens, prompt, count, source)


class TempraSource(TokenSource):
    """Engines of the files as they are, so they compute what the peers do."""

    def __init__(self, folder: Path, threads: int, options: dict[str, Any]) -> None:
        options = options | {"device": "cpu", "threads": threads}
        self._encoder = None
        if (folder / ENCODER).exists():
            self._encoder = tempra.build(folder / ENCODER, **options | {"profiles": None})
        self._decoder = tempra.build(
            folder / (MERGED if self._encoder else "model.onnx"), **options
        )

    def tokens(self, prompt: list[int], count: int, source: Tensors) -> Tokens:
        feeds = self._encoded(source)
        return tempra.generate(self._decoder, prompt, max_new_tokens=count, feeds=feeds)

    def save(self, path: Path) -> int:
        """It gives the bytes of the weights, as kernels read them."""
        self._decoder.save(path)
        return self._decoder.summary().streamable_weights_size_in_bytes

    def kernels(self, prompt: list[int], source: Tensors) -> str:
        """Those of the step after the prompt."""
        from tempra.generation.inputs import DecoderInputs, Span

        feeds, state = self._encoded(source), self._decoder.state(len(prompt) + 1)
        list(tempra.generate(self._decoder, prompt, max_new_tokens=0, feeds=feeds, state=state))
        inputs = DecoderInputs(self._decoder, feeds)
        step = inputs.feeds(np.array([prompt[-1:]]), Span(len(prompt), np.zeros(1, int)))
        return kernel_table(self._decoder, step | {x.name: state[x.name] for x in inputs.others})

    def _encoded(self, source: Tensors) -> Tensors:
        if not self._encoder:
            return {}
        return {"encoder_hidden_states": self._encoder.run(source)["last_hidden_state"]}


def resident_growth(path: Path, threads: int) -> int:
    """The bytes of memory that loading an engine and generating with it add to a new process."""
    load, generate, process = tempra.load, tempra.generate, psutil.Process()
    import llvmlite.binding  # noqa: F401 - The libraries' own code is not the weights.

    before = process.memory_info().rss
    engine = load(path, threads=threads)
    list(generate(engine, [1], max_new_tokens=4))
    return process.memory_info().rss - before


def _session(path: Path, threads: int, runs_once: bool = False) -> Any:
    """The threads of one that `runs_once` must not spin on, in the way of the next session's."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    options.add_session_config_entry("session.force_spinning_stop", str(int(runs_once)))
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


class OrtDecoder(TokenSource):
    """A model of GroupQueryAttention, with one buffer bound as both past and present."""

    def __init__(self, folder: Path, threads: int) -> None:
        self._session = _session(folder / "model.onnx", threads)
        sizes = json.loads((folder / "genai_config.json").read_text())["model"]["decoder"]
        self._heads, self._width = sizes["num_key_value_heads"], sizes["head_size"]
        self._pasts = [x.name for x in self._session.get_inputs() if x.name.startswith("past")]

    def tokens(self, prompt: list[int], count: int, source: Tensors) -> Tokens:
        from onnxruntime import OrtValue

        binding, shape = (
            self._session.io_binding(),
            (1, self._heads, len(prompt) + count, self._width),
        )
        binding.bind_output("logits")
        caches = [OrtValue.ortvalue_from_numpy(np.zeros(shape, "f4")) for _ in self._pasts]
        for name, cache in zip(self._pasts, caches, strict=True):
            binding.bind_ortvalue_input(name, cache)
            binding.bind_ortvalue_output(name.replace("past_key_values", "present"), cache)
        ids = np.array([prompt])
        for total in range(len(prompt), len(prompt) + count):
            binding.bind_cpu_input("input_ids", ids)
            binding.bind_cpu_input("attention_mask", np.ones((1, total), np.int64))
            if total <= len(prompt) + 1:  # From then on, the logits keep their shape.
                binding.bind_output("logits")
            self._session.run_with_iobinding(binding)
            ids = binding.get_outputs_as_ortvaluevector()[0].numpy()[:, -1:].argmax(-1)
            yield ids.item()

    def shortfalls(self, prompt: list[int], tokens: list[int], source: Tensors) -> np.ndarray:
        ids = np.array([prompt + tokens[:-1]])
        feeds = dict.fromkeys(self._pasts, np.zeros((1, self._heads, 0, self._width), "f4"))
        feeds |= {"input_ids": ids, "attention_mask": np.ones_like(ids)}
        return shortfalls(self._session.run(["logits"], feeds)[0][0], tokens)


class GenAiDecoder(TokenSource):
    def __init__(self, folder: Path, threads: int) -> None:
        import onnxruntime_genai

        config = onnxruntime_genai.Config(str(folder))
        decoder = {"session_options": {"intra_op_num_threads": threads}}
        config.overlay(json.dumps({"model": {"decoder": decoder}}))
        self._model = onnxruntime_genai.Model(config)

    def tokens(self, prompt: list[int], count: int, source: Tensors) -> Tokens:
        from onnxruntime_genai import Generator, GeneratorParams

        parameters, length = GeneratorParams(self._model), len(prompt) + count
        parameters.set_search_options(do_sample=False, min_length=length, max_length=length)
        generator = Generator(self._model, parameters)
        generator.append_tokens(np.array(prompt, np.int32))
        for _ in range(count):
            generator.generate_next_token()
            yield generator.get_next_tokens()[0]


class OrtEncoderDecoder(TokenSource):
    """optimum's two unmerged decoders, which spare ONNX Runtime the merged one's branch."""

    def __init__(self, folder: Path, threads: int) -> None:
        self._encoder = _session(folder / ENCODER, threads, runs_once=True)
        self._first = _session(folder / "decoder_model.onnx", threads, runs_once=True)
        self._later = _session(folder / "decoder_with_past_model.onnx", threads)

    def tokens(self, prompt: list[int], count: int, source: Tensors) -> Tokens:
        known, session = self._encoded(prompt, source), self._first
        names = {x: self._names(x) for x in (self._first, self._later)}
        for position in range(len(prompt), len(prompt) + count):
            inputs, pasts = names[session]
            logits, *presents = session.run(None, {name: known[name] for name in inputs})
            known.update(zip(pasts, presents, strict=True))
            known["input_ids"], session = logits[:, -1:].argmax(-1), self._later
            known["cache_position"] = np.array([position])
            yield known["input_ids"].item()

    def shortfalls(self, prompt: list[int], tokens: list[int], source: Tensors) -> np.ndarray:
        known = self._encoded(prompt + tokens[:-1], source)
        feeds = {name: known[name] for name in self._names(self._first)[0]}
        return shortfalls(self._first.run(["logits"], feeds)[0][0], tokens)

    def _encoded(self, prompt: list[int], source: Tensors) -> dict[str, Any]:
        return {
            "input_ids": np.array([prompt]),
            "encoder_hidden_states": self._encoder.run(None, source)[0],
            "encoder_attention_mask": source.get("attention_mask"),
        }

    @staticmethod
    def _names(session: Any) -> tuple[list[str], list[str]]:
        """Its inputs, and the inputs that its outputs after the logits become."""
        pasts = [x.name.replace("present", "past_key_values") for x in session.get_outputs()[1:]]
        return [x.name for x in session.get_inputs()], pasts
