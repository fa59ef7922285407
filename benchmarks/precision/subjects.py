"""Pretrained models, each with real data to calibrate on and other real data to be judged on.

The photographs come with scikit-image and scikit-learn, the sentences are from Python's language
reference, and the digits are from E. Alpaydin and C. Kaynak's UCI data set.
"""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.models.model import Tensors

MINILM = "Xenova/all-MiniLM-L6-v2"
DIGITS = Path(__file__).parents[2] / "examples" / "digits"
CROPS, SENTENCES, BATCH = 8, 192, 8


@dataclass(frozen=True)
class Subject:
    name: str
    path: Path
    calibration: list[Tensors]
    judging: list[Tensors]


def digits() -> tuple[Subject, np.ndarray]:
    """With the labels of the held-out images. It is calibrated on training images."""
    from sklearn.datasets import load_digits

    with np.load(DIGITS / "held_out.npz") as held_out:
        images, labels = held_out["images"], held_out["labels"]
    every = load_digits().images[:, np.newaxis].astype(np.float32)
    every *= images.max() / every.max()
    unseen = {image.tobytes() for image in images}
    training = np.stack([image for image in every if image.tobytes() not in unseen])
    assert len(training) + len(images) == len(every)
    feeds = [{"image": training[:256]}], [{"image": images}]
    return Subject("digits", DIGITS / "digits.onnx", *feeds), labels


def resnet50(folder: Path) -> Subject:
    """Random crops. No photograph is used both to calibrate and to judge."""
    from PIL import Image
    from skimage import data
    from sklearn.datasets import load_sample_images

    china, flower = load_sample_images().images
    calibrating = [
        data.astronaut(),
        data.coffee(),
        china,
        data.stereo_motorcycle()[0],
        data.coins(),
        data.grass(),
    ]
    judged = [data.chelsea(), data.rocket(), flower, data.camera(), data.clock(), data.brick()]
    random = np.random.default_rng(0)

    def crops(photograph: np.ndarray) -> Tensors:
        image, found = Image.fromarray(photograph).convert("RGB"), []
        for side in random.uniform(0.45, 1, CROPS) * min(image.size):
            x, y = random.uniform(0, np.subtract(image.size, side))
            found.append(
                image.resize((224, 224), Image.Resampling.BICUBIC, (x, y, x + side, y + side))
            )
        normalized = (np.array(found) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
        return {"image": np.ascontiguousarray(normalized.transpose(0, 3, 1, 2), np.float32)}

    path = folder / "pretrained" / "resnet50.a1_in1k.onnx"
    if not path.exists():
        _export_resnet50(path)
    return Subject("resnet50", path, [*map(crops, calibrating)], [*map(crops, judged)])


def _export_resnet50(path: Path) -> None:
    import timm
    import torch

    path.parent.mkdir(parents=True, exist_ok=True)
    torch.onnx.export(
        timm.create_model("resnet50.a1_in1k", pretrained=True).eval(),
        (torch.zeros(2, 3, 224, 224),),
        path,
        input_names=["image"],
        output_names=["logits"],
        dynamic_axes={"image": {0: "batch"}},
        opset_version=17,
        dynamo=False,
    )


def minilm() -> Subject:
    """The sentences to calibrate on and those to judge on are from different chapters."""
    from pydoc_data.topics import topics

    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(from_hub("tokenizer.json")))
    encoder = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    seen: set[str] = set()

    def feeds(chapters: list[str]) -> list[Tensors]:
        text = " ".join(" ".join(topics[name] for name in chapters).split())
        found = sorted(set(re.findall(r"(?<=\. )[A-Z][a-z ,]{40,200}\.", text)) - seen)
        chosen = np.random.default_rng(0).permutation(found)[:SENTENCES].tolist()
        seen.update(chosen)
        return [batch(chosen[n : n + BATCH]) for n in range(0, len(chosen), BATCH)]

    def batch(sentences: list[str]) -> Tensors:
        encodings = [encoder.encode(sentence) for sentence in sentences]
        mask = np.array([encoding.attention_mask for encoding in encodings], np.int64)
        mask = mask[:, : mask.sum(1).max()].copy()
        ids = np.array([encoding.ids[: mask.shape[1]] for encoding in encodings], np.int64)
        return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}

    names = sorted(topics)
    return Subject("minilm", from_hub("onnx/model.onnx"), feeds(names[::2]), feeds(names[1::2]))


def from_hub(name: str) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(MINILM, name))


def quantized_by_onnx_runtime(subject: Subject, folder: Path, *, products_only: bool) -> Path:
    """A Q/DQ file with weights by channel, and uint8 activations from their extremes.

    By default it quantizes every operator that it can, which a transformer does not survive.
    """
    import onnx
    from onnxruntime import quantization

    path = folder / "pretrained" / f"{subject.name}-qdq{'-products' * products_only}.onnx"
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)

    class Reader(quantization.CalibrationDataReader):
        batches = iter(subject.calibration)

        def get_next(self) -> Tensors | None:
            return next(self.batches, None)

    products = ["MatMul", "Gemm", "Conv"]
    options = {"MatMulConstBOnly": True, "OpTypesToExcludeOutputQuantization": products}
    model = onnx.version_converter.convert_version(onnx.load(subject.path), 17)
    constant = {tensor.name for tensor in model.graph.initializer}
    scores = [
        x.name for x in model.graph.node if x.op_type == "MatMul" and x.input[1] not in constant
    ]
    quantization.quantize_static(
        model,
        path,
        Reader(),
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
        op_types_to_quantize=products if products_only else None,
        nodes_to_exclude=scores if products_only else None,
        extra_options=options if products_only else None,
    )
    return path
