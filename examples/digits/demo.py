"""Compile a small CNN, save and load the engine, and read real handwritten digits with it.

    make demo

The digits are from E. Alpaydin and C. Kaynak's "Optical Recognition of Handwritten Digits" (UCI
Machine Learning Repository, 1998). train.py kept them out of the network's training.
"""

import statistics
import tempfile
import time
import timeit
from pathlib import Path

import numpy as np

import tempra

HERE = Path(__file__).parent
SHADES = " .:+*#@"


def show(images: np.ndarray, guesses: np.ndarray) -> None:
    """Draw digits side by side, each above what the engine read."""
    levels = np.rint(images[:, 0] / images.max() * (len(SHADES) - 1)).astype(int)
    for row in np.hstack(levels):
        print("".join(SHADES[level] * 2 for level in row))
    print("".join(f"read as {guess}".center(16) for guess in guesses))


def microseconds(engine: tempra.Engine, images: np.ndarray) -> float:
    seconds = timeit.repeat(lambda: engine.run({"image": images}), number=1, repeat=200)
    return statistics.median(seconds) * 1e6


def main() -> None:
    with np.load(HERE / "held_out.npz") as held_out:
        images, labels = held_out["images"], held_out["labels"]

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "digits.engine"

        began = time.perf_counter()
        profile = {"batch": (1, 1, len(images))}  # smallest, tuned for, largest
        tempra.build(HERE / "digits.onnx", device="cpu", profiles=[profile]).save(path)
        print(f"Built and saved {path.name} in {time.perf_counter() - began:.1f} s")

        began = time.perf_counter()
        engine = tempra.load(path)
        print(f"Loaded it in {(time.perf_counter() - began) * 1e3:.0f} ms\n")

        guesses = engine.run({"image": images})["logits"].argmax(axis=1)
        show(images[:5], guesses[:5])

        right = np.count_nonzero(guesses == labels)
        print(f"\nAccuracy: {right / len(labels):.1%} ({right} of {len(labels)} held-out digits)")
        print(
            f"Latency: {microseconds(engine, images[:1]):,.0f} µs for one digit, "
            f"{microseconds(engine, images):,.0f} µs for all {len(images)}"
        )


if __name__ == "__main__":
    main()
