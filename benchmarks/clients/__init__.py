"""Tempra behind the interfaces of ONNX Runtime and PyTorch."""

COMMANDS = {
    "clients": ("libraries", "libraries that call ONNX Runtime, on it and on the stand-in"),
    "torch-compile": (
        "torch_compile",
        "torch.compile's back end, beside an engine called directly",
    ),
}
