"""TensorRT's standard plugins, as Tempra's own operations."""
