"""ONNX Runtime's own operators, which its optimizers and quantizers write."""
