"""Named passes over the kernel graph, which decide where tensors lie and in what layout."""
