"""ONNX operators as short functions over primitives. Opsets end here."""
