"""Stock vision models as their users export them: free image sizes, and post-processing inside.

Each takes one image. Tempra is given no profile.
"""

from typing import Any

import numpy as np

from benchmarks.models.model import Model, Tensors, pixels

MOST_DETECTIONS = 300


def export(network: str, *sides: int, channels: int = 3, images: int = 1, **fields: Any) -> Model:
    defaults = dict(zip(["depth", "height", "width"][-len(sides) :], sides, strict=True))
    inputs = {f"x{number}": (1, channels, *defaults) for number in range(images)}
    return Model(network, inputs, defaults=defaults, exporter="script", **fields)


def detector(architecture: str, outputs: tuple[str, ...], **options: int) -> Model:
    return export(
        "detector",
        320,
        448,
        options={"architecture": architecture, "outputs": outputs, **options},
        outputs=outputs,
        draw=pixels,
        compared=sorted_scores,
        capturable=False,
    )


def sorted_scores(outputs: Tensors) -> Tensors:
    """Random weights give near ties, so two right runs may keep different boxes."""
    scores = np.sort(outputs["scores"])[::-1]
    return {"scores": np.pad(scores, (0, MOST_DETECTIONS - len(scores)))}


BOXES = ("boxes", "labels", "scores")
EXPORTS = {
    "ssdlite": detector("ssdlite320_mobilenet_v3_large", BOXES, num_classes=21),
    "mask-rcnn": detector(
        "maskrcnn_resnet50_fpn",
        (*BOXES, "masks"),
        num_classes=5,
        min_size=320,
        max_size=480,
        rpn_post_nms_top_n_test=200,
        box_detections_per_img=20,
    ),
    "raft-small": export("optical_flow", 256, 320, images=2, draw=pixels, capturable=False),
    "deeplab-mobile": export(
        "segmenter", 512, 512, options={"architecture": "deeplabv3_mobilenet_v3_large"}
    ),
    "swin-free": export("from_torchvision", 256, 320, options={"architecture": "swin_t"}),
    "unet-3d": export("UNet3d", 64, 64, 64, channels=1),
}
