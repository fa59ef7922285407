"""Seven small classifiers and text models, with the batch and the sequence length left free."""

import numpy as np

from benchmarks.models.model import Model, Sizes, Tensors, tokens

TOKENS = 128
LARGEST = {"batch": 64, "sequence": 512}
BATCHES = {"cpu": [1, 8], "cuda": [1, 64]}

# Shapes away from the optimum.
AWAY = {"resnet50": [{"batch": 3}], "bert-base": [{"batch": 3}, {"sequence": 77}]}
SQUARE = {"batch": (1, 1, 64), "height": (32, 224, 1024), "width": (32, 224, 1024)}
OBLONG = {"batch": 1, "height": 200, "width": 312}
NEW_BATCHES = (2, 7, 5, 16, 11, 33, 4, 20)


def profile(optimum: Sizes) -> dict[str, tuple[int, int, int]]:
    """The wide profile that a server would use, tuned for the given sizes."""
    return {name: (1, size, max(size, LARGEST[name])) for name, size in optimum.items()}


class ZooModel(Model):
    def profiles(self, optimum: Sizes) -> list[dict[str, tuple[int, int, int]]]:
        return [profile(optimum)]

    def padded_feeds(self, sizes: Sizes) -> Tensors:
        return self.feeds(sizes)


class TextModel(ZooModel):
    def feeds(self, sizes: Sizes) -> Tensors:
        ids = tokens(np.random.default_rng(0), [sizes["batch"], sizes["sequence"]])
        return {"input_ids": ids, "attention_mask": np.ones_like(ids)}

    def padded_feeds(self, sizes: Sizes) -> Tensors:
        """Every row but the second ends early, as a tokenizer would pad it."""
        lengths = np.random.default_rng(0).integers(1, sizes["sequence"], sizes["batch"])
        lengths[1:2] = sizes["sequence"]
        mask = np.arange(sizes["sequence"]) < lengths[:, np.newaxis]
        return {name: array * mask for name, array in self.feeds(sizes).items()}


def classifier(architecture: str) -> ZooModel:
    """An image classifier from timm."""
    inputs, options = {"image": ("batch", 3, 224, 224)}, {"architecture": architecture}
    return ZooModel("from_timm", inputs, options=options, outputs=("logits",), batches=BATCHES)


def text_model(architecture: str, outputs: tuple[str, ...], **config: int) -> TextModel:
    """An encoder or decoder from transformers, without its task head."""
    return TextModel(
        "masked_transformer",
        dict.fromkeys(["input_ids", "attention_mask"], ("batch", "sequence")),
        options={"architecture": architecture, "outputs": outputs, **config},
        outputs=outputs,
        defaults={"sequence": TOKENS},
        batches=BATCHES,
    )


POOLED = ("last_hidden_state", "pooler_output")
ZOO = {
    "resnet50": classifier("resnet50.a1_in1k"),
    "mobilenetv2": classifier("mobilenetv2_100"),
    "efficientnet-b0": classifier("efficientnet_b0"),
    "vit-b16": classifier("vit_base_patch16_224"),
    "minilm": text_model(
        "bert", POOLED, hidden_size=384, num_hidden_layers=6, intermediate_size=1536
    ),
    "bert-base": text_model("bert", POOLED),
    "gpt2": text_model("gpt2", ("last_hidden_state",)),
}
