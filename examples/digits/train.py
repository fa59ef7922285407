"""Train the demo's network, and write digits.onnx and held_out.npz beside this file.

    pip install -e '.[examples]'
    python examples/digits/train.py

The digits and their labels are E. Alpaydin and C. Kaynak's "Optical Recognition of Handwritten
Digits" (UCI Machine Learning Repository, 1998), as shipped with scikit-learn.
"""

from pathlib import Path

import numpy as np
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

HERE = Path(__file__).parent
FULL_INK = 16
EPOCHS = 30


class DigitNet(nn.Module):
    """From 8 by 8 images, with pixels from 0 to 16, to a score for each digit."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(1, 16, 3, padding=1),
            nn.BatchNorm2d(16),
            nn.ReLU(),
            nn.Conv2d(16, 32, 3, padding=1),
            nn.BatchNorm2d(32),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Flatten(),
            nn.Dropout(0.3),
            nn.Linear(32 * 4 * 4, 10),
        )

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        return self.layers(image / FULL_INK)


def train(images: torch.Tensor, labels: torch.Tensor) -> DigitNet:
    network = DigitNet()
    optimizer = torch.optim.AdamW(network.parameters(), lr=2e-3)
    for _ in range(EPOCHS):
        for batch in torch.randperm(len(images)).split(64):
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(images[batch]), labels[batch]).backward()
            optimizer.step()
    return network.eval()


def export(network: DigitNet, path: Path) -> None:
    program = torch.onnx.export(
        network,
        (torch.zeros(2, 1, 8, 8),),
        input_names=["image"],
        output_names=["logits"],
        dynamic_shapes=({0: "batch"},),
        verbose=False,
    )
    # The exporter attaches a stack trace, with local paths, to every node.
    ClearMetadataAndDocStringPass()(program.model)
    program.save(path, external_data=False)


def main() -> None:
    torch.manual_seed(0)
    digits = load_digits()
    images = digits.images[:, np.newaxis].astype(np.float32)
    seen_images, unseen_images, seen_labels, unseen_labels = train_test_split(
        images, digits.target, test_size=0.2, stratify=digits.target, random_state=0
    )

    network = train(torch.from_numpy(seen_images), torch.from_numpy(seen_labels))
    guesses = network(torch.from_numpy(unseen_images)).argmax(dim=1).numpy()
    print(f"Accuracy on held-out digits: {np.mean(guesses == unseen_labels):.1%}")

    export(network, HERE / "digits.onnx")
    np.savez_compressed(HERE / "held_out.npz", images=unseen_images, labels=unseen_labels)


if __name__ == "__main__":
    main()
