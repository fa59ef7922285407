"""Text from a folder as optimum, transformers.js or onnxruntime-genai's builder writes it."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tempra.api import build
from tempra.errors import InputError, ModelError, choose_from
from tempra.generation.loop import generate

_MERGED, _ENCODER = "decoder_model_merged", "encoder_model"


class ExportedFolder:
    """A folder's tokenizer and settings, and then its engines. `options` are for `tempra.build`."""

    def __init__(self, folder: Path, file: str | None = None, **options: Any) -> None:
        genai = _read_json(folder / "genai_config.json").get("model", {})
        settings = [_read_json(folder / x) for x in ("generation_config.json", "config.json")]
        path = _decoder_file(folder, file or genai.get("decoder", {}).get("filename"))
        self._tokenizer = _tokenizer(folder)
        ends = [x.get("eos_token_id") for x in (*settings, genai)] + [self._tokenizer.eos_token_id]
        self._stop = {int(x) for end in ends if end is not None for x in np.ravel(end)}
        self._encoder, encoder = None, path.with_name(path.name.replace(_MERGED, _ENCODER))
        if encoder != path and encoder.exists():
            starts = [x.get("decoder_start_token_id") for x in settings]
            if (start := next((x for x in starts if x is not None), None)) is None:
                raise ModelError(f"{folder / 'config.json'} gives no decoder_start_token_id")
            forced = settings[0].get("forced_bos_token_id")
            self._start = [start] if forced is None else [start, forced]
            self._encoder = build(encoder, **options)
            if unknown := {x.name for x in self._encoder.inputs} - {"input_ids", "attention_mask"}:
                raise InputError(
                    f"{encoder} takes {min(unknown)!r}, which a prompt cannot give",
                    hint="run it yourself, and give its output to tempra.generate in feeds",
                )
        self._decoder = build(path, **options)

    def text(
        self, prompt: str, *, system: str | None = None, raw: bool = False, **options: Any
    ) -> Iterator[str]:
        """The answer, a piece at a time. `options` are for `tempra.generate`."""
        from tokenizers.decoders import DecodeStream

        ids, feeds = self._encoded(prompt, system, raw), {}
        if self._encoder:
            source = {"input_ids": np.array([ids]), "attention_mask": np.ones((1, len(ids)), int)}
            hidden, *_ = self._encoder.run(
                {x.name: source[x.name] for x in self._encoder.inputs}
            ).values()
            ids, feeds = self._start, {"encoder_hidden_states": hidden}
        # The prompt's end decides whether the first word has a space before it.
        stream = DecodeStream(ids, skip_special_tokens=True)
        for token in generate(self._decoder, ids, stop=self._stop, feeds=feeds, **options):
            if token not in self._stop:
                yield stream.step(self._tokenizer.backend_tokenizer, token) or ""

    def _encoded(self, prompt: str, system: str | None, raw: bool) -> list[int]:
        from jinja2 import TemplateError

        if raw or not self._tokenizer.chat_template:
            if system is not None:
                raise InputError("a system message needs a chat template, and none is in use")
            return self._tokenizer.encode(prompt)
        turns = {"system": system, "user": prompt}
        messages = [{"role": role, "content": x} for role, x in turns.items() if x is not None]
        try:
            return self._tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, return_dict=False
            )
        except TemplateError as error:
            raise InputError(f"the model's chat template refuses this: {error}") from error


def _decoder_file(folder: Path, name: str | None) -> Path:
    """transformers.js keeps its files in onnx/, with one for each precision."""
    files = sorted([*folder.glob("*.onnx"), *folder.glob("onnx/*.onnx")])
    for wanted in [name] if name else [f"{_MERGED}.onnx", "model.onnx"]:
        for path in folder / wanted, folder / "onnx" / wanted:
            if path.is_file():
                return path
    decoders = [path for path in files if not path.name.startswith(_ENCODER)]
    if len(decoders) == 1 and not name:
        return decoders[0]
    if not files:
        raise InputError(
            f"{folder} has no ONNX file",
            hint=f"export one, as with: optimum-cli export onnx --model {folder} FOLDER",
        )
    choices = choose_from(name or "", [str(path.relative_to(folder)) for path in decoders])
    problem = f"has no file {name!r}" if name else "has several ONNX files, so --file must name one"
    raise InputError(f"{folder} {problem}", hint=choices)


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (TypeError, ValueError) as error:
        raise ModelError(f"{path} is not a JSON object: {error}") from error


def _tokenizer(folder: Path) -> Any:
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # PyTorch is not needed.
    from transformers import AutoTokenizer

    if not (folder / "tokenizer.json").exists():
        raise InputError(
            f"{folder} has no tokenizer.json",
            hint="copy the tokenizer's files from the model's page",
        )
    try:
        return AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
    except Exception as error:  # The library's errors have no common class.
        raise ModelError(f"the tokenizer in {folder} cannot be read: {error}") from error
