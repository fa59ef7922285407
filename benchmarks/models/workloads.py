"""Nine larger models of the kinds that people deploy, exported with fixed shapes."""

from typing import Any

from benchmarks.models.model import Model, Tensors, tokens


def workload(
    network: str, *shapes: tuple[int, ...], gpu_batch: int, cpu_batch: int = 1, **fields: Any
) -> Model:
    inputs = {f"x{number}": ("batch", *shape) for number, shape in enumerate(shapes)}
    batches = {"cpu": [cpu_batch], "cuda": [gpu_batch]}
    return Model(network, inputs, batches=batches, fixed=True, **{"exporter": "dynamo"} | fields)


def from_timm(architecture: str, side: int, gpu_batch: int) -> Model:
    options = {"architecture": architecture, "side": side}
    return workload("from_timm", (3, side, side), gpu_batch=gpu_batch, options=options)


def centred_logits(outputs: Tensors) -> Tensors:
    """Random weights give nearly constant log-probabilities, whose level would hide any error."""
    return {name: y - y.mean(-1, keepdims=True) for name, y in outputs.items()}


WORKLOADS = {
    "swin-t": from_timm("swin_tiny_patch4_window7_224", 224, gpu_batch=32),
    "convnext-t": from_timm("convnext_tiny", 224, gpu_batch=32),
    "csp-darknet": from_timm("cs3darknet_m", 640, gpu_batch=1),
    "deeplabv3": workload(
        "segmenter", (3, 512, 512), gpu_batch=4, options={"architecture": "deeplabv3_resnet50"}
    ),
    "whisper-encoder": workload("whisper_encoder", (80, 3000), gpu_batch=8),
    "llama-prefill": workload("llama_prefill", (2048,), gpu_batch=1, draw=tokens),
    "sd-unet": workload("diffusion_unet", (4, 64, 64), (1,), (77, 768), gpu_batch=2),
    "sd-vae": workload("diffusion_decoder", (4, 64, 64), gpu_batch=1),
    "text-lines": workload(
        "TextLines",
        (1, 32, 320),
        gpu_batch=32,
        cpu_batch=8,
        exporter="script",
        compared=centred_logits,
    ),
}
