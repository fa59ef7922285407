"""The CUDA back end, beside PyTorch."""

COMMANDS = {
    "gpu": ("speed", "speed on a GPU, beside torch.compile"),
    "gpu-changing-shapes": ("changing_shapes", "requests whose shapes seldom repeat"),
    "gpu-costs": ("costs", "a GPU engine's build, enqueue and time at new shapes"),
    "gpu-cost-model": ("cost_model", "fit the ranking of tactics to timings; needs no GPU"),
    "gpu-floors": ("floors", "the time that no implementation can beat; needs no GPU"),
    "tensorrt-api": ("facade", "the TensorRT-style API beside Tempra's own"),
}
