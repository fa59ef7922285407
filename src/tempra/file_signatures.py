"""The files that people mistake for a model or an engine, known by their first bytes."""

from __future__ import annotations

from tempra.errors import Error

_WEB_PAGE = "an HTML web page", "download the raw file instead"
_TENSORRT = (
    "an engine built by NVIDIA TensorRT",
    "only TensorRT can read it: build it again from the ONNX model, with tempra.build or "
    "`tempra build`",
)
_KINDS = {
    b"version https://git-lfs": ("a Git LFS pointer", "fetch the real file with `git lfs pull`"),
    b"<!doctype html": _WEB_PAGE,
    b"<html": _WEB_PAGE,
    b"pk\x03\x04": (
        "a zip archive, such as a PyTorch checkpoint",
        "export it with torch.onnx.export",
    ),
    b"ftrt": _TENSORRT,
    b"ptrt": _TENSORRT,
    b"tempra engine": ("a Tempra engine", "open it with tempra.load"),
}


def refuse_other_formats(data: bytes | memoryview, wanted: str, error: type[Error]) -> None:
    start = bytes(data[:256]).lstrip().lower()
    for signature, (what, hint) in _KINDS.items():
        if start.startswith(signature):
            raise error(f"this is {what}, not {wanted}", hint=hint)
