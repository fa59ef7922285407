"""The Open Inference Protocol (KServe v2): from its messages to tensors, and back."""
