"""`tempra compare`: an engine's outputs beside ONNX Runtime's."""
