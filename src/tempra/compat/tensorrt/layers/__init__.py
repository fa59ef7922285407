"""The kinds of layer, each of which writes itself into a draft as ONNX nodes."""
