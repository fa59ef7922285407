"""Network definition: layers that are added one by one or parsed, and written out as ONNX."""
