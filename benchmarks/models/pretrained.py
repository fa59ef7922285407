"""Pretrained models as their exporters write them, each with a task on real input."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.models.files import silence_exporter
from benchmarks.models.model import Tensors

Run = Callable[[Tensors], Tensors]
NEW_TOKENS = 32
PROMPT = "The history of the printing press begins"
# "The birch canoe slid on the smooth planks.", the first of the Harvard sentences.
PHONEMES = "ðə bˈɜːtʃ kənˈuː slˈɪd ɔnðə smˈuːð plˈæŋks."  # noqa: RUF001
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


@dataclass(frozen=True)
class Task:
    """`perform` does the whole task through a runtime's call, and gives what is to be compared."""

    name: str
    model: Path
    perform: Callable[[Run], Tensors]


def detection(folder: Path) -> list[Task]:
    import skimage.data
    from transformers import AutoImageProcessor

    from examples import detect_objects

    path = _exported(folder / "detr.onnx", detect_objects.export)
    prepare = AutoImageProcessor.from_pretrained(detect_objects.MODEL)

    def task(photo: np.ndarray) -> Task:
        pixels = prepare(photo, do_resize=False, return_tensors="np")["pixel_values"]
        name = f"detr-resnet-50, {photo.shape[0]} by {photo.shape[1]}"
        return Task(name, path, lambda run: run({"pixels": pixels}))

    return [task(skimage.data.chelsea()), task(skimage.data.astronaut())]


def generation(folder: Path) -> list[Task]:
    from transformers import AutoTokenizer

    from examples import generate_text

    path = _exported(folder / "distilgpt2.onnx", generate_text.export)
    prompt = AutoTokenizer.from_pretrained(generate_text.MODEL).encode(PROMPT)

    def perform(run: Run) -> Tensors:
        steps = list(generate_text.generate(run, prompt, NEW_TOKENS))
        return {"logits": np.stack(steps)}

    return [Task(f"distilgpt2, {NEW_TOKENS} tokens", path, perform)]


def speech(folder: Path) -> list[Task]:
    path, feeds = _voice()
    return [Task("Piper ljspeech-medium", path, lambda run: run(feeds))]


def transcription(folder: Path) -> list[Task]:
    """Whisper hears Piper's sentence, and scores the tokens of its own transcript of it."""
    import scipy.signal
    import torch
    from transformers import AutoProcessor, WhisperForConditionalGeneration

    from benchmarks.measuring.reference import Reference

    voice, spoken = _voice()
    (audio,) = Reference(voice, 1).run(spoken).values()
    audio = scipy.signal.resample_poly(audio.ravel(), 16000, 22050)
    listen = AutoProcessor.from_pretrained("openai/whisper-tiny")
    features = listen(audio, sampling_rate=16000, return_tensors="pt").input_features
    network = WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny").eval()
    tokens = network.generate(features, language="en", return_dict_in_generate=True).sequences

    def export(path: Path) -> None:
        network.config.use_cache = False
        torch.onnx.export(
            network,
            kwargs={"input_features": features, "decoder_input_ids": tokens},
            f=path,
            dynamic_shapes={"input_features": None, "decoder_input_ids": {1: "tokens"}},
            verbose=False,
        )

    feeds = {"input_features": features.numpy(), "decoder_input_ids": tokens.numpy()}
    path = _exported(folder / "whisper-tiny.onnx", export)
    return [Task("whisper-tiny", path, lambda run: run(feeds))]


TASKS = {"detr": detection, "whisper": transcription, "distilgpt2": generation, "piper": speech}


def _voice() -> tuple[Path, Tensors]:
    from huggingface_hub import hf_hub_download

    model, settings = (hf_hub_download("rhasspy/piper-voices", x) for x in (VOICE, f"{VOICE}.json"))
    codes = json.loads(Path(settings).read_text("utf-8"))["phoneme_id_map"]
    ids = [code for symbol in f"^{'_'.join(['', *PHONEMES, ''])}$" for code in codes[symbol]]
    scales = np.array([0, 1, 0], np.float32)  # noise, length, and noise in the durations
    return Path(model), {
        "input": np.array([ids]),
        "input_lengths": np.array([len(ids)]),
        "scales": scales,
    }


def _exported(path: Path, export: Callable[[Path], None]) -> Path:
    if not path.exists():
        silence_exporter()
        path.parent.mkdir(parents=True, exist_ok=True)
        export(path)
    return path
