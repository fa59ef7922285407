"""Transcribe up to 30 seconds of English speech with Whisper, from optimum's export.

pip install 'tempra[generate]' soundfile soxr
optimum-cli export onnx --model openai/whisper-tiny whisper  # from the package optimum-onnx
python examples/transcribe.py whisper speech.wav
"""

import sys

import soundfile
import soxr
from transformers import AutoTokenizer, WhisperFeatureExtractor

import tempra

folder, recording = sys.argv[1:]
encoder = tempra.build(f"{folder}/encoder_model.onnx")
decoder = tempra.build(f"{folder}/decoder_model_merged.onnx")
tokenizer = AutoTokenizer.from_pretrained(folder, language="en", task="transcribe")
extractor = WhisperFeatureExtractor.from_pretrained(folder)

channels, own_rate = soundfile.read(recording, always_2d=True)
sound = soxr.resample(channels.mean(axis=1), own_rate, rate := extractor.sampling_rate)
if len(sound) > extractor.n_samples:
    sys.exit(f"Whisper hears {extractor.chunk_length} seconds at a time, so cut {recording} first")
heard = encoder.run(dict(extractor(sound, sampling_rate=rate, return_tensors="np")))
feeds = {"encoder_hidden_states": heard["last_hidden_state"]}
tokens = tempra.generate(decoder, tokenizer.prefix_tokens, stop=tokenizer.eos_token_id, feeds=feeds)
print(tokenizer.decode([*tokens], skip_special_tokens=True).strip())
