"""A benchmark model and its inputs, described without importing PyTorch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import numpy as np

Tensors = dict[str, np.ndarray]
Sizes = Mapping[str, int]
Draw = Callable[[np.random.Generator, list[int]], np.ndarray]


def normal(random: np.random.Generator, shape: list[int]) -> np.ndarray:
    return random.standard_normal(shape, np.float32)


def pixels(random: np.random.Generator, shape: list[int]) -> np.ndarray:
    return random.random(shape, np.float32)


def tokens(random: np.random.Generator, shape: list[int]) -> np.ndarray:
    return random.integers(1000, 20000, shape)


@dataclass(frozen=True)
class Model:
    """
    Attributes:
        network: The function of `networks.py` that makes the module, from `options`.
        inputs: Each input's shape. A named size is free in the file, unless `fixed`.
        defaults: The measured value of each named size other than the batch.
        batches: The batch sizes that are measured by default, on each device.
        fixed: Whether the model is exported once for each batch size, with no free size.
        exporter: The only one of PyTorch's exporters to use, if there is no choice.
        compared: Turns the outputs into the values whose error means something.
        capturable: Whether PyTorch can replay the model from a CUDA graph.
    """

    network: str
    inputs: Mapping[str, tuple[int | str, ...]]
    _: KW_ONLY
    options: Mapping[str, Any] = field(default_factory=dict)
    outputs: tuple[str, ...] = ("y",)
    draw: Draw = normal
    defaults: Sizes = field(default_factory=dict)
    batches: Mapping[str, Sequence[int]] = field(default_factory=lambda: {"cpu": [1], "cuda": [1]})
    fixed: bool = False
    exporter: str | None = None
    compared: Callable[[Tensors], Tensors] = dict
    capturable: bool = True

    @property
    def is_batched(self) -> bool:
        return any("batch" in shape for shape in self.inputs.values())

    def sizes(self, batch: int) -> Sizes:
        return {"batch": batch, **self.defaults} if self.is_batched else self.defaults

    def feeds(self, sizes: Sizes) -> Tensors:
        random = np.random.default_rng(0)
        return {
            name: self.draw(random, [sizes.get(size, size) for size in shape])
            for name, shape in self.inputs.items()
        }

    def profiles(self, optimum: Sizes) -> list[dict[str, tuple[int, int, int]]] | None:
        """What Tempra is told about the sizes. By default, nothing."""
        return None
