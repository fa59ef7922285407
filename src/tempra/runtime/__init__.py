"""Running a program. Nothing here imports onnx or Triton."""
