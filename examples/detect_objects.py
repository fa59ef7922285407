"""Find the objects in a photograph of any size, with a pretrained DETR exported from PyTorch.

    pip install -e '.[examples]'
    python examples/detect_objects.py [PHOTO]

Downloads facebook/detr-resnet-50 (170 MB) from Hugging Face. The default photograph is Rachel
Michetti's cup of coffee, which comes with scikit-image.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import skimage.data
import torch
from PIL import Image, ImageOps
from transformers import AutoConfig, AutoImageProcessor, DetrForObjectDetection

import tempra

MODEL = "facebook/detr-resnet-50"
LEAST_SCORE = 0.8


class Detector(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.detr = DetrForObjectDetection.from_pretrained(MODEL)

    def forward(self, pixels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        found = self.detr(pixels)
        return found.logits.softmax(-1), found.pred_boxes


def export(path: Path) -> None:
    torch.onnx.export(
        Detector().eval(),
        (torch.zeros(1, 3, 320, 480),),
        path,
        output_names=["scores", "boxes"],
        dynamic_shapes=({2: "height", 3: "width"},),
        verbose=False,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photo", nargs="?", type=Path, help="default: a cup of coffee")
    parser.add_argument("--device", help="cpu or cuda; default: a GPU if one is usable")
    args = parser.parse_args()

    photo = Image.open(args.photo) if args.photo else Image.fromarray(skimage.data.coffee())
    photo = ImageOps.exif_transpose(photo).convert("RGB")
    pixels = AutoImageProcessor.from_pretrained(MODEL)(photo, return_tensors="np")["pixel_values"]
    with tempfile.TemporaryDirectory() as folder:
        export(path := Path(folder, "detr.onnx"))
        engine = tempra.build(path, device=args.device)
    found = engine.run({"pixels": pixels})

    names = AutoConfig.from_pretrained(MODEL).id2label
    for scores, box in zip(found["scores"][0, :, :-1], found["boxes"][0], strict=True):
        if scores.max() >= LEAST_SCORE:  # the last class, left out above, is "no object"
            x, y, width, height = box * np.tile(photo.size, 2)
            where = f"{width:.0f} by {height:.0f} around ({x:.0f}, {y:.0f})"
            print(f"{scores.max():6.1%}  {names[int(scores.argmax())]}, {where}")


if __name__ == "__main__":
    main()
