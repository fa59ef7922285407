"""Reduced precision: formats, calibration, the choice for each layer, and quantized weights."""
