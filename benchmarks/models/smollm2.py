"""SmolLM2-135M-Instruct, as the model builder of onnxruntime-genai writes it."""

import subprocess
import sys
from pathlib import Path

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"


def exported(folder: Path, precision: str) -> Path:
    """The folder of the model in "int4" or "fp32". The first call downloads and converts it."""
    from huggingface_hub import snapshot_download

    if not ((path := folder / f"generation/smollm2-{precision}") / "genai_config.json").exists():
        source = snapshot_download(REPOSITORY, allow_patterns=["*.json", "*.safetensors"])
        builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-p", precision]
        places = ["-e", "cpu", "-i", source, "-o", path, "-c", folder / "generation/cache"]
        subprocess.run([*builder, *places, "--extra_options", "hf_token=false"], check=True)
    return path


def english(path: Path) -> list[int]:
    """The tokens of a long text: this project's licence."""
    from tokenizers import Tokenizer

    text = " ".join((Path(__file__).parents[2] / "LICENSE").read_text().split())
    return Tokenizer.from_file(str(path / "tokenizer.json")).encode(text).ids
