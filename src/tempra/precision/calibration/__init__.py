"""Calibration: the `ranges` of 8-bit tensors, from `statistics` of `batches` or from a `cache`."""
