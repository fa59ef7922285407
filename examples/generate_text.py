"""Continue a text with a pretrained DistilGPT-2, feeding its key/value cache back at each step.

    pip install -e '.[examples]'
    python examples/generate_text.py ["The beginning of a text"]

Downloads distilbert/distilgpt2 (350 MB) from Hugging Face. One engine takes the whole prompt with
an empty cache, and then one token at a time.
"""

import argparse
import functools
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import tempra

MODEL = "distilbert/distilgpt2"
LAYERS, HEADS, HEAD_SIZE, POSITIONS = 6, 12, 64, 1024
CACHES = [f"{kind}{layer}" for layer in range(LAYERS) for kind in ("keys", "values")]


class Decoder(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.network = AutoModelForCausalLM.from_pretrained(MODEL)

    def forward(self, tokens: torch.Tensor, past: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        cache = DynamicCache(list(zip(past[::2], past[1::2], strict=True)))
        logits = self.network(tokens, past_key_values=cache, logits_to_keep=1).logits
        return logits[0, -1], *(x for layer in cache.layers for x in (layer.keys, layer.values))


def export(path: Path) -> None:
    past = [torch.zeros(1, HEADS, 3, HEAD_SIZE) for _ in CACHES]
    torch.onnx.export(
        Decoder().eval(),
        (torch.zeros(1, 2, dtype=torch.int64), past),
        path,
        input_names=["tokens", *CACHES],
        output_names=["logits", *(f"new_{name}" for name in CACHES)],
        dynamic_shapes=({1: "new"}, [{2: "past"}] * len(CACHES)),
        verbose=False,
    )


def generate(run: Callable, tokens: list[int], count: int, empty=np.zeros) -> Iterator[np.ndarray]:
    """The logits of each step. The likeliest token is the next step's input."""
    cache = {name: empty((1, HEADS, 0, HEAD_SIZE), np.float32) for name in CACHES}
    for _ in range(count):
        outputs = run({"tokens": np.array([tokens]), **cache})
        cache = {name: outputs[f"new_{name}"] for name in CACHES}
        logits = outputs["logits"]
        yield (logits := logits.numpy() if isinstance(logits, tempra.Tensor) else logits)
        tokens = [int(logits.argmax())]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", nargs="?", default="The history of the printing press begins")
    parser.add_argument("--tokens", type=int, default=32, help="how many to add")
    parser.add_argument("--device", help="cpu or cuda; default: a GPU if one is usable")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        export(path := Path(folder, "distilgpt2.onnx"))
        profile = {"new": (1, 1, POSITIONS), "past": (0, 32, POSITIONS)}
        engine = tempra.build(path, device=args.device, profiles=[profile])

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    empty = functools.partial(tempra.Tensor, device=engine.device)  # so the cache stays there
    steps = generate(engine.run, tokenizer.encode(args.text), args.tokens, empty)
    print(args.text + tokenizer.decode([int(logits.argmax()) for logits in steps]))


if __name__ == "__main__":
    main()
