"""Name what is in a photograph, with a pretrained ResNet-50 exported from PyTorch.

    pip install -e '.[examples]'
    python examples/classify_photo.py [PHOTO]

Downloads timm/resnet50.a1_in1k (100 MB) from Hugging Face. The default photograph is Stefan van
der Walt's cat, Chelsea, which comes with scikit-image.
"""

import argparse
from pathlib import Path

import skimage.data
import timm
import torch
from PIL import Image, ImageOps

import tempra


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photo", nargs="?", type=Path, help="default: a sample picture of a cat")
    parser.add_argument("--device", help="cpu or cuda; default: a GPU if one is usable")
    parser.add_argument("--precision", default="fp32")
    args = parser.parse_args()

    photo = Image.open(args.photo) if args.photo else Image.fromarray(skimage.data.chelsea())
    network = timm.create_model("resnet50.a1_in1k", pretrained=True).eval()
    preprocess = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    image = preprocess(ImageOps.exif_transpose(photo).convert("RGB")).unsqueeze(0)

    exported = torch.onnx.export(
        torch.nn.Sequential(network, torch.nn.Softmax(dim=1)).eval(),
        (image,),
        input_names=["image"],
        output_names=["probabilities"],
        verbose=False,
    )
    engine = tempra.build(exported.model_proto, device=args.device, precision=args.precision)
    probabilities = engine.run({"image": image.numpy()})["probabilities"][0]

    classes = timm.data.ImageNetInfo()
    for index in probabilities.argsort()[::-1][:5]:
        print(f"{probabilities[index]:6.1%}  {classes.index_to_description(index)}")


if __name__ == "__main__":
    main()
