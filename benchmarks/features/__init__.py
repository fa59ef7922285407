"""What engines promise on either device."""

COMMANDS = {
    "accuracy": ("accuracy", "one engine for each model, against ONNX Runtime at many shapes"),
    "deployment": ("deployment", "refit, file sizes, weight streaming and claims"),
    "plugins": ("plugins", "each kind of plugin beside the built-in operator"),
}
