"""What a user of each library would write. Nothing here knows of Tempra.

Each program loads its models and gives a function that does one job from start to end.
"""

import itertools
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

Job = Callable[[], Any]

CPU = "CPUExecutionProvider"
KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX"
SPEECH = "The quick brown fox jumps over the lazy dog, and then it runs back into the forest."
LINES = ["Invoice 20417 of 3 March", "Two tickets to Lisbon", "Total due: 148.50", "Thank you"]
SENTENCES = [
    " ".join(parts)
    for parts in itertools.product(
        ["The committee", "A tired cyclist from the coast", "Nobody", "Our oldest customer"],
        ["praised", "could not quite explain", "wrote a long and angry letter about", "found"],
        ["the budget.", "the bridge over the river.", "it.", "what the weather did last spring."],
    )
]


def fastembed(folder: Path) -> Job:
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    name = "Xenova/all-MiniLM-L6-v2"
    TextEmbedding.add_custom_model(name, PoolingType.MEAN, True, ModelSource(hf=name), dim=384)
    model = TextEmbedding(name, cache_dir=str(folder / "fastembed"), providers=[CPU])
    return lambda: np.array(list(model.embed(SENTENCES)))


def sentence_transformers(folder: Path) -> Job:
    from sentence_transformers import SentenceTransformer

    options = {"provider": CPU, "file_name": "onnx/model.onnx"}
    model = SentenceTransformer("Xenova/all-MiniLM-L6-v2", backend="onnx", model_kwargs=options)
    return lambda: model.encode(SENTENCES)


def whisper(folder: Path) -> Job:
    from optimum.onnxruntime import ORTModelForSpeechSeq2Seq
    from transformers import AutoProcessor

    processor = AutoProcessor.from_pretrained(folder / "whisper")
    model = ORTModelForSpeechSeq2Seq.from_pretrained(folder / "whisper")
    audio = np.load(folder / "speech.npy")

    def transcribe() -> list[str]:
        features = processor(audio, sampling_rate=16000, return_tensors="pt").input_features
        return processor.batch_decode(model.generate(features), skip_special_tokens=True)

    return transcribe


def prepare_whisper(folder: Path) -> None:
    if not (folder / "whisper/preprocessor_config.json").exists():
        from optimum.exporters.onnx import main_export

        task = "automatic-speech-recognition-with-past"
        main_export("openai/whisper-tiny", folder / "whisper", task, do_validation=False)
    if not (folder / "speech.npy").exists():
        np.save(folder / "speech.npy", _spoken(SPEECH))


def rapidocr(folder: Path) -> Job:
    from PIL import Image, ImageDraw, ImageFont
    from rapidocr import RapidOCR

    page, font = Image.new("RGB", (640, 400), "white"), ImageFont.load_default(32)
    ImageDraw.Draw(page).multiline_text((40, 40), "\n".join(LINES), "black", font, spacing=48)
    reader = RapidOCR(params={"Global.log_level": "warning"})
    return lambda: list(reader(page).txts)


def kokoro(folder: Path, model: Path | None = None) -> Job:
    """The voice is downloaded with the model, unless the folder has it already."""
    from huggingface_hub import hf_hub_download
    from kokoro_onnx import Kokoro

    voice = folder / "af_heart.bin"
    styles = np.fromfile(
        voice if voice.exists() else hf_hub_download(KOKORO, f"voices/{voice.name}"), "f4"
    )
    np.savez(voices := folder / "voices.npz", af_heart=styles.reshape(-1, 1, 256))
    speaker = Kokoro(str(model or hf_hub_download(KOKORO, "onnx/model.onnx")), str(voices))
    return lambda: speaker.create(SPEECH, "af_heart", trim=False)[0]


def steadied_kokoro(folder: Path) -> Job:
    return kokoro(folder, folder / "steadied-kokoro.onnx")


def prepare_steadied_kokoro(folder: Path) -> None:
    """A copy without the two steps that amplify rounding, so that its waveform can be compared.

    One multiplies a phase by 300 before its sine is taken. The other takes the angles of a
    spectrum that, in unvoiced sounds, is zero but for rounding.
    """
    import onnx
    from huggingface_hub import hf_hub_download

    model = onnx.load(hf_hub_download(KOKORO, "onnx/model.onnx"))
    nodes = {x.name.removeprefix("/decoder/decoder/generator/"): x for x in model.graph.node}
    scaling, angle = nodes["m_source/l_sin_gen/Mul_4"], nodes["Where_1"]
    for node, source in (scaling, scaling.input[0]), (angle, nodes["Gather_5"].output[0]):
        node.op_type, node.input[:] = "Identity", [source]
    onnx.save(model, folder / "steadied-kokoro.onnx")


def _spoken(text: str) -> np.ndarray:
    """At 16 kHz, by one of Piper's voices."""
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from kokoro_onnx.tokenizer import Tokenizer
    from scipy.signal import resample_poly

    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    model, settings = (hf_hub_download("rhasspy/piper-voices", voice + x) for x in ("", ".json"))
    config = json.loads(Path(settings).read_text())
    padded = "_".join(f"^{Tokenizer().phonemize(text)}$")
    ids = [number for sound in padded for number in config["phoneme_id_map"][sound]]
    feeds = {"input": [ids], "input_lengths": [len(ids)], "scales": [0.0, 1.0, 0.0]}
    audio = onnxruntime.InferenceSession(model).run(None, feeds)[0].ravel()
    return resample_poly(audio, 16000, config["audio"]["sample_rate"])


def spectrogram(audio: np.ndarray) -> np.ndarray:
    frames = np.lib.stride_tricks.sliding_window_view(audio, 1024)[::256]
    return np.abs(np.fft.rfft(frames * np.hanning(1024)))


@dataclass(frozen=True)
class ClientProgram:
    """Text must be the same on both runtimes, and `compared` arrays within the `tolerance`."""

    load: Callable[[Path], Job]
    job: str
    prepare: Callable[[Path], None] | None = None
    compared: Callable[[Any], np.ndarray] = np.asarray
    tolerance: float = 1e-4


PROGRAMS = {
    "fastembed": ClientProgram(fastembed, "64 sentences, MiniLM"),
    "sentence-transformers": ClientProgram(sentence_transformers, "64 sentences, MiniLM"),
    "optimum": ClientProgram(whisper, "one sentence, whisper-tiny", prepare_whisper),
    "rapidocr": ClientProgram(rapidocr, "four lines, its own models"),
    # ONNX Runtime's own spectrogram moves by 0.32 if the model's STFT is done in float64.
    "kokoro-onnx": ClientProgram(kokoro, "one sentence", compared=spectrogram, tolerance=0.3),
    # ONNX Runtime's own waveform moves by 7.5e-4 if its optimizer is off. We allow 4 times that.
    "kokoro-steadied": ClientProgram(
        steadied_kokoro, "one sentence", prepare_steadied_kokoro, tolerance=3e-3
    ),
}
