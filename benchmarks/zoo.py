"""The seven benchmark models and their inputs, described without importing PyTorch."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

Tensors = dict[str, np.ndarray]
Sizes = Mapping[str, int]

TOKENS = 128
LARGEST = {"batch": 64, "sequence": 512}

# Shapes away from the optimum.
AWAY = {"resnet50": [{"batch": 3}], "bert-base": [{"batch": 3}, {"sequence": 77}]}
SQUARE = {"batch": (1, 1, 64), "height": (32, 224, 1024), "width": (32, 224, 1024)}
OBLONG = {"batch": 1, "height": 200, "width": 312}
NEW_BATCHES = (2, 7, 5, 16, 11, 33, 4, 20)


@dataclass(frozen=True)
class VisionModel:
    """An image classifier from timm, at 224 by 224."""

    architecture: str
    outputs: tuple[str, ...] = ("logits",)

    def sizes(self, batch: int, sequence: int = TOKENS) -> Sizes:
        return {"batch": batch}

    def feeds(self, sizes: Sizes, *, padded: bool = False) -> Tensors:
        random = np.random.default_rng(0)
        return {"image": random.standard_normal((sizes["batch"], 3, 224, 224), np.float32)}


@dataclass(frozen=True)
class TextModel:
    """An encoder or decoder from transformers, without its task head."""

    architecture: str
    outputs: tuple[str, ...]
    config: Mapping[str, int] = field(default_factory=dict)

    def sizes(self, batch: int, sequence: int = TOKENS) -> Sizes:
        return {"batch": batch, "sequence": sequence}

    def feeds(self, sizes: Sizes, *, padded: bool = False) -> Tensors:
        """With `padded`, every row but the second ends early, as a tokenizer would pad it."""
        random = np.random.default_rng(0)
        batch, sequence = sizes["batch"], sizes["sequence"]
        lengths = random.integers(1, sequence, batch) if padded else np.full(batch, sequence)
        lengths[1:2] = sequence
        mask = (np.arange(sequence) < lengths[:, np.newaxis]).astype(np.int64)
        return {
            "input_ids": random.integers(1000, 20000, mask.shape) * mask,
            "attention_mask": mask,
        }


_POOLED = ("last_hidden_state", "pooler_output")
MODELS: dict[str, VisionModel | TextModel] = {
    "resnet50": VisionModel("resnet50.a1_in1k"),
    "mobilenetv2": VisionModel("mobilenetv2_100"),
    "efficientnet-b0": VisionModel("efficientnet_b0"),
    "vit-b16": VisionModel("vit_base_patch16_224"),
    "minilm": TextModel(
        "bert", _POOLED, {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
    ),
    "bert-base": TextModel("bert", _POOLED),
    "gpt2": TextModel("gpt2", ("last_hidden_state",)),
}


def profile(optimum: Sizes) -> dict[str, tuple[int, int, int]]:
    """The wide profile that a server would use, tuned for the given sizes."""
    return {name: (1, size, max(size, LARGEST[name])) for name, size in optimum.items()}
