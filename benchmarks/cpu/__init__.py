"""The CPU back end, beside ONNX Runtime and OpenVINO."""

COMMANDS = {
    "cpu": ("speed", "speed on the CPU, beside ONNX Runtime and OpenVINO"),
    "cpu-costs": ("costs", "a CPU engine's build, start, memory and share of the FMA peak"),
    "cpu-untold": ("untold", "an engine with no profile, beside one that was told the shapes"),
    "pretrained": ("pretrained", "pretrained models on real input, beside ONNX Runtime"),
}
