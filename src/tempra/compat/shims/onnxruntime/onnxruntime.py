"""Stands for `onnxruntime` under `tempra compat --onnxruntime`, which puts it on the path."""

from tempra.compat.onnxruntime import install

install()
