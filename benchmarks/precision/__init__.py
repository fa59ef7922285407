"""Reduced precision."""

COMMANDS = {
    "precision-accuracy": ("accuracy", "INT8 on real data, beside ONNX Runtime's quantizer"),
    "precision-int4": ("four_bits", "a language model's error with 4-bit weights"),
    "precision-cpu": ("cpu", "speed of quantized files and BF16 on the CPU"),
    "precision-gpu": ("gpu", "speed of INT8 and FP8 on a GPU, beside FP16"),
}
