"""Tensors that stay on the device from run to run, such as a decoder's cache of keys and values."""

from tempra.runtime.state.state import State

__all__ = ["State"]
