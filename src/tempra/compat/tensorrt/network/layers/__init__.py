"""The kinds of layer, each of which writes itself into a writer as ONNX nodes."""
