"""Llama decoders with seeded random weights: as a PyTorch module, and as an ONNX file."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from benchmarks.reporting.console import note

HEAD, EPSILON, ROTARY_BASE = 64, 1e-6, 10_000
_PIECE = 2**22  # elements that one thread draws at a time


class Llama(NamedTuple):
    """The fields have the names of `LlamaConfig`."""

    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    vocab_size: int

    def cache_names(self, prefix: str) -> list[str]:
        layers = range(self.num_hidden_layers)
        return [f"{prefix}.{n}.{kind}" for n in layers for kind in ("key", "value")]

    def module(self) -> Any:
        """In FP16. PyTorch's own initialization would take longer than the export."""
        import torch
        from transformers import LlamaConfig, LlamaForCausalLM

        config = LlamaConfig(tie_word_embeddings=True, rms_norm_eps=EPSILON, **self._asdict())
        with torch.device("meta"):
            network = LlamaForCausalLM(config).half()
        network.to_empty(device="cpu").eval().requires_grad_(False)
        network.lm_head.weight = network.model.embed_tokens.weight
        network.model.rotary_emb = type(network.model.rotary_emb)(config)
        pieces = [(x.ndim, y) for x in network.parameters() for y in x.view(-1).split(_PIECE)]

        def fill(seed: int) -> None:
            rank, piece = pieces[seed]
            noise = torch.randn(len(piece), generator=torch.Generator().manual_seed(seed))
            piece.copy_(noise * 0.02 + (rank == 1))  # The gains of the norms lie around 1.

        with ThreadPoolExecutor() as pool:
            list(pool.map(fill, range(len(pieces))))
        return network

    def exported(self, path: Path) -> Path:
        """The file, with the names and shapes that optimum gives. Several processes may ask."""
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                with tempfile.TemporaryDirectory(dir=path.parent) as folder:
                    self._export(Path(folder, path.name))
                    for file in sorted(Path(folder).iterdir(), reverse=True):  # the weights first
                        file.replace(path.parent / file.name)
                note(f"exported {path}")
        return path

    def _export(self, path: Path) -> None:
        import torch
        from transformers import DynamicCache

        class WithPast(torch.nn.Module):
            def __init__(self, model: torch.nn.Module) -> None:
                super().__init__()
                self.model = model

            def forward(self, ids: Any, mask: Any, positions: Any, past: list[Any]) -> Any:
                cache = DynamicCache(list(zip(past[::2], past[1::2], strict=True)))
                logits = self.model(ids, mask, positions, cache).logits
                return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))

        names = self.cache_names("past_key_values")
        past = [torch.zeros(2, self.num_key_value_heads, 5, HEAD).half() for _ in names]
        ids, new = torch.ones(2, 3, dtype=torch.int64), {0: "batch", 1: "new"}
        cached = [{0: "batch", 2: "past"}] * len(names)
        with torch.no_grad():
            torch.onnx.export(
                WithPast(self.module()).eval(),
                (ids, torch.ones(2, 8, dtype=torch.int64), ids.cumsum(1) + 4, past),
                path,
                input_names=["input_ids", "attention_mask", "position_ids", *names],
                output_names=["logits", *self.cache_names("present")],
                dynamic_shapes=(new, {0: "batch", 1: "total"}, new, cached),
                verbose=False,
            )


LLAMAS = {
    "llama-1b": Llama(2048, 8192, 16, 32, 8, 128256),
    "smollm2-135m": Llama(576, 1536, 30, 9, 3, 49152),
}
