"""The pipeline from an ONNX model to a program, with its profiles and caches."""
